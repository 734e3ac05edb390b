// The delta rule over long runs, 16 tokens at a time on the tensor cores. A block takes a band of one head's columns
// through one run after another.
//
// Two warps each hold 16 columns of the state, transposed, as sums of products. They go through a round of chunks,
// while each of the other warps prepares one chunk of the next round. An SM's four schedulers take a block's warps in
// turn, so the fifth and sixth stay idle, and leave the holding warps their schedulers and tensor cores.
#include "delta_rule/chunk.cuh"
#include "primitives/pipeline.cuh"
#include "primitives/predicated.cuh"

constexpr int ROUND = launcher::ROUND;              // chunks, and the warps that prepare them
constexpr int CHUNK_BYTES = launcher::CHUNK_BYTES;  // the shared memory that each has
constexpr int IDLE_WARPS = launcher::IDLE_WARPS;

constexpr int HOLDING_WARPS = BAND / TILE;
constexpr int SM_SCHEDULERS = 4;
constexpr int THREADS = (HOLDING_WARPS + ROUND + IDLE_WARPS) * WARP_LANES;
static_assert(BAND == WARP_LANES && sizeof(Chunk) <= CHUNK_BYTES);

// A run, as rounds of chunks. Two rounds are in shared memory at a time.
struct Rounds {
  Run run;

  INLINE int count() const { return ceil_div(run.end - run.first, ROUND * CHUNK); }

  // Their count is zero or less past the run's end.
  INLINE Tokens tokens(int round, int index) const {
    int first = run.first + (round * ROUND + index) * CHUNK;
    return {first, min(CHUNK, run.end - first)};
  }

  INLINE Chunk& chunk(int round, int index) const {
    return reinterpret_cast<Chunk*>(shared_memory)[round % 2 * ROUND + index];
  }
};

// A warp's part of a state. In its tiles, and in all that it works out, a row is one column of the state.
struct State {
  int head;
  int first_column;
  Tile tiles[ROW_TILES];

  INLINE State(const Args& args, int slot, int head, int first_column) : head(head), first_column(first_column) {
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      for_each_stored(args, slot, tile, tiles[tile], [](float& held, float& stored) { held = stored; });
    }
  }

  INLINE void store(const Args& args, int slot) {
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) store_tile(args, slot, tile, tiles[tile]);
  }

  INLINE void advance(const Args& args, const Chunk& chunk, Tokens tokens) {
    Tile recalled;
    Tile outputs;
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      Operand<> state = tiles[tile].as_a();
      recalled.add_product(state, chunk.keys.transposed_on_right(tile));
      outputs.add_product(state, chunk.queries.transposed_on_right(tile));
    }
    Tile errors = recalled;
    errors.for_each([&](int column, int token, float& error) {
      error = chunk.values[token][first_column % BAND + column] -
              chunk.kept_of_state[token] * chunk.key_factors[token] * error;
    });
    Tile written;
    written.add_product(errors.as_a(), chunk.corrections.transposed_on_right(0));

    outputs.for_each(
        [&](int, int token, float& output) { output *= chunk.kept_of_state[token] * chunk.query_factors[token]; });
    outputs.add_product(written.as_a(), chunk.scores.transposed_on_right(0));
    write_outputs(args, tokens, outputs);

    u32 copied = __ballot_sync(ALL_LANES, lane() < CHUNK && chunk.copies[lane() % CHUNK] != NO_SLOT);
    for (; copied != 0; copied &= copied - 1) {
      int token = __ffs(copied) - 1;
      after(chunk, written, token, [&](int tile, Tile values) { store_tile(args, chunk.copies[token], tile, values); });
    }
    after(chunk, written, CHUNK - 1, [&](int tile, Tile values) { tiles[tile] = values; });
  }

 private:
  // Calls take(index, tile) with each tile of the state as it is after one of the chunk's tokens.
  template <class F>
  INLINE void after(const Chunk& chunk, Tile written, int last, F take) {
    written.for_each(
        [&](int, int token, float& value) { value *= chunk.kept_of_token[last][token] * chunk.key_factors[token]; });
    Operand<> kept = written.as_a();
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      // Tensor cores round their sums towards zero, which would add up in a state that they kept themselves.
      Tile values;
      values.add_product(kept, chunk.keys.on_right(tile));
      values.add_scaled(tiles[tile], chunk.kept_of_state[last]);
      take(tile, values);
    }
  }

  // Calls visit(held, stored) with each value of a tile that has a place in a slot.
  template <class F>
  INLINE void for_each_stored(const Args& args, int slot, int tile, Tile& values, F visit) const {
    if (slot == NO_SLOT) return;
    values.for_each([&](int own_column, int own_row, float& held) {
      int row = tile * TILE + own_row;
      int column = first_column + own_column;
      if (row < K_DIM && column < V_DIM) visit(held, args.states.at(slot, head, row)[column]);
    });
  }

  INLINE void store_tile(const Args& args, int slot, int tile, Tile& values) const {
    for_each_stored(args, slot, tile, values, [](float& held, float& stored) { stored = held; });
  }

  INLINE void write_outputs(const Args& args, Tokens tokens, Tile& outputs) const {
    outputs.for_each([&](int own_column, int token, float output) {
      int column = first_column + own_column;
      bool is_wanted = token < tokens.count && (V_DIM % BAND == 0 || column < V_DIM);
      store_if(is_wanted, args.out.at(u32(tokens.first + token), head) + column, narrow<Out>(output));
    });
  }
};

// The two roles meet once a round, when its chunks are ready and those of the round before are done with.
INLINE void meet() { Meeting{.number = 1, .threads = (HOLDING_WARPS + ROUND) * WARP_LANES}.attend(); }

INLINE void hold(const Args& args, Rounds rounds, int head, int first_column) {
  State state(args, rounds.run.source, head, first_column);
  for (int round = 0; round < rounds.count(); round++) {
    meet();
    ROLLED for (int index = 0; index < ROUND; index++) {
      Tokens tokens = rounds.tokens(round, index);
      if (tokens.count > 0) state.advance(args, rounds.chunk(round, index), tokens);
    }
  }
  state.store(args, rounds.run.slot);
}

INLINE void prepare(const Args& args, Rounds rounds, int index, int head, int first_column) {
  for (int round = 0; round < rounds.count(); round++) {
    Tokens tokens = rounds.tokens(round, index);
    Tokens next = rounds.tokens(round + 1, index);
    if (next.count > 0) prefetch_chunk(args, next, head, first_column);
    if (tokens.count > 0) rounds.chunk(round, index).prepare(args, tokens, head, first_column);
    meet();
  }
}

KERNEL(delta_chunks, THREADS, 1) {
  await_inputs();
  int head = blockIdx.x / BANDS;
  int first_column = blockIdx.x % BANDS * BAND;
  for (int sequence = blockIdx.y; sequence < args.runs.sequences; sequence += gridDim.y) {
    Run run = args.runs.at(sequence);
    if (run.slot == NO_SLOT || !is_long(args, run)) continue;
    if (warp() < HOLDING_WARPS) {
      hold(args, {run}, head, first_column + warp() * TILE);
    } else if (warp() < SM_SCHEDULERS || warp() >= SM_SCHEDULERS + IDLE_WARPS) {
      int index = warp() - HOLDING_WARPS - (warp() < SM_SCHEDULERS ? 0 : IDLE_WARPS);
      prepare(args, {run}, index, head, first_column);
    }
    __syncthreads();
  }
}
