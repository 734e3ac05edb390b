// Joins attention outputs by their log-sum-exps. A warp takes one head of one token.
#include "common.cuh"

struct Args {
  Tensor<const X, 3> outputs;
  Tensor<const float, 3> lses;
  Tensor<Out, 2> out;
  Tensor<float, 2> lse;
  int parts, heads, dim;
};

KERNEL(merge, THREADS) {
  await_inputs();
  int token = blockIdx.x, head = blockIdx.y * (THREADS / 32) + warp();
  if (head >= args.heads) return;
  float most = LOWEST;
  for (int part = lane(); part < args.parts; part += 32) most = fmaxf(most, args.lses(part, token, head));
  most = warp_max(most);
  for (int i = lane(); i < args.dim; i += 32) {
    float sum = 0, value = 0;
    _Pragma("unroll 4") for (int part = 0; part < args.parts; part++) {
      float lse = args.lses(part, token, head), x = widen(args.outputs.at(part, token, head)[i]);
      sum += fast_exp(lse - most);
      value += lse == -INFINITY ? 0 : fast_exp(lse - most) * x;
    }
    args.out.at(token, head)[i] = narrow<Out>(sum == 0 ? 0 : value / sum);
    if (i == 0 && args.lse) args.lse(token, head) = most + logf(sum);
  }
}
