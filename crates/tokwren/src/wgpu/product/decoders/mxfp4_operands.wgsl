// What operands.wgsl defines, for MXFP4 weights with no high scales. They are never widened.
#include product/decoders/mxfp4
#include runtime/matrices/fragments

// The row's factor leaves its largest scale within f16's range. A block that is up to 2^24 times smaller is exact.
fn operands_of(row: Fetched, count: i32, factor: f32) -> vec4u {
  let scale = f16(scale_of(row) * factor);
  let codes = halves_in(row.codes);
  var pairs: vec4u;
  @unroll for pair in QUAD { pairs[pair] = bitcast<u32>(bitcast<vec2h>(codes[pair]) * scale); }
  return pairs;
}
