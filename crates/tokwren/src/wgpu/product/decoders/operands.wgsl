// How the weights of any decoder become the operands of matrices. A format with a quicker way has a file in the place
// of this one, with the same two functions. Both take eight columns of a row, as `decode` does.
#include product/decoders/decoder
#include runtime/matrices/fragments

fn weights_times(row: Fetched, count: i32, factor: f32) -> Values {
  if !HAS_SMALL_SCALES { return weights_of(row, count) * factor; }
  var weights = decode(row, count) * (scale_of(row) * factor);
  if HAS_MINS { weights -= Values(vec4(min_of(row) * factor), vec4(min_of(row) * factor)); }
  return weights;
}

// At least the largest magnitude among the weights times a power of two, and at most 16 times that.
fn bound_of(row: Fetched, count: i32, factor: f32) -> f32 {
  return largest_magnitude(weights_times(row, count, factor));
}

// The same products, as eight f16s. They may be rubbish if their bound is past f16's range.
fn operands_of(row: Fetched, count: i32, factor: f32) -> vec4u { return packed(weights_times(row, count, factor)); }
