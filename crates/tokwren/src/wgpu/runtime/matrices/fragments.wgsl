// Kernels use cooperative matrices as fragments of 16 × 16, whatever size the device has. A subgroup holds a fragment,
// and all its threads make each call together. No thread can see an element, so fragments come from workgroup memory
// and go back there. The launcher includes one of the two forms beside this, which define:
//
// - fn put_packed(first, halves: vec4u): writes eight f16s to `operands`, which only the form can see.
// - LeftFragment and RightFragment, of f16, and SumFragment, of f32, which starts as zeros.
// - fn load_left(first, stride), fn load_right(first, stride): from `operands`, where rows are `stride` apart.
// - fn load_right_transposed(first, stride): the same, where columns are.
// - fn multiply_add(left, right, sums) -> SumFragment.
// - fn store_sums(sums, first, stride), fn load_sums(first, stride): to and from `stored_sums`, by rows.
//
// Places and strides are multiples of 16 bytes. The kernel defines OPERANDS and STORED_SUMS, the sizes of those arrays.
// Every variable in workgroup memory is a multiple of 16 bytes too. NVIDIA's driver packs them, and then loads and
// stores matrices as if their arrays were aligned.
//
// Constants
//   SUBGROUPS   those that multiply. A workgroup of smaller ones has more, which must not
enable f16;
enable wgpu_cooperative_matrix;
#include runtime/scaling

const LARGEST_F16 = 65504.0;
const FRAGMENT = 16u;
// Between rows in workgroup memory, so that those of a fragment fall in different banks.
const OPERAND_GAP = 8u;
const SUM_GAP = 4u;

var<workgroup> stored_sums: array<f32, STORED_SUMS>;

// The probe of subgroups has shown that each is a run of neighbouring threads.
fn own_subgroup() -> u32 { return thread / subgroup_size; }
// Where this is known to be true, no branch makes a compiler copy the sums.
fn multiplies() -> bool { return LEAST_SUBGROUP * SUBGROUPS >= THREADS || own_subgroup() < SUBGROUPS; }

// As eight f16s.
fn packed(values: Values) -> vec4u { return vec4(bitcast<vec2u>(vec4h(values[0])), bitcast<vec2u>(vec4h(values[1]))); }
fn put_operands(first: u32, values: Values) { put_packed(first, packed(values)); }

fn stored_quad(first: u32) -> vec4f {
  return vec4(stored_sums[first], stored_sums[first + 1u], stored_sums[first + 2u], stored_sums[first + 3u]);
}

// Reductions over a team of up to MOST_TEAM_LANES. Those of reduce.wgsl would cost 4 KiB of workgroup memory.
const MOST_TEAM_LANES = 8u;
const TEAM_BITS = 3u;

fn team_max(own: f32, lanes: u32) -> f32 {
  var most = own;
  @unroll for bit in TEAM_BITS {
    if (1u << bit) < lanes { most = max(most, subgroupShuffleXor(most, 1u << bit)); }
  }
  return most;
}

fn team_sum(own: f32, lanes: u32) -> f32 {
  var sum = own;
  @unroll for bit in TEAM_BITS {
    if (1u << bit) < lanes { sum += subgroupShuffleXor(sum, 1u << bit); }
  }
  return sum;
}
