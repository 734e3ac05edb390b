// What every kernel has: its arguments, its place in the workgroup, and indices into its tensors.
//
// Compilers may assume that floats are finite. So NaN and -inf come from `args` and are tested for by their bits,
// and maxima start from LOWEST.
#include formats
#include words

// Strides and the offset are in elements.
struct Layout {
  strides: vec4u,
  offset: u32,
  last_word: u32,
}

@group(0) @binding(0) var<uniform> args: Args;
var<private> thread: u32;

// Eight adjacent values. A narrower access uses the first of them.
alias Values = mat2x4f;

const LOWEST = -0x1.fffffep127f;
const LOG2_E = 1.4426950408889634;
const LN_2 = 0.6931471805599453;
const QUAD = vec4u(0, 1, 2, 3);

fn at(tensor: Layout, i: u32) -> u32 { return tensor.offset + i * tensor.strides.x; }
fn at2(tensor: Layout, i: u32, j: u32) -> u32 { return at(tensor, i) + j * tensor.strides.y; }
fn at3(tensor: Layout, i: u32, j: u32, k: u32) -> u32 { return at2(tensor, i, j) + k * tensor.strides.z; }

fn quad(values: vec4f) -> Values { return Values(values, vec4f()); }
fn largest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn total(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
fn is_zero(x: f32) -> bool { return bitcast<u32>(x) << 1u == 0u; }
fn are_nan(x: vec4f) -> vec4<bool> { return bitcast<vec4u>(x) << vec4(1u) > vec4(0xff000000u); }
fn is_nan(x: f32) -> bool { return are_nan(vec4(x)).x; }

// sums + columns * x, as nothing but fused multiply-adds.
fn add_product(sums: vec4f, columns: mat4x4f, x: vec4f) -> vec4f {
  var result = sums;
  @unroll for i in 4 { result = fma(columns[i], vec4(x[i]), result); }
  return result;
}

fn halves_of(rows: array<Values, 4>, half: u32) -> mat4x4f {
  return mat4x4(rows[0][half], rows[1][half], rows[2][half], rows[3][half]);
}

// The dot products of four rows with `x`.
fn dots(rows: array<Values, 4>, x: Values) -> vec4f {
  var sums = vec4f();
  @unroll for i in 2 { sums = add_product(sums, transpose(halves_of(rows, i)), x[i]); }
  return sums;
}

// most + log(sum), where an empty sum gives -inf. Not every `log` passes NaN on.
fn log_sum(most: f32, sum: f32) -> f32 {
  return select(select(most + log(sum), args.nan, is_nan(sum)), args.negative_infinity, is_zero(sum));
}
