// How the weights of any decoder become the operands of matrices. A format with a quicker way has a file in the place
// of this one, with the same `operands_of`.
#include product/decoders/decoder
#include runtime/matrices/fragments

// Eight columns of a row, as `decode` takes them, times the power of two that fits the row to f16.
fn operands_of(row: Fetched, count: i32, factor: f32) -> vec4u {
  if !HAS_SMALL_SCALES { return packed(weights_of(row, count) * factor); }
  var weights = decode(row, count) * (scale_of(row) * factor);
  if HAS_MINS { weights -= Values(vec4(min_of(row) * factor), vec4(min_of(row) * factor)); }
  return packed(weights);
}
