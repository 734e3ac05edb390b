// Embedding and RMS norm: out = scale * norm(x[id]). A block takes one row.
#include "common.cuh"

struct Args {
  Tensor<const X> x;
  Tensor<const int> ids;
  Tensor<Out> out;
  const Gain* gain;
  int entries, width;
  float epsilon, scale;
};

KERNEL(rows, THREADS) {
  await_inputs();
  u32 id = args.ids ? args.ids(blockIdx.x) : blockIdx.x;
  const X* x = args.x.at(id);
  float factor = args.scale;
  if (args.gain) {
    float squares = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < args.width; i += THREADS) squares += widen(x[i]) * widen(x[i]);

    factor *= rsqrtf(block_sum<THREADS / 32>(squares) / args.width + args.epsilon);
  }
  // Loads come before stores, because the compiler cannot know that they do not overlap.
  constexpr int BATCH = 4;
  for (int first = threadIdx.x; first < args.width; first += BATCH * THREADS) {
    float values[BATCH] = {};
    UNROLL for (int j = 0; j < BATCH; j++) {
      int i = first + j * THREADS;
      if (i < args.width && id < args.entries) values[j] = widen(x[i]) * factor * (args.gain ? widen(args.gain[i]) : 1);
    }
    UNROLL for (int j = 0; j < BATCH; j++) {
      if (int i = first + j * THREADS; i < args.width) args.out.at(blockIdx.x)[i] = narrow<Out>(values[j]);
    }
  }
}
