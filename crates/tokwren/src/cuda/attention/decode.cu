// Attention for sequences with few queries.
//
// A row is one query head of one token, and a unit is a few rows of one sequence and KV head. A tile is 16 keys with
// their values. Every block lays all units end to end, weighed by their tiles, and takes an equal share of that line.
// So the work follows the lengths on the device, and a long sequence spreads over as many blocks as it calls for.
//
// A block's portion of a unit is the tiles that fall in its share. Warps take turns at those, each through its own ring
// of copies in shared memory. Each leaves a partial: the rows' maxima, sums and weighted values over the keys that it
// saw. The block merges those, and a unit that spans blocks is merged again by the last of them to finish.
//
// A lone sequence needs no line, and each of its units has a row of the grid. If it is short, that row is a cluster,
// whose blocks take turns at the tiles and merge in shared memory.
//
// Finding its share takes a block two dependent loads and more than a microsecond. So it does that while the kernel
// before is still running, from whatever the lengths and page table then hold, and checks that guess while its first
// keys are on their way. Nothing is written on a guess.
//
// The calls go up the file: the kernel, run_share, run_unit, then attend_portion and finish. Read line.cuh first, for
// Units, Walk and Portion. Args is in call.cuh, and decode.rs chooses the `launcher::` constants.
#include "attention/partial.cuh"
#include "primitives/cluster.cuh"
#include "primitives/prefetch.cuh"

constexpr int WARPS = launcher::WARPS;
constexpr int STAGES = launcher::STAGES;                // in a warp's ring, of one tile each
constexpr int WARP_BYTES = launcher::WARP_BYTES;        // of shared memory, for a warp's ring and later its partial
constexpr int MERGE_BATCH = launcher::MERGE_BATCH;      // the other blocks' partials that a thread has in flight
constexpr bool GUESS = launcher::GUESS;                 // the share is found before the inputs are ready
constexpr int BLOCKS_PER_SM = launcher::BLOCKS_PER_SM;  // that must have room for their registers

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int CLUSTER_WARPS = CLUSTER * WARPS;
static_assert(LONE || CLUSTER == 1);
static_assert(WARP_BYTES >= PARTIAL_BYTES && WARP_BYTES >= STAGES * TILE_BYTES);

INLINE char* memory_of_warp(int index) { return shared_memory + index * WARP_BYTES; }

// A warp's turns at a portion's tiles: every CLUSTER_WARPS-th from `first`, up to `end`.
struct Turns {
  char* ring;
  TileSource source;
  int first;
  int end;

  INLINE int page_of_turn(const Args& args, int turn) const { return source.page(args, first + turn * CLUSTER_WARPS); }

  // Starts the ring's first tiles on their way to L2, if each half of a tile is one run of memory.
  INLINE void prefetch_ring(const Args& args, const int (&pages)[STAGES]) const {
    if constexpr (SLOTS_ADJACENT && !SMALL_PAGES && KEY_CHUNK == DIM && COPY_BYTES == VECTOR_BYTES) {
      UNROLL for (int stage = 0; stage < STAGES; stage++) {
        int tile = first + stage * CLUSTER_WARPS;
        if (lane() > 0 || tile >= end || u32(pages[stage]) >= args.pages) continue;
        int key = source.first_key() + tile * TILE_KEYS;
        int slot = PAGE ? key & (PAGE - 1) : key;
        int bytes = min(TILE_KEYS, source.keys.end - key) * DIM * sizeof(Cache);
        prefetch_to_l2(args.k.at(pages[stage], source.kv_head, slot), bytes);
        prefetch_to_l2(args.v.at(pages[stage], source.kv_head, slot), bytes);
      }
    }
  }

  INLINE void fill_ring(const Args& args, const int (&pages)[STAGES]) {
    UNROLL for (int stage = 0; stage < STAGES; stage++) copy(args, stage, first + stage * CLUSTER_WARPS, pages[stage]);
  }

  // Takes in each tile, and refills its stage with the tile STAGES turns ahead, whose `page` was read a turn earlier.
  // The ring must be full, and `page` starts as that of turn STAGES.
  INLINE void attend(const Args& args, WarpRows<ROWS>& rows, int page) {
    int stage = 0;
    ROLLED for (int tile = first; tile < end; tile += CLUSTER_WARPS) {
      int ahead = tile + STAGES * CLUSTER_WARPS;
      int next_page = source.page(args, ahead + CLUSTER_WARPS);
      // This lane's copies of the oldest tile have landed, and after the barrier so have the other lanes'.
      await_copies<STAGES - 1>();
      __syncwarp();
      rows.attend<1>(args, ring + stage * TILE_BYTES, source.first_key() + tile * TILE_KEYS);
      // No lane may refill the stage while another still reads it.
      __syncwarp();
      copy(args, stage, ahead, page);
      page = next_page;
      stage = next_in_ring<STAGES>(stage);
    }
  }

 private:
  INLINE void copy(const Args& args, int stage, int tile, int page) {
    if (tile < end) source.copy(args, ring + stage * TILE_BYTES, tile, page);
    // Even if there were none, since await_copies counts commits.
    commit_copies();
  }
};

INLINE void prefetch_gates(const Args& args, const Sequence& sequence, int kv_head, int first_row) {
  constexpr int SECTOR_GATES = SECTOR_BYTES / sizeof(Gate);
  constexpr int ROW_SECTORS = ceil_div(DIM, SECTOR_GATES);
  ROLLED for (u32 i = threadIdx.x; i < ROWS * ROW_SECTORS; i += THREADS) {
    u32 row = min(first_row + i / ROW_SECTORS, sequence.rows() - 1);
    const Gate* gates = args.gates.at(sequence.first_token + row / RATIO, kv_head * RATIO + row % RATIO);
    prefetch_line(gates + i % ROW_SECTORS * SECTOR_GATES);
  }
}

// Each warp takes its turns, and leaves its partial where its ring was. It returns false if the walk was a wrong guess.
INLINE bool attend_portion(const Args& args, Walk& walk, const Units& units, int kv_head, int first_row,
                           const Portion& portion) {
  Turns turns{.ring = memory_of_warp(warp()),
              .source = {units.sequence.index, kv_head, units.keys},
              .first = portion.begin + warp() * CLUSTER + cluster_rank(),
              .end = portion.end};
  int pages[STAGES];
  UNROLL for (int i = 0; i < STAGES; i++) pages[i] = turns.page_of_turn(args, i);
  if (walk.guessing) {
    // A cluster only loses time by this.
    if constexpr (CLUSTER == 1) turns.prefetch_ring(args, pages);
    await_inputs();
  }

  // Small loads go before the copies, or they would queue behind them: the pages and lengths that check a guess, the
  // queries (which WarpRows reads), and the sinks and gates that writing the rows will need.
  int next_page = turns.page_of_turn(args, STAGES);
  int true_pages[STAGES];
  UNROLL for (int i = 0; i < STAGES; i++) true_pages[i] = walk.guessing ? turns.page_of_turn(args, i) : pages[i];
  WarpRows<ROWS> rows(args, units.sequence, kv_head, first_row);
  if (args.sinks) prefetch_line(args.sinks.at(kv_head * RATIO + lane() % RATIO));
  if constexpr (GATED) prefetch_gates(args, units.sequence, kv_head, first_row);
  turns.fill_ring(args, pages);

  if (walk.guessing) {
    bool right = walk.holds(args, units);
    UNROLL for (int i = 0; i < STAGES; i++) right &= true_pages[i] == pages[i];
    walk.guessing = false;
    if (!__all_sync(ALL_LANES, right)) {
      await_copies<0>();
      return false;
    }
  }

  turns.attend(args, rows, next_page);
  // A length past the sequence's room, or a page outside the cache, makes the rows NaN.
  bool broken = __any_sync(ALL_LANES, units.sequence.overlong || turns.source.met_bad_page);
  reinterpret_cast<Partial*>(turns.ring)->store(rows, broken);
  return true;
}

// Counts this block in, and tells whether it is the last of `blocks`. If so, it sees what the others wrote, and the
// count is zero again.
INLINE bool arrives_last(u32* arrivals, int blocks) {
  __syncthreads();
  u32 earlier = threadIdx.x == 0 ? count_arrival(arrivals, blocks - 1) : 0;
  return __syncthreads_or(earlier == blocks - 1);
}

INLINE Partial& partial_of_warp(int index) { return *reinterpret_cast<Partial*>(memory_of_warp(index)); }

// Merges the warps' partials, and writes the unit's rows unless other blocks have yet to finish theirs.
INLINE void finish(const Args& args, const Sequence& sequence, int kv_head, int first_row, int rows,
                   const Portion& portion) {
  // Only the units at the ends of a share can be split. So a block has two partials in the workspace: the first for a
  // unit that an earlier block started, and the second for one that it starts itself.
  auto of_block = [&](int block) -> Partial& {
    bool starts = block == portion.first_block;
    return reinterpret_cast<Partial*>(args.merging.partials)[2 * block + (starts ? 1 : 0)];
  };
  auto destination = [&](int row) { return Destination(args, sequence, kv_head, first_row + row); };

  for_each_four<THREADS>(rows, [&](int row, int dimension) {
    Four four;
    four.merge<WARPS>(row, dimension, WARPS, partial_of_warp);
    if (portion.blocks == 1) {
      four.write(args, destination(row), dimension);
    } else {
      four.store(of_block(own_block()), row, dimension);
    }
  });
  if (portion.blocks == 1) {
    // The next unit's copies will overwrite the partials.
    __syncthreads();
    return;
  }
  if (!arrives_last(args.merging.arrivals + portion.first_block, portion.blocks)) return;
  for_each_four<THREADS>(rows, [&](int row, int dimension) {
    Destination to = destination(row);
    Four four;
    four.merge<MERGE_BATCH>(row, dimension, portion.blocks,
                            [&](int i) -> Partial& { return of_block(portion.first_block + i); });
    four.write(args, to, dimension);
  });
}

// The same for a cluster, which has the whole unit. Its blocks take the rows in turn.
INLINE void finish_in_cluster(const Args& args, const Sequence& sequence, int kv_head, int first_row, int rows) {
  // A block's own partial lies after its warps' memory.
  Partial& own_partial = partial_of_warp(WARPS);
  for_each_four<THREADS>(rows, [&](int row, int dimension) {
    Four four;
    four.merge<WARPS>(row, dimension, WARPS, partial_of_warp);
    four.store(own_partial, row, dimension);
  });
  __syncwarp();
  cluster_sync();

  int own_rows = ceil_div(max(rows - cluster_rank(), 0), CLUSTER);
  for_each_four<THREADS>(own_rows, [&](int own, int dimension) {
    int row = own * CLUSTER + cluster_rank();
    Four four;
    four.merge<CLUSTER>(row, dimension, CLUSTER, [&](int rank) -> Partial& { return in_block(rank, own_partial); });
    four.write(args, Destination(args, sequence, kv_head, first_row + row), dimension);
  });
  // No block may end while its partial is being read.
  __syncwarp();
  cluster_meet();
}

// Does this block's portion of one of the current sequence's units, if it has one. It returns false on a wrong guess.
INLINE bool run_unit(const Args& args, Walk& walk, const Units& units, int unit) {
  Portion portion;
  if constexpr (CLUSTER > 1) {
    portion = {.begin = 0, .end = units.tiles};
  } else if constexpr (LONE) {
    if (!portion.find_in_row(args, units)) return true;
  } else {
    if (!portion.find(args, walk, units, unit)) return true;
  }
  // A sequence's units are [unit_in_head][kv_head]. Most have one in each head, and are spared the division.
  int unit_in_head = unit < args.kv_heads ? 0 : u32(unit) / args.kv_heads;
  int kv_head = unit - unit_in_head * args.kv_heads;
  int first_row = unit_in_head * ROWS;
  int rows = min(ROWS, units.sequence.rows() - first_row);
  if (!attend_portion(args, walk, units, kv_head, first_row, portion)) return false;
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    finish_in_cluster(args, units.sequence, kv_head, first_row, rows);
  } else {
    finish(args, units.sequence, kv_head, first_row, rows, portion);
  }
  return true;
}

// Does this block's share of the line. It returns false, having written nothing, if a guess was wrong or unchecked.
INLINE bool run_share(const Args& args, bool guessing) {
  Walk walk{.total = Line::measure(args, 0).total, .guessing = guessing};
  walk.share = ceil_div(walk.total, gridDim.x);
  int begin = blockIdx.x * walk.share;
  int end = begin + walk.share;
  auto size_of = [&](int index) { return Units(args, index).size(); };
  // This also moves walk.place to where that sequence starts on the line.
  int sequence = args.sequences == 1 ? 0 : find_sequence(args, begin, walk.place, size_of);
  for (; sequence < args.sequences && walk.place < end; sequence++) {
    Units units(args, sequence);
    int unit = u32(max(begin - walk.place, 0)) / units.weight;
    for (; unit < units.count && walk.place + unit * units.weight < end; unit++) {
      if (!run_unit(args, walk, units, unit)) return false;
    }
    // The first portion checks the guess. If this sequence had none, the walk must not go on from unchecked lengths.
    if (walk.guessing) break;
    walk.place += units.size();
  }
  if (walk.guessing) await_inputs();
  return !walk.guessing;
}

// The same for a lone sequence, whose units each have a row of the grid.
INLINE bool run_lone_share(const Args& args, bool guessing) {
  Walk walk{.guessing = guessing};
  if (!run_unit(args, walk, Units(args, 0), blockIdx.y)) return false;
  if (walk.guessing) await_inputs();
  return !walk.guessing;
}

// The same arguments, with what is known of a lone sequence spelt out for the compiler.
INLINE Args simplified(Args args) {
  if constexpr (LONE) {
    args.sequences = 1;
    args.query_offsets.data = nullptr;
    args.starts.data = nullptr;
    args.query_positions.data = nullptr;
  }
  return args;
}

INLINE void run(const Args& args) {
  if constexpr (!GUESS) await_inputs();
  // A loop, so that the code exists once. It goes round again only after a guess that failed. Each warp guesses for
  // itself, and one that starts again meets the others at the first barrier, in run_unit.
  bool guessing = GUESS;
  ROLLED while (!(LONE ? run_lone_share(args, guessing) : run_share(args, guessing))) {
    __syncwarp();
    guessing = false;
  }
  if (args.query_offsets) write_padding<THREADS>(args);
}

KERNEL(attention_decode, THREADS, BLOCKS_PER_SM) {
  if constexpr (LONE) {
    run(simplified(args));
  } else {
    run(args);
  }
}
