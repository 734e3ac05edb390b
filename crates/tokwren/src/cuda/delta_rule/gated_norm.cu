// The norm after the delta rule. A warp takes one head of one token, and its lanes take the dimensions in turn.
#include "primitives/common.cuh"

using Gain = launcher::Gain;
using Gate = launcher::Gate;
using Out = launcher::Out;
constexpr int DIM = launcher::DIM;  // of a head
constexpr int THREADS = launcher::THREADS;

constexpr int HELD = ceil_div(DIM, WARP_LANES);

struct Args {
  Tensor<const float, 2> x;  // [tokens][heads], as are the next two
  Tensor<const Gate, 2> gates;
  Tensor<Out, 2> out;
  const Gain* gain;  // [DIM]
  int heads;
  float epsilon;
};

KERNEL(gated_norm, THREADS) {
  // This is too short to hide the start of the next op.
  release_successor();
  if (threadIdx.x * SECTOR_BYTES < DIM * sizeof(Gain))
    prefetch_line(args.gain + threadIdx.x * SECTOR_BYTES / sizeof(Gain));
  await_inputs();
  int token = blockIdx.x;
  int head = blockIdx.y * (THREADS / WARP_LANES) + warp();
  if (head >= args.heads) return;

  float values[HELD] = {};
  float factors[HELD] = {};
  float squares = 0;
  UNROLL for (int held = 0; held < HELD; held++) {
    int dimension = held * WARP_LANES + lane();
    if (dimension >= DIM) continue;
    float gate = widen(args.gates.at(token, head)[dimension]);
    factors[held] = widen(args.gain[dimension]) * gate * sigmoid(gate);
    values[held] = args.x.at(token, head)[dimension];
    squares += values[held] * values[held];
  }
  float inverse_rms = rsqrtf(warp_sum(squares) / DIM + args.epsilon);
  UNROLL for (int held = 0; held < HELD; held++) {
    int dimension = held * WARP_LANES + lane();
    float result = gated(values[held], inverse_rms * factors[held]);
    if (dimension < DIM) args.out.at(token, head)[dimension] = narrow<Out>(result);
  }
}
