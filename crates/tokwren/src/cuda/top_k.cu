// Softmax + top-k. A short row goes to one warp, which holds it in registers. A long one goes to a cluster, whose
// first block writes the result.
#include "rank.cuh"

struct Args {
  Tensor<const Logit> logits;
  Tensor<float> probabilities;
  Tensor<int> ids;
  i64 rows;
  int columns, k, renormalize;
  float inverse_temperature;
};

#if LANE_ITEMS

KERNEL(top_k, THREADS) {
  await_inputs();
  i64 row = i64(blockIdx.x) * (THREADS / 32) + warp();
  if (row >= args.rows) return;
  Choice choice =
      warp_top_k<LANE_ITEMS>(args.logits.at(row), args.columns, args.k, args.inverse_temperature, args.renormalize);
  if (lane() < args.k) args.ids.at(row)[lane()] = choice.id, args.probabilities.at(row)[lane()] = choice.probability;
}

#else
#include "select.cuh"

KERNEL(top_k, THREADS, BLOCKS_PER_SM) {
  u32 row = blockIdx.x / CLUSTER;
  Part part(args.logits.at(row), args.columns);
  await_inputs();
  float2 stats = selection().read(part, args.k, args.inverse_temperature);
  if (cluster_rank() == 0) selection().gather(args.k);
  cluster_arrive();
  if (cluster_rank() == 0) {
    const Key* keys = selection().best(args.k);
    auto weight = [&](int i) { return Selection::weight(logit_of(keys[i]), stats.x, args.inverse_temperature); };
    float sum = stats.y;
    if (args.renormalize && !isnan(sum)) {
      sum = 0;
      for (int i = threadIdx.x; i < args.k; i += THREADS) sum += weight(i);
      sum = block_scan(sum).y;
    }
    for (int i = threadIdx.x; i < args.k; i += THREADS) {
      args.ids.at(row)[i] = id_of(keys[i]), args.probabilities.at(row)[i] = sum == 0 ? 0 : weight(i) / sum;
    }
  }
  cluster_wait();
}

#endif
