// Turns rows of activations into the operands that a product reads: normalised, rounded or split, aligned and padded.
// A block takes one row of x.
#include "product/operands.cuh"
#include "product/routing/groups.cuh"

constexpr bool SORTED = launcher::SORTED;  // a row goes to each of its slots' places in a list
constexpr bool DENSE = launcher::DENSE;    // the product that follows reads nothing early but its weights
constexpr int THREADS = launcher::THREADS;

constexpr int BLOCK_COLUMNS = THREAD_COLUMNS * THREADS;
constexpr int OWN_EIGHTS = ceil_div(PADDED_COLUMNS, BLOCK_COLUMNS);
// A thread holds so many at once. That is all of them, but for very long rows.
constexpr int HELD_EIGHTS = OWN_EIGHTS < 4 ? OWN_EIGHTS : 4;
constexpr int ROUNDS = ceil_div(OWN_EIGHTS, HELD_EIGHTS);

struct Args {
  Tensor<const X, 2> x;  // [tokens][inputs_per_token]
  const Gain* gain;
  Operand* prepared;  // [rows][X_PARTS][PADDED_COLUMNS]
  Lists lists;
  int inputs_per_token;
  int slots_per_input;
  float epsilon;
};

// A thread's share of a row, in one round.
struct Held {
  Eight eights[HELD_EIGHTS];

  static INLINE int column(int round, int i) {
    return (round * HELD_EIGHTS + i) * BLOCK_COLUMNS + THREAD_COLUMNS * threadIdx.x;
  }

  INLINE void load(const Args& args, const X* row, int round) {
    UNROLL for (int i = 0; i < HELD_EIGHTS; i++) eights[i].load(row, args.gain, column(round, i));
  }

  INLINE void store(Operand* row, int round, float factor) const {
    UNROLL for (int i = 0; i < HELD_EIGHTS; i++) {
      if (column(round, i) < PADDED_COLUMNS) eights[i].store(row + column(round, i), factor);
    }
  }
};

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
  // This kernel is too short to hide the start of the product.
  if constexpr (DENSE) release_successor();
  await_inputs();
  const X* row = args.x.at(blockIdx.x / args.inputs_per_token, blockIdx.x % args.inputs_per_token);
  Held held;
  float factor = 1;
  if constexpr (NORM) {
    float squares = 0;
    ROLLED for (int round = 0; round < ROUNDS; round++) {
      held.load(args, row, round);
      UNROLL for (const Eight& eight : held.eights) squares += eight.squares();
    }
    factor = inverse_rms(block_sum<THREADS / WARP_LANES>(squares), args.epsilon);
  }
  constexpr bool HOLDS_ROW = NORM && ROUNDS == 1;
  ROLLED for (int round = 0; round < ROUNDS; round++) {
    if constexpr (!HOLDS_ROW) held.load(args, row, round);
    for_each_place(args,
                   [&](i64 place) { held.store(args.prepared + place * X_PARTS * PADDED_COLUMNS, round, factor); });
  }
}
