// The state of a unit's rows over some of its keys.
#pragma once
#include "attention/decode/line.cuh"
#include "attention/four.cuh"
#include "attention/rows.cuh"

constexpr int PARTIAL_BYTES = launcher::PARTIAL_BYTES;  // what the launcher takes a Partial's size to be

struct Partial {
  // The padding keeps a warp's stores in different banks.
  float values[ROWS][round_up(DIM, 32) + QUAD_LANES * RUN];
  Statistics statistics[ROWS];

  // Takes a warp's state as the rows from `first_row` on. If it is `broken`, every merge with those gives NaN.
  template <int HEIGHT>
  INLINE void store(const WarpRows<HEIGHT>& rows, int first_row, bool broken) {
    UNROLL for (int own = 0; own < rows.OWN; own++) {
      int row = first_row + rows.row(own);
      float sum = warp_sum<QUAD_LANES>(rows.sum[own]);
      if (quad_lane() == 0) statistics[row] = {rows.max[own], broken ? NAN : sum};
      rows.for_each_run(
          own, [&](int dimension, auto value) { Vector<float, RUN>::of(value).store(&values[row][dimension]); });
    }
  }

  // That of one of the blocks that share a unit, in the workspace. Only the units at the ends of a share can be split.
  // So a block has two: the first for a unit that an earlier block started, and the second for one that it starts.
  static INLINE Partial& of_part(const Args& args, const Portion& portion, int part) {
    int block = portion.first_block + part;
    return reinterpret_cast<Partial*>(args.merging.partials)[2 * block + (part == 0 ? 1 : 0)];
  }
};
static_assert(sizeof(Partial) == PARTIAL_BYTES);
