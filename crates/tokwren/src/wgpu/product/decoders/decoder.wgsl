// The product kernels are written over a decoder, which is one of the files beside this. Their launcher includes it.
//
// Kernels take weights eight adjacent columns at a time, from a multiple of eight on, and rows by the octet. Experts
// and octets count from the first of the piece that is bound. Every decoder defines:
//
// - fn prepare_decoder(): the whole workgroup calls this before it decodes.
// - fn fetch_quad(expert, octet, quad, column) -> Loads: eight columns of four rows of an octet. Rows past the last may
//   be rubbish. Nothing waits for the loads, so a kernel may hold them for a step or two.
// - fn row_of(loads: Loads, quad, row) -> Fetched: one of those rows, by its place in the quad.
// - fn fetch_row(expert, octet, row, column) -> Fetched: the same at once, by its place in the octet.
// - fn decode(row: Fetched, count: i32) -> Values: the weights, but for a scale. Only the first `count` columns exist.
//   The rest meet inputs of zero, so they may be zeros or weights of this row, but not rubbish, which may be NaN.
// - fn scale_of(row: Fetched) -> f32: that scale. A kernel may apply it to a dot product, in the place of each weight.
// - const HAS_SMALL_SCALES: bool, whether they are so far inside f32's range that a row's power of two may join them.
// - const HAS_MINS: bool, and fn min_of(row: Fetched) -> f32: if so, what is then taken from each of the eight.

const OCTET = 8u;
const OCTET_QUADS = 2u;

// The weights themselves.
fn weights_of(row: Fetched, count: i32) -> Values {
  var weights = decode(row, count) * scale_of(row);
  if HAS_MINS { weights -= Values(vec4(min_of(row)), vec4(min_of(row))); }
  return weights;
}
