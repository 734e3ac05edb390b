// What a block holds in shared memory, and the barriers between its warpgroups.
#pragma once
#include "attention/sums.cuh"
#include "attention/wide/keys.cuh"
#include "primitives/bulk.cuh"
#include "primitives/wgmma_shared.cuh"

constexpr int ROTARY_DIM = launcher::ROTARY_DIM;
constexpr int SHARED_BYTES = launcher::SHARED_BYTES;  // that a block has

// The gatherers are a block's first warpgroups, and the scorer is its last.
constexpr int GATHERERS = 2;
constexpr int GATHERER_WARPS = GATHERERS * WARPGROUP_WARPS;
constexpr int GATHERER_THREADS = GATHERERS * WARPGROUP_THREADS;
constexpr int THREADS = GATHERER_THREADS + WARPGROUP_THREADS;
// A call with more sequences waits before it reads their lengths. See start.cuh.
constexpr int MOST_GUESSED = WARPGROUP_THREADS;

constexpr int STAGES = 3;
constexpr int STAGE_KEYS = 64;
constexpr int STAGE_TILES = STAGE_KEYS / TILE_KEYS;

// Latents and rotary parts are cut into panels of 64 dimensions, and padded with zeros.
constexpr int PANEL_DIMS = WgmmaRows::STRIDE / sizeof(Q);
constexpr int GATHERER_PANELS = ceil_div(DIM, GATHERERS* PANEL_DIMS);
constexpr int LATENT_PANELS = GATHERERS * GATHERER_PANELS;
// What one product consumes of each row of a.
constexpr int STEP_DIMS = 16;
constexpr int STEP_BYTES = STEP_DIMS * sizeof(Q);
constexpr int PANEL_STEPS = PANEL_DIMS / STEP_DIMS;
// Queries, keys and weights are all square panels, so each can lie where another did.
static_assert(ROWS == WARPGROUP_ROWS && STAGE_KEYS == ROWS && PANEL_DIMS == ROWS && ROTARY_DIM <= PANEL_DIMS);

struct Panel {
  char bytes[ROWS * WgmmaRows::STRIDE];

  INLINE char* at(u32 row, u32 column) { return bytes + WgmmaRows::offset(row, column * sizeof(Q)); }
};

struct Stage {
  Panel latents[LATENT_PANELS];
  union {
    Panel rotary_parts;  // until the stage is scored
    Panel weights;       // from then on, with a row for each query
  };
};

// What the scorer tells the gatherers about a stage, besides its weights.
struct Signals {
  Barrier landed;
  Barrier weighed;
  // What a row's sums so far must be multiplied by.
  float shrinks[ROWS];
};

struct Shared {
  union {
    Sequence guessed_sequences[MOST_GUESSED];  // at the start
    Stage stages[STAGES];
  };
  union {
    Panel rotary_queries;
    Statistics statistics[ROWS];  // at the end
  };
  // Of the latent queries. The scorer's registers have room for all steps but one.
  NarrowOperand first_step;
  Signals signals[STAGES];
  Item item;
  Sequence sequence;
  Keys keys;    // of the item. They begin at a whole tile.
  bool broken;  // the sequence's length is past its room, or it has a page outside the cache

  // The latent queries pass through the last stage on their way to the scorer's registers.
  INLINE Panel* latent_queries() { return stages[STAGES - 1].latents; }

  // One thread calls this.
  INLINE void set_up() {
    UNROLL for (Signals& of_stage : signals) {
      of_stage.landed.set_up(GATHERER_WARPS);
      of_stage.weighed.set_up(WARPGROUP_WARPS);
    }
    broken = false;
    publish_barriers();
  }

  // The same thread calls this, before it sets the barriers up again.
  INLINE void take_down() {
    auto invalidate = [](Barrier& barrier) {
      asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(barrier.address()) : "memory");
    };
    UNROLL for (Signals& of_stage : signals) {
      invalidate(of_stage.landed);
      invalidate(of_stage.weighed);
    }
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// There is no room to spare for `aligned_shared`.
extern __shared__ __align__(WGMMA_ALIGNMENT)
char aligned_memory[];

INLINE Meeting scorer_warps() { return {.number = 1, .threads = WARPGROUP_THREADS}; }
INLINE Meeting gatherer_warps() { return {.number = 2, .threads = GATHERER_THREADS}; }
INLINE Meeting queries_taken() { return {.number = 3, .threads = THREADS}; }
INLINE Meeting statistics_stored() { return {.number = 4, .threads = THREADS}; }

constexpr int WARP_ROWS = OWN_ROWS * OCTET;
INLINE int first_row_of_warp() { return own_warp() % WARPGROUP_WARPS * WARP_ROWS; }
INLINE int own_row(int own) { return first_row_of_warp() + own * OCTET + quad(); }
