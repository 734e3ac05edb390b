// How the weights of any decoder become the operands of matrices. A format with a quicker way has a file in the place
// of this one, with the same two functions. Both take eight columns of a row, as `decode` does.
#include product/decoders/decoder
#include runtime/matrices/fragments

// At least the largest magnitude among the weights, and at most 16 times that.
fn bound_of(row: Fetched, count: i32) -> f32 { return largest_magnitude(weights_of(row, count)); }

// The weights times a power of two, as eight f16s. They may be rubbish if their bound times it is past f16's range.
fn operands_of(row: Fetched, count: i32, factor: f32) -> vec4u { return packed(weights_of(row, count) * factor); }
