// Tries every call of fragments.wgsl, on products whose results are exact, and checks what kernels assume beside: the
// size of a subgroup, and that a subnormal f16 is not flushed, in a matrix or out of one. There is one workgroup, with
// a thread to each element of a fragment, and each of its subgroups works out the same.
//
// Arguments
//   args.unit   the least subnormal f16
// Tensors
//   agreed      i32 [THREADS]   agreed_set_int   1 for each thread whose element came out right from all of them
#include runtime/matrices/fragments

const ELEMENTS = FRAGMENT * FRAGMENT;
const OPERANDS = 2u * ELEMENTS;
const STORED_SUMS = SUBGROUPS * ELEMENTS;
const TURNS = 2u;

// Neither is symmetric.
fn left_at(row: u32, column: u32) -> f32 { return f32(3u * row + column) * args.unit; }
fn right_at(row: u32, column: u32) -> f32 { return f32(row + 5u * column); }

// L·R + L·Rᵀ, TURNS times over.
fn expected_at(row: u32, column: u32) -> f32 {
  var sum = 0.0;
  for (var inner = 0u; inner < FRAGMENT; inner++) {
    sum += left_at(row, inner) * (right_at(inner, column) + right_at(column, inner));
  }
  return f32(TURNS) * sum;
}

fn run(workgroup: u32) {
  let row = thread / FRAGMENT;
  let column = thread % FRAGMENT;
  if column % VALUES == 0u {
    var left: Values;
    var right: Values;
    @unroll for i in VALUES {
      left[i / QUAD][i % QUAD] = left_at(row, column + i);
      right[i / QUAD][i % QUAD] = right_at(row, column + i);
    }
    put_operands(thread, left);
    put_operands(ELEMENTS + thread, right);
  }
  workgroupBarrier();

  let own_first = own_subgroup() * ELEMENTS;
  var sums: array<SumFragment, 1>;
  for (var turn = 0u; turn < TURNS; turn++) {
    if multiplies() {
      let left = load_left(0u, FRAGMENT);
      sums[0] = multiply_add(left, load_right(ELEMENTS, FRAGMENT), sums[0]);
      sums[0] = multiply_add(left, load_right_transposed(ELEMENTS, FRAGMENT), sums[0]);
      store_sums(sums[0], own_first, FRAGMENT);
    }
    workgroupBarrier();
    if multiplies() { sums[0] = load_sums(own_first, FRAGMENT); }
    workgroupBarrier();
  }

  let expected = expected_at(row, column);
  var agrees = subgroup_size >= MOST_TEAM_LANES && subgroup_size * SUBGROUPS <= THREADS;
  let subnormals = bitcast<vec2h>(thread);
  agrees = agrees && bitcast<u32>(subnormals * 2.0h) == 2u * thread;
  for (var subgroup = 0u; subgroup < SUBGROUPS; subgroup++) {
    agrees = agrees && stored_sums[subgroup * ELEMENTS + thread] == expected;
  }
  agreed_set_int(at(args.agreed, thread), u32(agrees));
}
