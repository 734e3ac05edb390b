// What a product does with its sums: bias, SwiGLU, scale and residual, or rotation and a cache write.
#pragma once
#include "product.cuh"

// Finishes two adjacent rows. It is made early, so that the bias is there when the sums are.
struct Epilogue {
  int row;
  Bias bias[2] = {};

  INLINE Epilogue() {}

  INLINE Epilogue(const Args& args, int expert, int row) : row(row) {
    UNROLL for (int i = 0; i < 2; i++) {
      if (args.bias && row + i < args.rows) bias[i] = args.bias.at(expert)[row + i];
    }
  }

  // Fetches what a write will read.
  INLINE void expect(const Args& args, Slot slot) const {
    if (row >= args.rows) return;
    if (ACCUMULATE) prefetch(args.out.at(slot.token, slot.slot) + (row >> SWIGLU));
    if constexpr (HEAD_DIM > 0) {
      prefetch(args.heads.slots.at(slot.token));
      if (is_rotated(args)) args.heads.prefetch_angles(args.heads.positions(slot.token), dimension() / 2);
    }
  }

  INLINE void write(const Args& args, Slot slot, float even, float odd) const {
    Out* out = args.out.at(slot.token, slot.slot);
    if constexpr (HEAD_DIM == 0) return write(args, out, even, odd);
    if (row >= args.rows) return;
    float2 pair = {(even + widen(bias[0])) * args.scale, (odd + widen(bias[1])) * args.scale};
    if (is_rotated(args)) pair = args.heads.rotated(args.heads.positions(slot.token), dimension() / 2, pair);
    if (head() < args.heads.q_heads) {
      out[row] = narrow<Out>(pair.x), out[row + 1] = narrow<Out>(pair.y);
    } else {
      CachePlace place(args.heads, slot.token, head());
      place.store(dimension(), pair.x), place.store(dimension() + 1, pair.y);
    }
  }

  // For rows that are not heads.
  INLINE void write(const Args& args, Out* out, float even, float odd) const {
    if (row >= args.rows) return;
    even += widen(bias[0]), odd += widen(bias[1]);
    auto finish = [&](int column, float x) { return x * args.scale + (ACCUMULATE ? widen(out[column]) : 0); };
    if constexpr (SWIGLU) {
      // Comparisons let NaN through, which min and max would not.
      float gate = even > args.high ? args.high : even, up = odd > args.high  ? args.high
                                                             : odd < args.low ? args.low
                                                                              : odd;
      float sigmoid = __fdividef(1, 1 + fast_exp(-args.alpha * gate));
      out[row / 2] = narrow<Out>(finish(row / 2, gate * sigmoid * (up + args.offset)));
    } else if constexpr (OUT_PAIRED) {
      Vector<Out, 2>::of([&](int i) { return finish(row + i, i ? odd : even); }).store(out + row);
    } else {
      out[row] = narrow<Out>(finish(row, even));
      if (row + 1 < args.rows) out[row + 1] = narrow<Out>(finish(row + 1, odd));
    }
  }

 private:
  INLINE int head() const { return u32(row) / max(HEAD_DIM, 1); }
  INLINE int dimension() const { return row - head() * HEAD_DIM; }
  INLINE bool is_rotated(const Args& args) const { return dimension() / 2 < args.heads.rotated_pairs(head()); }
};

// The result, over some row tiles, of a group whose ids are out of range.
INLINE void write_zeros(const Args& args, const Group& group, int first_tile, int tiles) {
  int first = first_tile * TILE_ROWS >> SWIGLU, end = min((first_tile + tiles) * TILE_ROWS, args.rows) >> SWIGLU;
  for (int member = threadIdx.x / 32; member < group.count && !ACCUMULATE; member += blockDim.x / 32) {
    Slot slot = Slot::of(args, group, member);
    for (int i = first + lane(); i < end; i += 32) args.out.at(slot.token, slot.slot)[i] = Out{};
  }
}
