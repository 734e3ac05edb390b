// Fragments on a device whose matrices are 8 × 8, as Apple's are. A fragment is two rows of two such quarters. WGSL's
// loads and stores go by columns, unless they end in T.
#include runtime/matrices/fragments

const QUARTER_SIDE = 8u;
const QUARTERS = 4u;

alias LeftQuarter = coop_mat8x8<f16, A>;
alias RightQuarter = coop_mat8x8<f16, B>;
alias SumQuarter = coop_mat8x8<f32, C>;

alias LeftFragment = array<LeftQuarter, QUARTERS>;
alias RightFragment = array<RightQuarter, QUARTERS>;
alias SumFragment = array<SumQuarter, QUARTERS>;

// Metal loads matrices only from an array of their own elements.
var<workgroup> operands: array<f16, OPERANDS>;

fn put_packed(first: u32, halves: vec4u) {
  let quads = array(bitcast<vec4h>(halves.xy), bitcast<vec4h>(halves.zw));
  @unroll for i in VALUES { operands[first + i] = quads[i / QUAD][i % QUAD]; }
}

// From a fragment's first element to a quarter's.
fn corner_of(quarter: u32, row_stride: u32, column_stride: u32) -> u32 {
  return QUARTER_SIDE * (quarter / 2u * row_stride + quarter % 2u * column_stride);
}

fn load_left(first: u32, stride: u32) -> LeftFragment {
  var left: LeftFragment;
  @unroll for quarter in QUARTERS {
    left[quarter] = coopLoadT<LeftQuarter>(&operands[first + corner_of(quarter, stride, 1u)], stride);
  }
  return left;
}

fn load_right(first: u32, stride: u32) -> RightFragment {
  var right: RightFragment;
  @unroll for quarter in QUARTERS {
    right[quarter] = coopLoadT<RightQuarter>(&operands[first + corner_of(quarter, stride, 1u)], stride);
  }
  return right;
}

fn load_right_transposed(first: u32, stride: u32) -> RightFragment {
  var right: RightFragment;
  @unroll for quarter in QUARTERS {
    right[quarter] = coopLoad<RightQuarter>(&operands[first + corner_of(quarter, 1u, stride)], stride);
  }
  return right;
}

fn multiply_add(left: LeftFragment, right: RightFragment, earlier: SumFragment) -> SumFragment {
  var sums = earlier;
  @unroll for inner in 2 {
    @unroll for quarter in QUARTERS {
      const ROW = quarter / 2u;
      const COLUMN = quarter % 2u;
      sums[quarter] = coopMultiplyAdd(left[2u * ROW + inner], right[2u * inner + COLUMN], sums[quarter]);
    }
  }
  return sums;
}

fn store_sums(sums: SumFragment, first: u32, stride: u32) {
  @unroll for quarter in QUARTERS {
    // naga 31 stores before it evaluates the call's arguments, so they must have names.
    let stored = sums[quarter];
    let place = &stored_sums[first + corner_of(quarter, stride, 1u)];
    coopStoreT(stored, place, stride);
  }
}

fn load_sums(first: u32, stride: u32) -> SumFragment {
  var sums: SumFragment;
  @unroll for quarter in QUARTERS {
    sums[quarter] = coopLoadT<SumQuarter>(&stored_sums[first + corner_of(quarter, stride, 1u)], stride);
  }
  return sums;
}
