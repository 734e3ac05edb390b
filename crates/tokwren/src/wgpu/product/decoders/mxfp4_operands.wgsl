// What operands.wgsl defines, for MXFP4 weights with no high scales. They are never widened.
#include product/decoders/mxfp4
#include runtime/matrices/fragments

// Codes are first brought to their values over two to this power, which makes the largest 1.5.
const CODE_DIVISOR_BITS = 2u;
const CODE_FACTOR = f32(1u << (SHORTFALL_BITS - CODE_DIVISOR_BITS));

// What they must then be multiplied by.
fn remaining_scale(row: Fetched) -> f32 { return bitcast<f32>((row.scale + CODE_DIVISOR_BITS) << MANTISSA_BITS); }

fn bound_of(row: Fetched, count: i32, factor: f32) -> f32 {
  const MAGNITUDE_BITS = 0x0fff0fffu;
  const LARGEST_CODE = 1.5;
  return select(LARGEST_CODE * (remaining_scale(row) * factor), 0.0, (row.codes & MAGNITUDE_BITS) == 0u);
}

fn operands_of(row: Fetched, count: i32, factor: f32) -> vec4u {
  // Zeros may have any scale, and must not meet an infinite one.
  let scale = f16(min(remaining_scale(row) * factor, LARGEST_F16));
  let magnitudes = magnitudes_in(row.codes);
  let signs = signs_in(row.codes);
  var pairs: vec4u;
  @unroll for pair in QUAD {
    // The sign goes on between the two products, so that no compiler makes them one whose factor overflows.
    let code = bitcast<u32>(bitcast<vec2h>(magnitudes[pair]) * f16(CODE_FACTOR)) | signs[pair];
    pairs[pair] = bitcast<u32>(bitcast<vec2h>(code) * scale);
  }
  return pairs;
}
