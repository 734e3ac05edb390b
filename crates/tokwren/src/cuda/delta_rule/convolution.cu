// The convolution before the delta rule. A block takes some columns for one part of a run's tokens, and a thread takes
// one column. Only the first part reads the old state, so that part also writes the new one.
#include "delta_rule/runs.cuh"

using X = launcher::X;
using Weight = launcher::Weight;
constexpr int TAPS = launcher::TAPS;
constexpr int THREADS = launcher::THREADS;

constexpr int HISTORY = TAPS - 1;  // the inputs that a state has

struct Args {
  Runs runs;
  Tensor<const X> x;             // [tokens]
  Tensor<const Weight> weights;  // [TAPS]
  Tensor<float, 2> states;       // [pool][HISTORY]
  Tensor<float> out;             // [tokens]
  int columns;
  int parts;  // of each run
};

// The inputs just before a token, the oldest first.
struct History {
  int column;
  float inputs[HISTORY] = {};

  // Before a run's first token.
  INLINE void load_state(const Args& args, int slot) {
    UNROLL for (int i = 0; i < HISTORY; i++) inputs[i] = slot == NO_SLOT ? 0 : args.states.at(u32(slot), i)[column];
  }

  // Before a token that has a whole history in its run.
  INLINE void load_tokens(const Args& args, int token) {
    UNROLL for (int i = 0; i < HISTORY; i++) inputs[i] = widen(args.x.at(token - HISTORY + i)[column]);
  }

  INLINE void push(float input) {
    UNROLL for (int i = 1; i < HISTORY; i++) inputs[i - 1] = inputs[i];
    inputs[HISTORY - 1] = input;
  }

  INLINE void store(const Args& args, int slot) const {
    if (slot == NO_SLOT) return;
    UNROLL for (int i = 0; i < HISTORY; i++) args.states.at(u32(slot), i)[column] = inputs[i];
  }
};

// Some of a run's tokens, and what the first of them needs.
struct Part {
  int index;
  History history;
  int first;
  int end;
  X input = {};
  int copy = NO_SLOT;

  INLINE void find(const Args& args, const Run& run) {
    int tokens = run.slot == NO_SLOT ? 0 : run.end - run.first;
    int part_tokens = args.parts == 1 ? tokens : max(ceil_div(tokens, args.parts), HISTORY);
    first = run.first + index * part_tokens;
    end = min(first + part_tokens, run.first + tokens);
  }

  INLINE void load_start(const Args& args, const Run& run) {
    if (first >= end) return;
    load_token(args, first);
    if (index == 0) {
      history.load_state(args, run.source);
    } else {
      history.load_tokens(args, first);
    }
  }

  // Nothing waits for these loads until the token's turn.
  INLINE void load_token(const Args& args, u32 token) {
    input = args.x.at(token)[history.column];
    if (args.runs.copies) copy = args.runs.copies(token);
  }
};

INLINE void prefetch_filter(const Args& args, const Run& run, int column) {
  UNROLL for (int tap = 0; tap < TAPS; tap++) prefetch_line(args.weights.at(tap) + column);
  if (run.source == NO_SLOT) return;
  UNROLL for (int i = 0; i < HISTORY; i++) prefetch_line(args.states.at(u32(run.source), i) + column);
}

KERNEL(convolution, THREADS) {
  int own_column = blockIdx.y * THREADS + threadIdx.x;
  int column = min(own_column, args.columns - 1);
  int run_index = blockIdx.x / args.parts;
  Part part{.index = int(blockIdx.x % args.parts), .history = {column}};
  // The runs are rarely the work of the kernel just before. So loads set out on a guess, which is checked as they
  // travel.
  Run run = args.runs.at(run_index);
  if (part.index == 0) prefetch_filter(args, run, column);
  part.find(args, run);
  await_inputs();
  Weight weights[TAPS];
  UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = args.weights.at(tap)[column];
  ROLLED while (true) {
    part.load_start(args, run);
    Run true_run = args.runs.at(run_index);
    if (true_run == run) break;
    run = true_run;
    part.find(args, run);
  }
  if (own_column >= args.columns || part.first >= part.end) return;

  History& history = part.history;
  ROLLED for (int token = part.first; token < part.end; token++) {
    float input = widen(part.input);
    int copy = args.runs.checked(part.copy);
    if (token + 1 < part.end) part.load_token(args, token + 1);
    float sum = input * widen(weights[HISTORY]);
    UNROLL for (int i = 0; i < HISTORY; i++) sum += history.inputs[i] * widen(weights[i]);
    args.out.at(u32(token))[column] = sum * sigmoid(sum);
    history.push(input);
    history.store(args, copy);
  }
  if (part.index > 0) return;
  if (part.end < run.end) history.load_tokens(args, run.end);
  history.store(args, run.slot);
}
