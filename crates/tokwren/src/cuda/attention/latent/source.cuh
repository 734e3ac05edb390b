// How queries and keys reach shared memory.
#pragma once
#include "attention/latent/ring.cuh"

constexpr int Q_COPY_BYTES = launcher::Q_COPY_BYTES;  // both parts of every query are aligned to this, up to 16
constexpr int AHEAD = launcher::AHEAD;
constexpr int EARLY = launcher::EARLY;
constexpr bool DEFER = launcher::DEFER;
constexpr bool ROWS_ADJACENT = launcher::ROWS_ADJACENT;  // in the cache, each row follows the last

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

  INLINE void copy(const Maps& maps, Shared& shared, int stage, int stage_key, int page) const {
    constexpr int BOX_BYTES = TILE_KEYS * WgmmaRows::STRIDE;
    Boxes boxes(stage_key, page);
    if (!has(stage_key) || !elected()) return;
    Barrier& landed = shared.signals[stage].landed;
    CachePolicy policy = CachePolicy::of(READ_ONCE);
    landed.arrive_expecting(boxes.count() * BOX_BYTES);
    boxes.for_each(maps, [&](const TensorMap& map, Corner corner, int panel) {
      map.copy(shared.stages[stage].panels[panel].at(boxes.row, 0), corner, landed, policy);
    });
  }

  // Brings half of this warp's tile as far as L2. A copy takes a panel at a time, in pieces too short for memory to
  // run at its full speed, but this takes them in order.
  INLINE void prefetch(const Args& args, int stage_key, int page) const {
    constexpr int HALF_KEYS = TILE_KEYS / GATHERERS;
    constexpr int ROW_BYTES = (DIM + ROTARY_DIM) * sizeof(Cache);
    Boxes boxes(stage_key, page);
    int skipped = boxes.gatherer * HALF_KEYS;
    int rows = min(keys.end - (stage_key + boxes.row + skipped), HALF_KEYS);
    if (!ROWS_ADJACENT || rows <= 0 || u32(boxes.page) >= args.pages || !elected()) return;
    const Cache* from = args.v.at(boxes.page, 0, boxes.slot + skipped);
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(rows * ROW_BYTES),
                 "l"(CachePolicy::of(READ_ONCE).bits));
  }

 private:
  // This warp's share of a stage.
  struct Boxes {
    int gatherer;
    int row;  // in the stage
    int slot;
    int page;

    INLINE Boxes(int stage_key, int page)
        : gatherer(warp() / WARPGROUP_WARPS),
          row(warp() % STAGE_TILES * TILE_KEYS),
          slot(PAGE ? (stage_key + row) & (PAGE - 1) : stage_key + row),
          page(from_lane(0, page)) {}

    INLINE int count() const { return GATHERER_PANELS + (gatherer == 0 ? 1 : 0); }

    // Calls use(map, corner, panel).
    template <class Use>
    INLINE void for_each(const Maps& maps, Use use) const {
      if (gatherer == 0) use(maps.rotary_parts, Corner{.row = slot, .outer = page}, LATENT_PANELS);
      UNROLL for (int own = 0; own < GATHERER_PANELS; own++) {
        int panel = gatherer * GATHERER_PANELS + own;
        use(maps.latents, Corner{.column = panel * PANEL_DIMS, .row = slot, .outer = page}, panel);
      }
    }
  };
};
