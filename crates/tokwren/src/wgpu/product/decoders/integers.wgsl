// The decoder of GGUF's formats of small integers, as formats/integers/block.rs defines them.
//
// A code becomes a float in two instructions, and with no conversion, which is slow. A mask keeps its bits where they
// lie in a mantissa, under the exponent that makes their last place worth one. A subtraction takes the leading one off.
// Codes in pairs are quicker still: a shift and a mask make two of them f16s, which the device widens.
//
// Constants
//   CODE_BITS          the bits of a code, as it is packed
//   ZERO               the code that stands for zero
//   IN_PAIRS           whether a word has the even columns in its lower half, and the odd ones in its upper
//   HAS_TABLE, TABLE   whether a code stands for an entry of this table instead
//   HAS_MINS           whether headers and factors have a second half, for the minimum
//   BLOCK              the columns that share a header
//   FACTOR_COLUMNS     those that share their factors
//   MORE_CODE_BYTES, HEADER_BYTES, FACTOR_BYTES   the size of an entry in those planes, which may be zero
// Tensors, which are planes
//   codes              the first word of the codes of eight columns, from the lowest bits on
//   more_codes         the rest of them
//   headers            f16: the scale, and the minimum
//   factors            signed bytes, which those are multiplied by
#include product/decoders/planes
#include product/decoders/table

// The word with a row's entry, from each plane.
struct Fetched {
  codes: u32,
  more_codes: u32,
  header: u32,
  factors: u32,
  // Its place in its quad.
  place: u32,
}

const HAS_SMALL_SCALES = true;

fn prepare_decoder() {
  if !HAS_TABLE { return; }
  for (var code = thread; code < TABLE_CODES; code += THREADS) { code_values[code] = f32(TABLE[code]); }
  workgroupBarrier();
}

// What four rows need of each plane.
struct Loads {
  codes: Raw,
  more_codes: Raw,
  headers: Raw,
  factors: Raw,
}

fn fetch_quad(expert: u32, octet: u32, quad: u32, column: u32) -> Loads {
  return Loads(
    codes_fetch(load_index(args.codes, WORD_BYTES, expert, octet, quad, column / VALUES)),
    more_codes_fetch(load_index(args.more_codes, MORE_CODE_BYTES, expert, octet, quad, column / VALUES)),
    headers_fetch(load_index(args.headers, HEADER_BYTES, expert, octet, quad, column / BLOCK)),
    factors_fetch(load_index(args.factors, FACTOR_BYTES, expert, octet, quad, column / FACTOR_COLUMNS)),
  );
}

fn row_of(loads: Loads, quad: u32, row: u32) -> Fetched {
  return Fetched(
    word_with_entry(loads.codes, WORD_BYTES, quad, row),
    word_with_entry(loads.more_codes, MORE_CODE_BYTES, quad, row),
    word_with_entry(loads.headers, HEADER_BYTES, quad, row),
    word_with_entry(loads.factors, FACTOR_BYTES, quad, row),
    row,
  );
}

// A window is as many codes as fit in a mantissa.
const WINDOW_CODES = MANTISSA_BITS / CODE_BITS;
const WINDOW_BITS = WINDOW_CODES * CODE_BITS;

// A row's codes from one of their bits on.
fn window_from(row: Fetched, first_bit: u32) -> u32 {
  if first_bit + WINDOW_BITS <= WORD_BITS { return row.codes >> first_bit; }
  let more_codes = entry_in(row.more_codes, MORE_CODE_BYTES, row.place);
  if first_bit >= WORD_BITS { return more_codes >> (first_bit - WORD_BITS); }
  return (row.codes >> first_bit) | (more_codes << (WORD_BITS - first_bit));
}

fn linear_value(row: Fetched, index: u32) -> f32 {
  // With all ones for an exponent, one mask gives both the code and the exponent that is wanted. They are an
  // argument's, so that a compiler does not turn that back into two steps.
  let window = window_from(row, index / WINDOW_CODES * WINDOW_BITS) | bitcast<u32>(args.negative_infinity);
  let shift = index % WINDOW_CODES * CODE_BITS;
  let code_mask = ((1u << CODE_BITS) - 1u) << shift;
  let leading_one = (EXPONENT_BIAS + MANTISSA_BITS - shift) << MANTISSA_BITS;
  let at_zero = leading_one | (ZERO << shift);
  return bitcast<f32>(window & (leading_one | code_mask)) - bitcast<f32>(at_zero);
}

// Codes in pairs are too small by this much, as subnormal f16s.
const F16_SHORTFALL = 0x1p20f;

fn paired_values(codes: u32) -> Values {
  const PLACES = 0x00f000f0u;
  return widen_f16(raw_4(vec4(codes << 4u, codes, codes >> 4u, codes >> 8u) & vec4(PLACES)));
}

// Rows are whole blocks, so all columns exist or none does.
fn decode(row: Fetched, count: i32) -> Values {
  if IN_PAIRS { return paired_values(row.codes); }
  var values: Values;
  if HAS_TABLE {
    @unroll for i in VALUES { values[i / QUAD][i % QUAD] = looked_up(row.codes, i); }
  } else {
    @unroll for i in VALUES { values[i / QUAD][i % QUAD] = linear_value(row, i); }
  }
  return values;
}

// One of a header's floats, times its factor. The product is exact.
fn term_of(row: Fetched, term: u32) -> f32 {
  let float = unpack2x16float(entry_in(row.header, HEADER_BYTES, row.place))[term];
  if FACTOR_BYTES == 0u { return float; }
  let factors = entry_in(row.factors, FACTOR_BYTES, row.place);
  return float * f32(extractBits(bitcast<i32>(factors), term * BYTE_BITS, BYTE_BITS));
}

fn scale_of(row: Fetched) -> f32 { return term_of(row, 0u) * select(1.0, F16_SHORTFALL, IN_PAIRS); }
fn min_of(row: Fetched) -> f32 { return term_of(row, 1u); }
