// Sums a tile of weights that were packed with the power of two that fits each row to f16.
//
// Tensors
//   exponents   a plane with a signed byte for each row   exponents_fetch
#include product/decoders/planes
#include product/matrix/steps

fn sum_tile(sums: ptr<function, OwnSums>, source: Source) {
  const ENTRY_BYTES = 1u;
  let of_octet = exponents_fetch(at2(args.exponents, source.expert, source.octet));
  var exponents: OwnExponents;
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD {
      let word = word_with_entry(of_octet, ENTRY_BYTES, loaded_quad(load) % OCTET_QUADS, row);
      exponents[load][row] = extractBits(bitcast<i32>(word), row * BYTE_BITS, BYTE_BITS);
    }
  }
  sum_columns(sums, source, exponents);
}
