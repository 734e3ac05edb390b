// The product kernels are written over a decoder, which is one of the files beside this. Their launcher includes it.
//
// Kernels take weights eight adjacent columns at a time, from a multiple of eight on, and rows by the octet. Experts
// and octets count from the first of the piece that is bound. Every decoder defines:
//
// - struct Fetched: eight columns of one row, as they were loaded. A kernel may hold it for a step before it decodes.
// - const FETCHES_ARE_SMALL: bool, whether two octets of those leave registers for the sums of a whole group.
// - fn prepare_decoder(): the whole workgroup calls this before it decodes.
// - fn fetch_row(expert, octet, row, column) -> Fetched: one row of an octet. Rows past the last may be rubbish.
// - fn fetch_octet(expert, octet, column) -> FetchedOctet: all its rows, in as few loads as may be.
// - fn fetch_quad(expert, octet, quad, column) -> Loads: four of its rows. Nothing waits for them to arrive until
//   fn row_of(loads: Loads, quad, row) -> Fetched takes one out, by its place in the quad.
// - fn decode(row: Fetched, count: i32) -> Values: the weights, but for a scale. Only the first `count` columns exist.
//   The rest meet inputs of zero, so they may be zeros or weights of this row, but not rubbish, which may be NaN.
// - fn scale_of(row: Fetched) -> f32: that scale. A kernel may apply it to a dot product, in the place of each weight.
// - const HAS_MINS: bool, and fn min_of(row: Fetched) -> f32: if so, what is then taken from each of the eight.

const OCTET = 8u;
const OCTET_QUADS = 2u;

alias FetchedOctet = array<Fetched, OCTET>;

// The weights themselves.
fn weights_of(row: Fetched, count: i32) -> Values {
  var weights = decode(row, count) * scale_of(row);
  if HAS_MINS { weights -= Values(vec4(min_of(row)), vec4(min_of(row))); }
  return weights;
}
