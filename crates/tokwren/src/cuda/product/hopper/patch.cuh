// The patch that a block of `patches.cu` takes, and the ring through which its two sides come.
#pragma once
#include "primitives/cluster.cuh"
#include "primitives/mma.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/wgmma.cuh"
#include "product/call.cuh"

constexpr int MOST_STAGES = launcher::MOST_STAGES;  // in the ring
constexpr int ROW_STEP = launcher::ROW_STEP;        // a patch's rows are a multiple of this
constexpr int MOST_ROWS = launcher::MOST_ROWS;

// Two warpgroups multiply. Two warps of the third copy, and it lends the others its registers.
constexpr int WEIGHTS_WARP = 2 * WARPGROUP_WARPS;
constexpr int INPUTS_WARP = WEIGHTS_WARP + 1;
constexpr int THREADS = 3 * WARPGROUP_THREADS;
static_assert(X_PARTS == 1 && MOST_STAGES <= WARP_LANES);

// The adjacent rows whose results a thread writes.
constexpr int THREAD_ROWS = 4;

INLINE int busy_consumer_warps(const Patches& patches) {
  return ceil_div(patches.tokens, WARPGROUP_ROWS) * WARPGROUP_WARPS;
}

// A patch's tokens or rows. Bulk copies are slow past the end of a tensor, so the last patches go back and take some
// again, which they do not write.
struct Span {
  int size;
  int first;
  int end;
  int first_taken;  // a multiple of `step`, as `size` is

  INLINE Span() {}

  INLINE Span(int number, int size, int all, int step)
      : size(size),
        first(number * size),
        end(min(first + size, all)),
        first_taken(clamp(round_up(all - size, step), 0, first)) {}
};

// The one or two blocks of a cluster that want the same side of their patches. Each fetches its part for both.
struct Sharers {
  bool are_two;
  int own;    // 0 or 1
  u16 ranks;  // a bit for each

  INLINE Sharers() {}

  // Their ranks differ in `bit`, which is zero if there is only one.
  INLINE Sharers(int rank, int bit) : are_two(bit != 0), own((rank & bit) != 0), ranks(1 << rank | 1 << (rank ^ bit)) {}
};

// A cluster has up to CLUSTER blocks, as each launch chooses. These are those that have the same columns: 1, 2 or 4.
INLINE int neighbours(const Patches& patches) { return 1 << (patches.row_bits + patches.token_bits); }
INLINE int splits(const Patches& patches) { return 1 << patches.split_bits; }

// From the lowest bits up, a block's x counts its cluster's rows, tokens and splits, and then clusters along the
// tokens. Its y counts clusters along the rows.
struct Patch {
  Span tokens;
  Span rows;
  Sharers of_weights;
  Sharers of_inputs;
  int first_neighbour;  // a rank
  int among_neighbours;
  int split;
  int first_column_tile;
  int end_column_tile;

  INLINE Patch(const Args& args) {
    const Patches& patches = args.patches;
    int neighbour_bits = patches.row_bits + patches.token_bits;
    int cluster_bits = neighbour_bits + patches.split_bits;
    int token_cluster = blockIdx.x >> cluster_bits;
    int rank = blockIdx.x - (token_cluster << cluster_bits);
    split = rank >> neighbour_bits;
    first_neighbour = split << neighbour_bits;
    among_neighbours = rank - first_neighbour;

    of_inputs = Sharers(rank, patches.row_bits);
    of_weights = Sharers(rank, patches.token_bits << patches.row_bits);
    tokens = Span((token_cluster << patches.token_bits) + of_weights.own, patches.tokens, args.tokens, 1);
    rows = Span((blockIdx.y << patches.row_bits) + of_inputs.own, patches.rows, args.rows, THREAD_ROWS);
    first_column_tile = split * COLUMN_TILES >> patches.split_bits;
    end_column_tile = (split + 1) * COLUMN_TILES >> patches.split_bits;
  }

  // The rank of the block that has this patch, and another split of its columns.
  INLINE int rank_of_split(const Patches& patches, int other) const {
    return other * neighbours(patches) + among_neighbours;
  }
};

// The stages follow it, each with its weights and then its inputs.
struct alignas(WGMMA_ALIGNMENT) PatchShared {
  Handover of_stages[MOST_STAGES];

  INLINE char* room() { return reinterpret_cast<char*>(this + 1); }

  // One warp calls this.
  INLINE void set_up(const Patches& patches) {
    constexpr int PRODUCERS = 2;
    // Copies land in a block's neighbours too, so all of those must have emptied a stage.
    int consumers = neighbours(patches) * busy_consumer_warps(patches);
    if (lane() < MOST_STAGES) of_stages[lane()].set_up(PRODUCERS, consumers);
    publish_barriers();
  }
};
static_assert(sizeof(PatchShared) == WGMMA_ALIGNMENT);

// One warp's way round the ring.
struct PatchRing {
  PatchShared& shared;
  int stages;
  int stage_bytes;
  RingPlace place;

  INLINE PatchRing(const Patches& patches, PatchShared& shared)
      : shared(shared), stages(patches.ring_stages), stage_bytes((patches.rows + patches.tokens) * WgmmaRows::STRIDE) {}

  INLINE Handover& handover() const { return shared.of_stages[place.stage]; }
  INLINE char* stage() const { return shared.room() + place.stage * stage_bytes; }
  INLINE void advance() { place.advance(stages); }
};
