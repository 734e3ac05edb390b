// The delta rule, token by token. A block takes a band of one head's columns through one run, and keeps that much of
// the state in registers. Eight lanes lie across the band, so that they move whole lines of memory, and the block's
// teams of eight share out the rows.
//
// Tokens come in batches. Each warp prepares one in shared memory, and then all warps go through them all.
#include "delta_rule/call.cuh"
#include "primitives/async.cuh"

constexpr int WARPS = launcher::WARPS;
constexpr int BLOCKS_PER_SM = launcher::BLOCKS_PER_SM;  // that must have room for their registers
constexpr int STATE_WIDTH = launcher::STATE_WIDTH;      // the values of a state that can move as one
constexpr bool CONVOLVED = launcher::CONVOLVED;         // the kernel before is this call's convolution
constexpr int EARLY_BLOCKS = launcher::EARLY_BLOCKS;    // those that may start before that kernel ends

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int COLUMNS = 4;  // that a thread holds
constexpr int TEAM_LANES = BAND / COLUMNS;
constexpr int ROWS = PADDED_ROWS / (THREADS / TEAM_LANES);  // the same
static_assert(BAND == WARP_LANES && ROWS * THREADS == PADDED_ROWS * TEAM_LANES);

using Columns = Vector<float, COLUMNS>;

INLINE u32 own_head() { return blockIdx.x / BANDS % V_HEADS; }
INLINE Run own_run(const Args& args) { return args.runs.at(blockIdx.x / BANDS / V_HEADS); }
INLINE int band_start() { return blockIdx.x % BANDS * BAND; }
INLINE int column_in_band() { return threadIdx.x % TEAM_LANES * COLUMNS; }
INLINE u32 first_row() { return threadIdx.x / TEAM_LANES * ROWS; }

// A lane's share of a token, as it is stored. Nothing waits for these loads until the token is prepared.
struct Inputs {
  static constexpr int OWN = PADDED_ROWS / WARP_LANES;
  X query[OWN] = {};
  X key[OWN] = {};
  X value = {};
  StoredGates gates;
  int copy = NO_SLOT;

  INLINE void load(const Args& args, u32 token) {
    u32 head = own_head();
    u32 key_head = key_head_of(head);
    UNROLL for (int i = 0; i < OWN; i++) {
      int row = i * WARP_LANES + lane();
      if (row >= K_DIM) continue;
      query[i] = args.q.at(token, key_head)[row];
      key[i] = args.k.at(token, key_head)[row];
    }
    if (band_start() + lane() < V_DIM) value = args.v.at(token, head)[band_start() + lane()];
    gates.load(args, token, head);
    if (args.runs.copies) copy = args.runs.copies(token);
  }
};

// What one token does to a band.
struct alignas(VECTOR_BYTES) Token {
  float query[PADDED_ROWS];
  float key[PADDED_ROWS];
  float values[BAND];
  // Each warp's share of the old state's products with the key and the query.
  float recalled[WARPS][BAND];
  float read[WARPS][BAND];
  Gates gates;
  float overlap;  // of the query and the key
  int copy;

  // The whole warp calls this.
  INLINE void prepare(const Args& args, const Inputs& inputs) {
    float query_squares = 0;
    float key_squares = 0;
    float dot = 0;
    UNROLL for (int i = 0; i < Inputs::OWN; i++) {
      query_squares += widen(inputs.query[i]) * widen(inputs.query[i]);
      key_squares += widen(inputs.key[i]) * widen(inputs.key[i]);
      dot += widen(inputs.query[i]) * widen(inputs.key[i]);
    }
    float query_factor = rsqrtf(K_DIM) * rsqrtf(warp_sum(query_squares) + args.epsilon);
    float key_factor = rsqrtf(warp_sum(key_squares) + args.epsilon);
    dot = warp_sum(dot);
    Gates own_gates = inputs.gates.applied();
    UNROLL for (int i = 0; i < Inputs::OWN; i++) {
      query[i * WARP_LANES + lane()] = widen(inputs.query[i]) * query_factor;
      key[i * WARP_LANES + lane()] = widen(inputs.key[i]) * key_factor;
    }
    values[lane()] = widen(inputs.value);
    if (lane() == 0) {
      gates = own_gates;
      overlap = dot * query_factor * key_factor;
      copy = args.runs.checked(inputs.copy);
    }
  }
};

INLINE Columns sum_of_warps(const float (&shares)[WARPS][BAND]) {
  Columns sums = Columns::load(&shares[0][column_in_band()]);
  UNROLL for (int other = 1; other < WARPS; other++) {
    Columns share = Columns::load(&shares[other][column_in_band()]);
    sums = Columns::of([&](int i) { return sums[i] + share[i]; });
  }
  return sums;
}

// Calls visit(row, column, address) with each of this thread's vectors in a slot.
template <class F>
INLINE void for_each_stored(const Args& args, int slot, F visit) {
  int column = band_start() + column_in_band();
  if (slot == NO_SLOT || column >= V_DIM) return;
  float* first = args.states.at(u32(slot), own_head(), first_row()) + column;
  UNROLL for (int row = 0; row < ROWS; row++) {
    if (PADDED_ROWS > K_DIM && first_row() + row >= K_DIM) continue;
    UNROLL for (int i = 0; i < COLUMNS; i += STATE_WIDTH) visit(row, i, first + row * args.states.stride[2] + i);
  }
}

// A thread's part of a state.
struct State {
  using Stored = Vector<float, STATE_WIDTH>;
  float values[ROWS][COLUMNS] = {};

  // Plain loads land in L1, of which too little is left beside shared memory to keep memory busy.
  static INLINE void fetch(const Args& args, int slot) {
    for_each_stored(args, slot,
                    [](int row, int column, const float* at) { copy_async<sizeof(Stored)>(landing(row, column), at); });
    commit_copies();
  }

  // Takes what this thread has fetched from the same slot.
  INLINE void receive(const Args& args, int slot) {
    await_copies<0>();
    for_each_stored(args, slot, [&](int row, int column, const float*) {
      Stored stored = Stored::load(landing(row, column));
      UNROLL for (int i = 0; i < STATE_WIDTH; i++) values[row][column + i] = stored[i];
    });
  }

  INLINE void store(const Args& args, int slot) const {
    for_each_stored(args, slot, [&](int row, int column, float* at) {
      Stored::of([&](int i) { return values[row][column + i]; }).store(at);
    });
  }

  // Goes past a token, and gives its outputs. Those follow from the old state too, so the warps meet only once. The
  // whole block calls this.
  INLINE Columns advance(Token& token) {
    Columns own_recalled = dots(token.key);
    Columns own_read = dots(token.query);
    if (lane() < TEAM_LANES) {
      own_recalled.store(&token.recalled[own_warp()][column_in_band()]);
      own_read.store(&token.read[own_warp()][column_in_band()]);
    }
    __syncthreads();

    auto [decay, beta] = token.gates;
    Columns recalled = sum_of_warps(token.recalled);
    Columns delta =
        Columns::of([&](int i) { return (token.values[column_in_band() + i] - decay * recalled[i]) * beta; });
    UNROLL for (int row = 0; row < ROWS; row++) {
      float key = token.key[first_row() + row];
      UNROLL for (int i = 0; i < COLUMNS; i++) values[row][i] = values[row][i] * decay + key * delta[i];
    }
    Columns read = sum_of_warps(token.read);
    return Columns::of([&](int i) { return decay * read[i] + token.overlap * delta[i]; });
  }

 private:
  static INLINE float* landing(int row, int column) {
    __shared__ Columns room[ROWS][THREADS];
    return &room[row][threadIdx.x].words[column];
  }

  // Of each column with a query or a key, over the warp's rows.
  INLINE Columns dots(const float* vector) const {
    return Columns::of([&](int i) {
      float sum = 0;
      UNROLL for (int row = 0; row < ROWS; row++) sum += values[row][i] * vector[first_row() + row];
      return warp_sum<WARP_LANES, TEAM_LANES>(sum);
    });
  }
};

INLINE void write_outputs(const Args& args, u32 token, Columns outputs) {
  int column = band_start() + column_in_band();
  if (threadIdx.x >= TEAM_LANES || column >= V_DIM) return;
  Out* out = args.out.at(token, own_head()) + column;
  UNROLL for (int i = 0; i < COLUMNS; i++) out[i] = narrow<Out>(outputs[i]);
}

INLINE bool is_ours(const Args& args, const Run& run) {
  return run.first < run.end && run.slot != NO_SLOT && !is_long(args, run);
}

// The slots are rarely the work of the kernel just before, so it is worth fetching a state on a guess.
INLINE void prefetch_state(const Args& args) {
  Run guess = own_run(args);
  if (is_ours(args, guess)) for_each_stored(args, guess.source, [](int, int, const float* at) { prefetch_line(at); });
}

KERNEL(delta_rule, THREADS, BLOCKS_PER_SM) {
  __shared__ Token batch[WARPS];
  // The convolution has waited for everything before this call, and writes only queries, keys and values.
  if constexpr (!CONVOLVED) {
    if (blockIdx.x < EARLY_BLOCKS) prefetch_state(args);
    await_inputs();
  }
  Run run = own_run(args);
  if (is_ours(args, run)) State::fetch(args, run.source);
  if constexpr (CONVOLVED) {
    if constexpr (RAW_GATES) {
      prefetch_line(args.rates.at(own_head()));
      prefetch_line(args.biases.at(own_head()));
    }
    await_inputs();
  }
  if (run.slot == NO_SLOT) {
    ROLLED for (int token = run.first; token < run.end; token++) write_outputs(args, token, Columns::filled(0));
  }
  if (!is_ours(args, run)) return;

  State state;
  Inputs inputs;
  if (run.first + warp() < run.end) inputs.load(args, run.first + warp());
  ROLLED for (int first = run.first; first < run.end; first += WARPS) {
    int own_token = first + warp();
    if (own_token < run.end) batch[warp()].prepare(args, inputs);
    if (own_token + WARPS < run.end) inputs.load(args, own_token + WARPS);
    if (first == run.first) state.receive(args, run.source);
    __syncthreads();
    ROLLED for (int i = 0; i < min(WARPS, run.end - first); i++) {
      write_outputs(args, first + i, state.advance(batch[i]));
      state.store(args, batch[i].copy);
    }
    __syncthreads();
  }
  state.store(args, run.slot);
}
