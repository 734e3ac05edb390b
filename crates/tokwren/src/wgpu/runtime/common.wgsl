// What every shader has. A kernel is a function `run(workgroup)`, which all its threads call, and `thread` tells them
// apart. Each file opens with a list of what the launcher, the .rs file beside it, declares for it. These are for all:
//
// Constants
//   THREADS                            the threads in a workgroup, a power of two
//   THREAD_BITS                        its logarithm
// Arguments
//   args.nan, args.negative_infinity   compilers may assume that floats are finite, and drop these if they see them.
//                                      So they are also tested for by their bits, and maxima start from LOWEST
//   args.workgroups                    how many there are
//   args.grid_width                    how many there are in a row of the grid
//   args.first_workgroup               that at the corner of this dispatch, if the grid is cut into several
//
// A tensor has any dtype, strides and alignment, and a width: the adjacent elements that one access takes. One that is
// absent or empty reads as zeros, and ignores writes. For a tensor `x`, accessors.rs declares:
//
// - x_GIVEN: false if it is absent.
// - args.x: its Layout, from which `at`, `at2` and `at3` make an index.
//
// For an input:
// - x_load(index), x_load_quad(index): one access as floats, in a Values or a vec4f. Any past the row are rubbish.
// - x_fetch(index), x_widen(raw): the two halves of a load, for fetching ahead: its bits, and their floats.
// - x_get(index), x_int(index): one value.
//
// For an output:
// - x_store(index, count, values), x_store_quad(index, count, values): writes the first `count` of an access, or all.
// - x_store_between(index, begin, end, values): writes those from `begin` up to `end`.
// - x_put(index, begin, end, raw), x_set_raw(index, raw): writes bits, of a part of an access or of all.
// - x_set(index, value), x_set_int(index, value): writes one value.
#include runtime/floats
#include runtime/words

var<private> args: Args;
var<private> thread: u32;

// The entry point calls this. It is in with_subgroups.wgsl or without_subgroups.wgsl.
fn start(place: vec3u, index: u32) {
  args = given_args();
  thread = index;
  let workgroup = args.first_workgroup + place.y * args.grid_width + place.x;
  if workgroup < args.workgroups { run(workgroup); }
}

// Where a tensor lies in its binding.
struct Layout {
  // Of its first four axes, in elements.
  strides: vec4u,
  // The index of its first element.
  offset: u32,
  // The binding's last word, past which no read goes.
  last_word: u32,
}

// The index of an element, whose further axes are zero. Along a row, whose stride is one, just add to it.
fn at(tensor: Layout, i: u32) -> u32 { return tensor.offset + i * tensor.strides[0]; }
fn at2(tensor: Layout, i: u32, j: u32) -> u32 { return at(tensor, i) + j * tensor.strides[1]; }
fn at3(tensor: Layout, i: u32, j: u32, k: u32) -> u32 { return at2(tensor, i, j) + k * tensor.strides[2]; }

// One atomic is the first of these. Beside matrices, a variable in workgroup memory may be no smaller.
alias PaddedAtomic = array<atomic<i32>, 4>;

fn div_ceil(count: u32, size: u32) -> u32 { return (count + size - 1u) / size; }
fn next_power_of_two(count: u32) -> u32 { return 1u << (WORD_BITS - countLeadingZeros(count - 1u)); }

const LOWEST = -0x1.fffffep127f;
const LOG2_E = 1.4426950408889634;
const LN_2 = 0.6931471805599453;

// most + log(sum), where an empty sum gives -inf. Not every `log` passes NaN on.
fn log_sum(most: f32, sum: f32) -> f32 {
  var result = most + log(sum);
  if is_nan(sum) { result = args.nan; }
  if is_zero(sum) { result = args.negative_infinity; }
  return result;
}

// In a form that cannot overflow.
fn sigmoid(x: vec4f) -> vec4f {
  let small = exp(-abs(x));
  return select(vec4(1.0), small, x < vec4f()) / (1.0 + small);
}

// values * factors, except that zeros stay zeros, whatever the factors of padding hold.
fn gated(values: vec4f, factors: vec4f) -> vec4f {
  let are_zero = (bitcast<vec4u>(values) << vec4(1u)) == vec4u();
  return select(values * factors, vec4f(), are_zero);
}

fn largest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn total(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }

// sums + columns * x, as nothing but fused multiply-adds.
fn add_product(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
  var result = sums;
  @unroll for i in QUAD { result = fma(columns[i], vec4(x[i]), result); }
  return result;
}

// The same eight places of four rows.
alias FourRows = array<Values, 4>;

// One of the two quads of each row, as the columns of a matrix.
fn quads_of(rows: FourRows, quad: u32) -> mat4x4f {
  return mat4x4(rows[0][quad], rows[1][quad], rows[2][quad], rows[3][quad]);
}

// The dot product of each row with `x`.
fn dots(rows: FourRows, x: Values) -> vec4f {
  var sums = vec4f();
  @unroll for quad in VALUE_QUADS { sums = add_product(sums, transpose(quads_of(rows, quad)), x[quad]); }
  return sums;
}
