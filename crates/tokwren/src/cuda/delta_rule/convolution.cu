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
    if (slot == NO_SLOT) return;
    UNROLL for (int i = 0; i < HISTORY; i++) inputs[i] = args.states.at(slot, i)[column];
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
    UNROLL for (int i = 0; i < HISTORY; i++) args.states.at(slot, i)[column] = inputs[i];
  }
};

// The slots are rarely the work of the kernel just before, so it is worth fetching a state on a guess.
INLINE void prefetch_filter(const Args& args, const Run& guess, int column) {
  UNROLL for (int tap = 0; tap < TAPS; tap++) prefetch_line(args.weights.at(tap) + column);
  if (guess.source == NO_SLOT) return;
  UNROLL for (int i = 0; i < HISTORY; i++) prefetch_line(args.states.at(guess.source, i) + column);
}

KERNEL(convolution, THREADS) {
  int column = blockIdx.y * THREADS + threadIdx.x;
  int part = blockIdx.x % args.parts;
  int index = blockIdx.x / args.parts;
  if (column < args.columns && part == 0) prefetch_filter(args, args.runs.at(index), column);
  await_inputs();
  if (column >= args.columns) return;

  Run run = args.runs.at(index);
  Weight weights[TAPS];
  UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap] = args.weights.at(tap)[column];
  int part_tokens = args.parts == 1 ? run.end - run.first : max(ceil_div(run.end - run.first, args.parts), HISTORY);
  int first = run.first + part * part_tokens;
  int end = min(first + part_tokens, run.end);
  if (first >= end || run.slot == NO_SLOT) return;

  History history{column};
  if (part == 0) {
    history.load_state(args, run.source);
  } else {
    history.load_tokens(args, first);
  }
  X next = args.x.at(first)[column];
  ROLLED for (int token = first; token < end; token++) {
    int copy = args.runs.copy_after(token);
    float input = widen(next);
    if (token + 1 < end) next = args.x.at(token + 1)[column];
    float sum = input * widen(weights[HISTORY]);
    UNROLL for (int i = 0; i < HISTORY; i++) sum += history.inputs[i] * widen(weights[i]);
    args.out.at(token)[column] = sum * sigmoid(sum);
    history.push(input);
    history.store(args, copy);
  }
  if (part > 0) return;
  if (end < run.end) history.load_tokens(args, run.end);
  history.store(args, run.slot);
}
