// What the producers hand to the consumers in shared memory.
#pragma once
#include "attention/hopper/item.cuh"
#include "attention/tile.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/wgmma.cuh"

constexpr int STAGE_TILES = launcher::STAGE_TILES;    // of keys, or of their values
constexpr int STAGES = launcher::STAGES;              // in each of the two rings
constexpr int SHARED_BYTES = launcher::SHARED_BYTES;  // that a block has

constexpr int STAGE_KEYS = STAGE_TILES * TILE_KEYS;
constexpr int CONSUMERS = UNIT_ROWS / WARPGROUP_ROWS;
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int PRODUCER_WARPS = WARPGROUP_WARPS;

// Heads are padded with zeros to whole operands, and cut into panels of 64 dimensions.
constexpr int OPERAND_DIMS = 16;
constexpr int WIDE_DIM = round_up(DIM, OPERAND_DIMS);
constexpr int PANEL_DIMS = WgmmaRows::STRIDE / sizeof(Q);
constexpr int PANELS = ceil_div(DIM, PANEL_DIMS);

// Queries, keys or values, in the queries' type.
template <int ROWS>
struct Heads {
  static constexpr int PANEL_BYTES = ROWS * WgmmaRows::STRIDE;

  char panels[PANELS][PANEL_BYTES];

  INLINE char* at(u32 row, u32 dimension) {
    return panels[dimension / PANEL_DIMS] + WgmmaRows::offset(row, dimension % PANEL_DIMS * sizeof(Q));
  }

  // How far a dimension of the first row is from the first.
  static INLINE int bytes_to(int dimension) {
    return dimension / PANEL_DIMS * PANEL_BYTES + dimension % PANEL_DIMS * int(sizeof(Q));
  }
};

using Stage = Heads<STAGE_KEYS>;

// An item, with what the producers have learned of it.
struct Posting {
  Item item;
  // By producer warp: the sequence's length is past its room, or it has a page outside the cache. These are set
  // before the item's last values come.
  bool broken[PRODUCER_WARPS];
};

struct Shared {
  Heads<UNIT_ROWS> queries;
  Stage keys[STAGES];
  Stage values[STAGES];
  Handover of_queries;
  Handover of_keys[STAGES];
  Handover of_values[STAGES];
  // A posting comes with its queries, but is read for longer. So successive items take turns at these.
  Posting postings[2];
  int tickets[2];

  // One thread calls this.
  INLINE void set_up() {
    of_queries.set_up(WARPGROUP_THREADS + PRODUCER_WARPS, CONSUMER_WARPS);
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
      of_keys[stage].set_up(PRODUCER_WARPS, CONSUMER_WARPS);
      of_values[stage].set_up(PRODUCER_WARPS, CONSUMER_WARPS);
    }
    publish_barriers();
  }
};
static_assert(sizeof(Shared) + WGMMA_ALIGNMENT <= SHARED_BYTES);

// The stages that cover some keys. They start at a whole tile, and there is always one.
struct Stages {
  int first_key;
  int count;

  INLINE Stages(Keys keys)
      : first_key(u32(keys.begin) / TILE_KEYS * TILE_KEYS), count(max(ceil_div(keys.end - first_key, STAGE_KEYS), 1)) {}

  INLINE int key(int stage) const { return first_key + stage * STAGE_KEYS; }
};
