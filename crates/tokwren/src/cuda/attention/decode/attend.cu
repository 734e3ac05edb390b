// Attention for sequences with few queries.
//
// A row is one query head of one token, and a unit is up to 32 rows of one sequence and KV head. A tile is 16 keys with
// their values. Every block lays all units end to end, weighed by their tiles, and takes an equal share of that line.
// So the work follows the lengths on the device, and a long sequence spreads over as many blocks as it calls for.
//
// A block's portion of a unit is the tiles that fall in its share. Teams take turns at those, each through its own ring
// of copies in shared memory. A team has a warp for every 16 rows, and leaves a partial: the rows' maxima, sums and
// weighted values over the keys that it saw. The block merges those. A unit that spans blocks is merged again by the
// last of them to finish, or by `join.cu` if that is too much for one block.
//
// A lone sequence needs no line, and each of its units has a row of the grid. If it is short, that row is a cluster,
// whose blocks take turns at the tiles and merge in shared memory.
//
// Finding its share takes a block two dependent loads and more than a microsecond. So it does that while the kernel
// before is still running, from whatever the lengths and page table then hold, and checks that guess while its first
// keys are on their way. Nothing is written on a guess.
//
// Read line.cuh first, and then team.cuh and finish.cuh. Args is in call.cuh.
#include "attention/decode/finish.cuh"

constexpr bool GUESS = launcher::GUESS;                 // the share is found before the inputs are ready
constexpr int BLOCKS_PER_SM = launcher::BLOCKS_PER_SM;  // that must have room for their registers

INLINE void prefetch_gates(const Args& args, const Sequence& sequence, const Unit& unit) {
  constexpr int SECTOR_GATES = SECTOR_BYTES / sizeof(Gate);
  constexpr int ROW_SECTORS = ceil_div(DIM, SECTOR_GATES);
  ROLLED for (u32 i = threadIdx.x; i < ROWS * ROW_SECTORS; i += THREADS) {
    u32 row = min(unit.first_row + i / ROW_SECTORS, sequence.rows() - 1);
    const Gate* gates = args.gates.at(sequence.first_token + row / RATIO, unit.kv_head * RATIO + row % RATIO);
    prefetch_line(gates + i % ROW_SECTORS * SECTOR_GATES);
  }
}

// Each team takes its turns, and leaves its partial where its ring was. It returns false if the walk was a wrong guess.
INLINE bool attend_portion(const Args& args, Walk& walk, const Units& units, const Unit& unit, const Portion& portion) {
  Turns turns(units, unit, portion);
  const Team& team = turns.team;
  int own_first_row = team.member * WARP_ROWS;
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
  WarpRows<WARP_ROWS> rows(args, units.sequence, unit.kv_head, unit.first_row + own_first_row);
  if (args.sinks) prefetch_line(args.sinks.at(unit.kv_head * RATIO + lane() % RATIO));
  if constexpr (GATED) prefetch_gates(args, units.sequence, unit);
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

  bool has_rows = team.member == 0 || own_first_row < unit.rows;
  turns.attend(args, rows, has_rows, next_page);
  // A length past the sequence's room, or a page outside the cache, makes the rows NaN.
  bool broken = __any_sync(ALL_LANES, units.sequence.overlong || turns.source.met_bad_page);
  // Members copy different pages. And even a team with no turn must wait for the copies of a member's wrong guess.
  if constexpr (TEAM_WARPS > 1) broken = __syncthreads_or(broken);
  partial_of_team(team.index).store(rows, own_first_row, broken);
  return true;
}

// Does this block's share of the line. It returns false, having written nothing, if a guess was wrong or unchecked.
INLINE bool run_share(const Args& args, bool guessing) {
  Walk walk{.guessing = guessing};
  bool held = for_each_portion(args, walk, [&](const Units& units, const Unit& unit, const Portion& portion) {
    if (!attend_portion(args, walk, units, unit, portion)) return false;
    __syncthreads();
    // Once a team's warps have met among themselves, racecheck accepts only two barriers as ordering the partials.
    if constexpr (TEAM_WARPS > 1) __syncthreads();
    if constexpr (CLUSTER > 1) {
      finish_in_cluster(args, units.sequence, unit);
    } else {
      finish(args, units.sequence, unit, portion);
    }
    return true;
  });
  if (walk.guessing) await_inputs();
  return held && !walk.guessing;
}

INLINE void run(const Args& args) {
  if constexpr (!GUESS) await_inputs();
  // A loop, so that the code exists once. It goes round again only after a guess that failed. Each warp guesses for
  // itself, and one that starts again makes its own copies anew before it meets any other.
  bool guessing = GUESS;
  ROLLED while (!run_share(args, guessing)) {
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
