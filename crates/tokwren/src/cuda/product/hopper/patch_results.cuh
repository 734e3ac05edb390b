// How a patch's sums become results. They pass through shared memory, where a thread can take four adjacent rows, and
// other blocks can reach them.
#pragma once
#include "product/epilogue.cuh"
#include "product/hopper/patch.cuh"

constexpr bool OUT_IN_FOURS = launcher::OUT_IN_FOURS;  // four adjacent outputs can be stored as one
static_assert(HEAD_DIM == 0);

// To shared memory. Unlike an ordinary store, it keeps its place after a wait for wgmma, and it compiles far sooner.
INLINE void store_pair(u32 address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second));
}

// By token and row, from the first that the patch takes.
struct PatchSums {
  float* first;
  int stride;

  // The padding puts the same rows of four tokens in different banks.
  INLINE PatchSums(PatchShared& shared, int rows)
      : first(reinterpret_cast<float*>(shared.room())), stride(rows + OCTET) {}

  INLINE float* at(int token, int row) const { return first + token * stride + row; }

  // What a warp's products left, from `first_row` on.
  template <int OCTETS>
  INLINE void put(int warp, int first_row, const float (&sums)[OCTETS][4]) const {
    constexpr int WARP_TOKENS = WARPGROUP_ROWS / WARPGROUP_WARPS;
    UNROLL for (int half = 0; half < 2; half++) {
      u32 own = shared_address(at(warp * WARP_TOKENS + half * OCTET + quad(), first_row + 2 * quad_lane()));
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        store_pair(own + octet * OCTET * sizeof(float), sums[octet][2 * half], sums[octet][2 * half + 1]);
      }
    }
  }
};

// Finishes four adjacent rows.
struct FourRows {
  static constexpr int OUTPUTS = SWIGLU ? 2 : 4;
  using Outputs = Vector<Out, OUTPUTS>;

  Epilogue low;
  Epilogue high;

  INLINE FourRows() {}

  INLINE FourRows(const Args& args, int row) : low(args, 0, row), high(args, 0, row + 2) {}

  // What the results are added to. It is read apart, so that several loads can go together.
  INLINE Outputs residual(const Args& args, int token) const {
    if constexpr (OUT_IN_FOURS && ACCUMULATE) return Outputs::load(place(args, token));
    return {};
  }

  INLINE void write(const Args& args, int token, float4 sums, const Outputs& residual) const {
    if constexpr (OUT_IN_FOURS) {
      RowPair first = low.own_results(args, {sums.x, sums.y});
      RowPair second = high.own_results(args, {sums.z, sums.w});
      float results[4] = {first.even, SWIGLU ? second.even : first.odd, second.even, second.odd};
      Outputs::of([&](int i) { return ACCUMULATE ? results[i] + residual[i] : results[i]; }).store(place(args, token));
    } else {
      low.write(args, {token, 0}, {sums.x, sums.y});
      high.write(args, {token, 0}, {sums.z, sums.w});
    }
  }

 private:
  INLINE Out* place(const Args& args, int token) const { return args.out.at(token, 0) + output_of(low.row); }
};

// The tokens that a thread has on their way at once.
constexpr int BATCH = 4;

// Adds up the same places of every block that has the patch, for the first `count` of a batch.
INLINE void add_splits(const Args& args, const Patch& patch, const float4* (&places)[BATCH], int count,
                       float4 (&sums)[BATCH]) {
  constexpr int SPLITS_AT_ONCE = 4;
  UNROLL for (float4& sum : sums) sum = {};
  ROLLED for (int first = 0; first < splits(args.patches); first += SPLITS_AT_ONCE) {
    float4 parts[SPLITS_AT_ONCE][BATCH] = {};
    UNROLL for (int later = 0; later < SPLITS_AT_ONCE; later++) {
      int split = first + later;
      int rank = patch.rank_of_split(args.patches, min(split, splits(args.patches) - 1));
      UNROLL for (int i = 0; i < BATCH; i++) {
        const float4* place = split == patch.split ? places[i] : &in_block(rank, *places[i]);
        if (split < splits(args.patches) && i < count) parts[later][i] = *place;
      }
    }
    UNROLL for (const auto& of_split : parts) {
      UNROLL for (int i = 0; i < BATCH; i++) {
        float4 part = of_split[i];
        sums[i] = {sums[i].x + part.x, sums[i].y + part.y, sums[i].z + part.z, sums[i].w + part.w};
      }
    }
  }
}

// A thread's share of the results. It keeps its rows, and takes tokens in turn with the others that have those, in all
// blocks that have the patch. It is made early, so that the bias is there when the sums are.
struct PatchWriter {
  FourRows rows;
  int in_patch;  // the first of those rows
  int first_token;
  int turns;

  INLINE PatchWriter() {}

  INLINE PatchWriter(const Args& args, const Patch& patch) {
    u32 token_threads = patch.rows.size / THREAD_ROWS;
    int block_turns = THREADS / token_threads;
    int own_turn = threadIdx.x / token_threads;
    in_patch = threadIdx.x % token_threads * THREAD_ROWS;
    int row = patch.rows.first_taken + in_patch;
    rows = FourRows(args, row);
    turns = block_turns * splits(args.patches);
    bool has_work = own_turn < block_turns && row >= patch.rows.first && row < patch.rows.end;
    first_token = has_work ? patch.tokens.first + own_turn * splits(args.patches) + patch.split : patch.tokens.end;
  }

  // The whole cluster calls this, once its blocks have put their sums.
  INLINE void write(const Args& args, const Patch& patch, PatchShared& shared) const {
    bool is_split = splits(args.patches) > 1;
    if (is_split) cluster_sync();
    ROLLED for (int first = first_token; first < patch.tokens.end; first += BATCH * turns) {
      write_batch(args, patch, PatchSums(shared, patch.rows.size), first);
    }
    // A block must outlast the others' reads of its sums.
    __syncwarp();
    if (is_split) cluster_meet();
  }

 private:
  INLINE void write_batch(const Args& args, const Patch& patch, const PatchSums& patch_sums, int first) const {
    int count = 0;
    UNROLL for (int i = 0; i < BATCH; i++) count += first + i * turns < patch.tokens.end;

    const float4* places[BATCH];
    FourRows::Outputs residuals[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      // Past the end, the first is read again.
      int token = i < count ? first + i * turns : first;
      places[i] = reinterpret_cast<const float4*>(patch_sums.at(token - patch.tokens.first_taken, in_patch));
      residuals[i] = rows.residual(args, token);
    }
    float4 sums[BATCH];
    if (splits(args.patches) > 1) {
      add_splits(args, patch, places, count, sums);
    } else {
      UNROLL for (int i = 0; i < BATCH; i++) sums[i] = *places[i];
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (i < count) rows.write(args, first + i * turns, sums[i], residuals[i]);
    }
  }
};
