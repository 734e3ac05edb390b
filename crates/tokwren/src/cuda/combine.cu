// The end of an expert layer: the weighted sum of each token's slots, in their order. A thread takes WIDTH adjacent
// values of one token.
#include "common.cuh"

struct Args {
  const Y* results;  // [tokens][SLOTS][hidden]
  Tensor<const int, 2> ids;
  Tensor<const Weight, 2> weights;
  Tensor<Out> out;
  int hidden, experts;
  float scale;
};

KERNEL(combine, THREADS) {
  await_inputs();
  int token = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * WIDTH;
  if (column >= args.hidden) return;
  Out* out = args.out.at(token) + column;
  auto earlier = ACCUMULATE ? Vector<Out, WIDTH>::load(out) : Vector<Out, WIDTH>{};
  float sums[WIDTH] = {};
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    auto y = Vector<Y, WIDTH>::load(args.results + (i64(token) * SLOTS + slot) * args.hidden + column);
    float weight = widen(args.weights(token, slot));
    bool routed = u32(args.ids(token, slot)) < args.experts;
    UNROLL for (int i = 0; i < WIDTH; i++) sums[i] += routed ? weight * y[i] : 0;
  }
  Vector<Out, WIDTH>::of([&](int i) { return sums[i] * args.scale + earlier[i]; }).store(out);
}
