// How queries and keys reach shared memory.
#pragma once
#include "attention/latent/ring.cuh"

constexpr int Q_COPY_BYTES = launcher::Q_COPY_BYTES;  // both parts of every query are aligned to this, up to 16

struct Maps {
  TensorMap rotary_parts;
  TensorMap latents;
};

// Starts copying one part of a row's query, which has DIMS dimensions. The whole warp calls this.
template <int DIMS>
INLINE void copy_query(const Q* from, Panel* to, int row) {
  constexpr int PIECE_DIMS = Q_COPY_BYTES / sizeof(Q);
  UNROLL for (int first = 0; first < DIMS; first += WARP_LANES * PIECE_DIMS) {
    u32 dimension = first + lane() * PIECE_DIMS;
    char* place = to[dimension / PANEL_DIMS].at(row, dimension % PANEL_DIMS);
    if (dimension < DIMS) copy_async<Q_COPY_BYTES>(place, from + dimension);
  }
}

// Starts copying the item's queries. The whole block calls this.
INLINE void copy_queries(const Args& args, Shared& shared) {
  int rows = shared.item.rows;
  int first_row = shared.item.first_row;
  int first_token = shared.sequence.first_token;
  ROLLED for (int row = own_warp(); row < rows; row += THREADS / WARP_LANES) {
    int token = first_token + u32(first_row + row) / RATIO;
    int head = u32(first_row + row) % RATIO;
    copy_query<DIM>(args.latent_queries.at(token, head), shared.latent_queries(), row);
    copy_query<ROTARY_DIM>(args.q.at(token, head), &shared.rotary_queries, row);
  }
  commit_copies();
}

// A gatherer's warp copies one tile of each stage: the panels that its warpgroup gathers, and the first's the rotary
// parts too.
struct StageSource {
  int sequence;
  Keys keys;

  static_assert(STAGE_TILES == WARPGROUP_WARPS);

  // The shuffles let the keys, and the loops over them, use uniform registers.
  INLINE StageSource(const Shared& shared)
      : sequence(shared.item.sequence), keys{from_lane(0, shared.keys.begin), from_lane(0, shared.keys.end)} {}

  INLINE int first_key(int stage) const { return keys.begin + stage * STAGE_KEYS; }
  INLINE bool has(int stage_key) const { return stage_key < keys.end; }

  // Of this warp's tile. Callers ask ahead, to hide the load.
  INLINE int page(const Args& args, int stage_key) const {
    // It is outside the map, as is any bad page, and so gives zeros.
    constexpr int NO_PAGE = -1;
    int key = stage_key + own_warp() % STAGE_TILES * TILE_KEYS;
    if (key >= keys.end) return NO_PAGE;
    if constexpr (PAGE > 0) return args.page_table(sequence, u32(key) / PAGE);
    return sequence;
  }

  // Starts the copies, if the item has such a stage. The whole warp calls this.
  INLINE void copy(const Maps& maps, Shared& shared, int stage, int stage_key, int page) const {
    constexpr int BOX_BYTES = TILE_KEYS * WgmmaRows::STRIDE;
    u32 uniform_warp = warp();
    int gatherer = uniform_warp / WARPGROUP_WARPS;
    int row = uniform_warp % STAGE_TILES * TILE_KEYS;
    Corner corner{.row = PAGE ? (stage_key + row) & (PAGE - 1) : stage_key + row, .outer = from_lane(0, page)};
    if (!has(stage_key) || !elected()) return;

    Stage& to = shared.stages[stage];
    Barrier& landed = shared.signals[stage].landed;
    CachePolicy policy = CachePolicy::of(READ_ONCE);
    landed.arrive_expecting((GATHERER_PANELS + (gatherer == 0 ? 1 : 0)) * BOX_BYTES);
    if (gatherer == 0) maps.rotary_parts.copy(to.rotary_parts.at(row, 0), corner, landed, policy);
    UNROLL for (int own = 0; own < GATHERER_PANELS; own++) {
      int panel = gatherer * GATHERER_PANELS + own;
      corner.column = panel * PANEL_DIMS;
      maps.latents.copy(to.latents[panel].at(row, 0), corner, landed, policy);
    }
  }
};
