// A dense product with as few rows as a router's, where the time goes into waiting.
//
// A block takes one token and ROWS rows, and each thread eight columns. It needs so little that it starts beside the
// kernel before, and has its weights in registers when the activations are ready.
#include "epilogue.cuh"

constexpr int WARPS = THREADS / 32;

KERNEL(product_narrow, THREADS) {
  // After each row's sum comes that of the activations' squares.
  __shared__ float warp_sums[WARPS][ROWS + 1];
  int first_row = blockIdx.y * ROWS, column = 8 * threadIdx.x;
  Slot slot{int(blockIdx.x), 0};
  if (!args.early) await_inputs();
  Vector<Weight, 8> weights[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) {
    // Rows past the last repeat it, and are never written.
    weights[i] =
        load_eight(reinterpret_cast<const Weight*>(args.weights.at(0, min(first_row + i, args.rows - 1))), column);
  }
  if (NORM && column < COLUMNS) prefetch(args.gain + column);
  if (args.early) await_inputs();

  Eight eight;
  eight.load(args, args.x.at(slot.token), column);
  Epilogue epilogue(args, 0, threadIdx.x < ROWS / 2 ? first_row + 2 * threadIdx.x : args.rows);
  float sums[ROWS + 1] = {};
  UNROLL for (int i = 0; i < 8 * ROWS; i++) sums[i / 8] += weights[i / 8][i % 8] * eight.value(i % 8);
  sums[ROWS] = eight.squares();
  UNROLL for (int i = 0; i < ROWS + NORM; i++) {
    float sum = warp_sum(sums[i]);
    if (lane() == 0) warp_sums[threadIdx.x / 32][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= ROWS / 2) return;
  auto total = [&](int i) {
    float sum = 0;
    UNROLL for (auto& of_warp : warp_sums) sum += of_warp[i];
    return sum;
  };
  float factor = NORM ? inverse_rms(args, total(ROWS)) : 1;
  epilogue.write(args, slot, total(2 * threadIdx.x) * factor, total(2 * threadIdx.x + 1) * factor);
}
