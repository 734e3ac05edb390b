// Turns rows of activations into the operands that a product reads: normalised, rounded or split, aligned and padded.
// A block takes one row of x.
#include "product/operands.cuh"
#include "product/routing/groups.cuh"

constexpr bool SORTED = launcher::SORTED;  // a row goes to each of its slots' places in a list
constexpr int THREADS = launcher::THREADS;

struct Args {
  Tensor<const X, 2> x;  // [tokens][inputs_per_token]
  const Gain* gain;
  Operand* prepared;  // [rows][X_PARTS][PADDED_COLUMNS]
  Lists lists;
  int inputs_per_token;
  int slots_per_input;
  float epsilon;
};

// Calls use(eight, column) for this thread's share of a row.
template <class Use>
INLINE void for_each_eight(const Args& args, const X* row, Use use) {
  constexpr int BLOCK_COLUMNS = THREAD_COLUMNS * THREADS;
  UNROLL_BY(2) for (int column = THREAD_COLUMNS * threadIdx.x; column < PADDED_COLUMNS; column += BLOCK_COLUMNS) {
    Eight eight;
    eight.load(row, args.gain, column);
    use(eight, column);
  }
}

// Calls use(row of `prepared`) for each that this block writes.
template <class Use>
INLINE void for_each_place(const Args& args, Use use) {
  if constexpr (SORTED) {
    const int* places = args.lists.places + blockIdx.x * args.slots_per_input;
    for (int slot = 0; slot < args.slots_per_input; slot++) use(places[slot]);
  } else {
    use(blockIdx.x);
  }
}

KERNEL(product_prepare, THREADS) {
  await_inputs();
  const X* row = args.x.at(blockIdx.x / args.inputs_per_token, blockIdx.x % args.inputs_per_token);
  float factor = 1;
  if constexpr (NORM) {
    float squares = 0;
    for_each_eight(args, row, [&](const Eight& eight, int) { squares += eight.squares(); });
    factor = inverse_rms(block_sum<THREADS / WARP_LANES>(squares), args.epsilon);
  }
  for_each_eight(args, row, [&](const Eight& eight, int column) {
    for_each_place(args,
                   [&](i64 place) { eight.store(args.prepared + place * X_PARTS * PADDED_COLUMNS + column, factor); });
  });
}
