// A dense product with as few rows as a router's, where the time goes into waiting.
//
// A block takes one token and a few rows, and each thread eight columns. It needs so little that it starts beside the
// kernel before, and has its weights in registers when the activations are ready.
#include "product/epilogue.cuh"

using Weight = launcher::Weight;            // row-major, in aligned rows
constexpr int ROWS = launcher::ROWS;        // that a block takes
constexpr int THREADS = launcher::THREADS;  // enough for all columns

constexpr int WARPS = THREADS / WARP_LANES;
// The first threads each finish a pair of rows.
constexpr int PAIRS = ROWS / 2;

// After each row's sum comes that of the activations' squares, for the norm.
constexpr int SQUARES = ROWS;
constexpr int SUMS = ROWS + 1;

using Weights = Vector<Weight, THREAD_COLUMNS>[ROWS];

INLINE void load_weights(const Args& args, int first_row, int column, Weights& weights) {
  UNROLL for (int row = 0; row < ROWS; row++) {
    // Rows past the last repeat it, and are never written.
    const char* from = args.weights.at(0, min(first_row + row, args.rows - 1));
    weights[row] = load_eight(reinterpret_cast<const Weight*>(from), column);
  }
}

// Leaves this warp's share of each sum in `warp_sums`.
INLINE void multiply(const Weights& weights, const Eight& eight, float (&warp_sums)[WARPS][SUMS]) {
  float sums[SUMS] = {};
  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int i = 0; i < THREAD_COLUMNS; i++) sums[row] += weights[row][i] * eight.value(i);
  }
  sums[SQUARES] = eight.squares();
  UNROLL for (int i = 0; i < (NORM ? SUMS : ROWS); i++) {
    float sum = warp_sum(sums[i]);
    if (lane() == 0) warp_sums[own_warp()][i] = sum;
  }
}

INLINE float total(const float (&warp_sums)[WARPS][SUMS], int i) {
  float sum = 0;
  UNROLL for (auto& of_warp : warp_sums) sum += of_warp[i];
  return sum;
}

KERNEL(product_narrow, THREADS) {
  __shared__ float warp_sums[WARPS][SUMS];
  int first_row = blockIdx.y * ROWS;
  int column = THREAD_COLUMNS * threadIdx.x;
  Slot slot{.token = int(blockIdx.x), .slot = 0};

  if (!args.early) await_inputs();
  Weights weights;
  load_weights(args, first_row, column, weights);
  if (args.early) await_inputs();

  Eight eight;
  eight.load(slot.input(args), args.gain, column);
  Epilogue epilogue(args, 0, threadIdx.x < PAIRS ? first_row + 2 * threadIdx.x : args.rows);
  multiply(weights, eight, warp_sums);
  __syncthreads();

  if (threadIdx.x >= PAIRS) return;
  float factor = NORM ? inverse_rms(total(warp_sums, SQUARES), args.epsilon) : 1;
  float even = total(warp_sums, 2 * threadIdx.x) * factor;
  float odd = total(warp_sums, 2 * threadIdx.x + 1) * factor;
  epilogue.write(args, slot, {even, odd});
}
