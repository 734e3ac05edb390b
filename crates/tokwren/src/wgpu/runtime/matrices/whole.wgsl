// Fragments on a device whose matrices are 16 × 16. WGSL's loads and stores go by columns, unless they end in T.
#include runtime/matrices/fragments

alias LeftFragment = coop_mat16x16<f16, A>;
alias RightFragment = coop_mat16x16<f16, B>;
alias SumFragment = coop_mat16x16<f32, C>;

var<workgroup> operands: array<vec4h, OPERANDS / QUAD>;

fn put_packed(first: u32, halves: vec4u) {
  operands[first / QUAD] = bitcast<vec4h>(halves.xy);
  operands[first / QUAD + 1u] = bitcast<vec4h>(halves.zw);
}

fn load_left(first: u32, stride: u32) -> LeftFragment {
  return coopLoadT<LeftFragment>(&operands[first / QUAD], stride / QUAD);
}

fn load_right(first: u32, stride: u32) -> RightFragment {
  return coopLoadT<RightFragment>(&operands[first / QUAD], stride / QUAD);
}

fn load_right_transposed(first: u32, stride: u32) -> RightFragment {
  return coopLoad<RightFragment>(&operands[first / QUAD], stride / QUAD);
}

fn multiply_add(left: LeftFragment, right: RightFragment, sums: SumFragment) -> SumFragment {
  return coopMultiplyAdd(left, right, sums);
}

fn store_sums(sums: SumFragment, first: u32, stride: u32) {
  // naga 31 stores before it evaluates the call's arguments, so they must have names.
  let place = &stored_sums[first];
  coopStoreT(sums, place, stride);
}

fn load_sums(first: u32, stride: u32) -> SumFragment { return coopLoadT<SumFragment>(&stored_sums[first], stride); }
