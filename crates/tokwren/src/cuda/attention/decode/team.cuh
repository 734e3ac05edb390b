// A team: the warps that share a ring of tiles in shared memory. Each has up to 16 of a unit's rows, so a team is one
// warp or two. A stage of the ring has a tile from each member, and every member takes in the whole stage at once.
#pragma once
#include "attention/decode/partial.cuh"

constexpr int TEAMS = launcher::TEAMS;            // in a block
constexpr int WARP_ROWS = launcher::WARP_ROWS;    // 8 or 16
constexpr int STAGES = launcher::STAGES;          // in a ring
constexpr int TEAM_BYTES = launcher::TEAM_BYTES;  // of shared memory, for a team's ring and later its partial

constexpr int TEAM_WARPS = ROWS / WARP_ROWS;
constexpr int THREADS = TEAMS * TEAM_WARPS * WARP_LANES;
constexpr int STAGE_BYTES = TEAM_WARPS * TILE_BYTES;
// The tiles from one turn of a team to its next.
constexpr int ROUND_TILES = CLUSTER * TEAMS * TEAM_WARPS;
static_assert(TEAM_BYTES >= PARTIAL_BYTES && TEAM_BYTES >= STAGES * STAGE_BYTES);

INLINE char* memory_of_team(int index) { return shared_memory + index * TEAM_BYTES; }
INLINE Partial& partial_of_team(int index) { return *reinterpret_cast<Partial*>(memory_of_team(index)); }

struct Team {
  int index = u32(warp()) / TEAM_WARPS;
  int member = u32(warp()) % TEAM_WARPS;  // this warp's place

  INLINE void meet() const {
    if constexpr (TEAM_WARPS == 1) {
      __syncwarp();
    } else if constexpr (TEAMS == 1) {
      // A kernel that numbers its meetings as it runs takes so many of an SM's barriers that few blocks fit.
      __syncthreads();
    } else {
      Meeting{.number = 1 + index, .threads = TEAM_WARPS * WARP_LANES}.attend();
    }
  }
};

// A team's turns at a portion's tiles.
struct Turns {
  Team team;
  TileSource source;
  int first;  // the tile at which the first turn begins
  int end;

  INLINE Turns(const Units& units, const Unit& unit, const Portion& portion)
      : source{units.sequence.index, unit.kv_head, units.keys},
        first(portion.begin + (team.index * CLUSTER + cluster_rank()) * TEAM_WARPS),
        end(portion.end) {
    // The last stage may reach into the next block's portion.
    if constexpr (TEAM_WARPS > 1) source.keys.end = min(source.keys.end, source.first_key() + end * TILE_KEYS);
  }

  // Of the tile that this warp copies.
  INLINE int page_of_turn(const Args& args, int turn) const {
    return source.page(args, first + turn * ROUND_TILES + team.member);
  }

  // Starts the ring's first tiles on their way to L2, if each half of a tile is one run of memory.
  INLINE void prefetch_ring(const Args& args, const int (&pages)[STAGES]) const {
    if constexpr (SLOTS_ADJACENT && !SMALL_PAGES && KEY_CHUNK == DIM && COPY_BYTES == VECTOR_BYTES) {
      UNROLL for (int stage = 0; stage < STAGES; stage++) {
        int tile = first + stage * ROUND_TILES + team.member;
        if (lane() > 0 || tile >= end || u32(pages[stage]) >= args.pages) continue;
        int key = source.first_key() + tile * TILE_KEYS;
        int slot = PAGE ? key & (PAGE - 1) : key;
        int bytes = min(TILE_KEYS, source.keys.end - key) * DIM * sizeof(Cache);
        prefetch_run(args.k.at(pages[stage], source.kv_head, slot), bytes);
        prefetch_run(args.v.at(pages[stage], source.kv_head, slot), bytes);
      }
    }
  }

  INLINE void fill_ring(const Args& args, const int (&pages)[STAGES]) {
    UNROLL for (int stage = 0; stage < STAGES; stage++) copy(args, stage, first + stage * ROUND_TILES, pages[stage]);
  }

  // Takes in each stage, and refills it for the turn STAGES ahead, whose `page` was read a turn earlier. The ring must
  // be full, and `page` starts as that of turn STAGES. A warp that has no rows only copies.
  INLINE void attend(const Args& args, WarpRows<WARP_ROWS>& rows, bool has_rows, int page) {
    if constexpr (TEAM_WARPS > 1) {
      UNROLL for (Keys& visible : rows.visible) visible.end = min(visible.end, source.keys.end);
    }
    int stage = 0;
    ROLLED for (int tile = first; tile < end; tile += ROUND_TILES) {
      int ahead = tile + STAGES * ROUND_TILES;
      int next_page = source.page(args, ahead + ROUND_TILES + team.member);
      // This lane's copies to the oldest stage have landed, and after the meeting so have the others'.
      await_copies<STAGES - 1>();
      team.meet();
      if (has_rows) rows.attend<TEAM_WARPS>(args, place_of_stage(stage), source.first_key() + tile * TILE_KEYS);
      // No lane may refill the stage while another still reads it.
      team.meet();
      copy(args, stage, ahead, page);
      page = next_page;
      stage = next_in_ring<STAGES>(stage);
    }
  }

 private:
  INLINE char* place_of_stage(int stage) const { return memory_of_team(team.index) + stage * STAGE_BYTES; }

  // This warp's share of the turn that begins at `tile`.
  INLINE void copy(const Args& args, int stage, int tile, int page) {
    if (tile < end) source.copy(args, place_of_stage(stage) + team.member * TILE_BYTES, tile + team.member, page);
    // Even if there were none, since await_copies counts commits.
    commit_copies();
  }
};
