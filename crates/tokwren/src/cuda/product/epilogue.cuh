// What a product does with its sums: bias, SwiGLU, scale, soft cap and residual, or rotation and a cache write.
#pragma once
#include "primitives/predicated.cuh"
#include "product/grouping.cuh"

constexpr bool SWIGLU = launcher::SWIGLU;          // each pair of rows becomes one output
constexpr bool CAPPED = launcher::CAPPED;          // results have a soft cap
constexpr bool ACCUMULATE = launcher::ACCUMULATE;  // results are added to what `out` holds
constexpr bool OUT_PAIRED = launcher::OUT_PAIRED;  // two adjacent outputs can be stored as one
constexpr int HEAD_DIM = launcher::HEAD_DIM;       // if not zero, the rows are heads to rotate and put in a cache

// For a thread that has many results, and would wait for each one's old value in turn.
constexpr bool ADD_IN_MEMORY = ACCUMULATE && same<Out, f32>;

// The output that a row goes to.
INLINE int output_of(int row) { return SWIGLU ? row >> 1 : row; }

// A result, after its scale and any soft cap.
INLINE float scaled(const Args& args, float x) {
  if constexpr (CAPPED) return args.soft_cap * tanhf(x * args.scale / args.soft_cap);
  return x * args.scale;
}

// Finishes two adjacent rows. It is made early, so that the bias is there when the sums are.
struct Epilogue {
  int row;  // the even one
  Bias bias[2] = {};

  INLINE Epilogue() {}

  INLINE Epilogue(const Args& args, int expert, int row) : row(row) {
    UNROLL for (int i = 0; i < 2; i++) {
      if (args.bias && row + i < args.rows) bias[i] = args.bias.at(expert)[row + i];
    }
  }

  // Starts the angles that a write will read on their way.
  INLINE void expect(const Args& args, Slot slot) const {
    if constexpr (HEAD_DIM > 0) {
      if (row >= args.rows || !is_rotated(args)) return;
      args.heads.prefetch_angles(args.heads.positions(slot.token), dimension() / 2);
    }
  }

  INLINE void write(const Args& args, Slot slot, RowPair sums) const {
    Out* out = slot.output(args);
    if constexpr (HEAD_DIM > 0) {
      write_head(args, slot.token, out, sums);
    } else {
      write_outputs(args, out, sums);
    }
  }

  // For rows that are not heads. `out` is the slot's.
  template <bool IN_MEMORY = false>
  INLINE void write_outputs(const Args& args, Out* out, RowPair sums) const {
    if (row < args.rows) store<IN_MEMORY>(args, out, results<IN_MEMORY>(args, out, sums, true), true);
  }

  // Without the residual. With SwiGLU, the one result is `even`.
  INLINE RowPair own_results(const Args& args, RowPair sums) const {
    float even = sums.even + widen(bias[0]);
    float odd = sums.odd + widen(bias[1]);
    return {scaled(args, SWIGLU ? swiglu(args.swiglu, even, odd) : even), SWIGLU ? 0 : scaled(args, odd)};
  }

  // The two halves of write_outputs, which have no branches, so that a thread with many results can overlap them.
  // Nothing is read or written unless it is `wanted`.
  template <bool IN_MEMORY>
  INLINE RowPair results(const Args& args, const Out* out, RowPair sums, bool wanted) const {
    RowPair results = own_results(args, sums);
    if constexpr (ACCUMULATE && !(IN_MEMORY && STORES_PAIRS)) {
      results.even += widen(wanted ? out[output_of(row)] : Out{});
      if constexpr (!SWIGLU) results.odd += widen(wanted && has_odd_row(args) ? out[row + 1] : Out{});
    }
    return results;
  }

  // Adding in memory is still one addition for each output, so it gives the same bits every time.
  template <bool IN_MEMORY>
  INLINE void store(const Args& args, Out* out, RowPair results, bool wanted) const {
    if constexpr (IN_MEMORY && STORES_PAIRS) {
      add_pair_if(wanted, out + row, results.even, results.odd);
    } else if constexpr (STORES_PAIRS) {
      store_if(wanted, out + row, Vector<Out, 2>::of([&](int i) { return i == 0 ? results.even : results.odd; }));
    } else {
      store_if(wanted, out + output_of(row), narrow<Out>(results.even));
      if constexpr (!SWIGLU) store_if(wanted && has_odd_row(args), out + row + 1, narrow<Out>(results.odd));
    }
  }

 private:
  static constexpr bool STORES_PAIRS = OUT_PAIRED && !SWIGLU;

  INLINE bool has_odd_row(const Args& args) const { return OUT_PAIRED || row + 1 < args.rows; }

  // Queries go to `out`, and keys and values to the cache.
  INLINE void write_head(const Args& args, int token, Out* out, RowPair sums) const {
    if (row >= args.rows) return;
    float2 pair = {scaled(args, sums.even + widen(bias[0])), scaled(args, sums.odd + widen(bias[1]))};
    if (is_rotated(args)) pair = args.heads.rotated(args.heads.positions(token), dimension() / 2, pair);
    if (head() < args.heads.q_heads) {
      out[row] = narrow<Out>(pair.x);
      out[row + 1] = narrow<Out>(pair.y);
    } else {
      CachePlace place(args.heads, token, head());
      place.store(dimension(), pair.x);
      place.store(dimension() + 1, pair.y);
    }
  }

  // This is compiled even if there are no heads.
  INLINE int head() const { return u32(row) / max(HEAD_DIM, 1); }
  INLINE int dimension() const { return row - head() * HEAD_DIM; }
  INLINE bool is_rotated(const Args& args) const { return dimension() / 2 < args.heads.rotated_pairs(head()); }
};

// The warps that share some work, and this one's place among them.
struct Warps {
  int own = own_warp();
  int count = blockDim.x / WARP_LANES;
};

// The result, over some row tiles, of a group whose ids are out of range. A warp takes a slot.
INLINE void write_zeros(const Args& args, const Group& group, int first_tile, int tiles, Warps warps = {}) {
  if constexpr (ACCUMULATE) return;
  int first = output_of(first_tile * TILE_ROWS);
  int end = output_of(min((first_tile + tiles) * TILE_ROWS, args.rows));
  for (int member = warps.own; member < group.count; member += warps.count) {
    Slot slot = Slot::of(args, group, member);
    for (int i = first + lane(); i < end; i += WARP_LANES) slot.output(args)[i] = Out{};
  }
}
