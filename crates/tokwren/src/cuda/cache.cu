// Cache writes and rotation. A warp takes one head of one token: a query, a key or a value. A lane takes whole pairs of
// dimensions, so queries can be rotated in place.
#include "cache.cuh"

struct Args {
  Tensor<Q, 2> queries;
  Tensor<const NewK, 2> k_new;
  Tensor<const NewV, 2> v_new;
  Heads heads;
  int dim;
};

KERNEL(cache, THREADS) {
  const Heads& heads = args.heads;
  int token = blockIdx.x, head = blockIdx.y * (THREADS / 32) + warp(), rotated = heads.rotated_pairs(head);
  // The position is rarely the work of the kernel just before, so it is worth fetching its angles on a guess.
  if (lane() < rotated) heads.prefetch_angles(heads.positions(token), lane());
  await_inputs();
  u32 position = rotated ? heads.positions(token) : 0;
  auto move = [&](auto* from, int pairs, auto store) {
    for (int pair = lane(); pair < pairs; pair += 32) {
      bool apart = pair < rotated && !INTERLEAVED;
      int i = apart ? pair : 2 * pair, j = apart ? pair + rotated : 2 * pair + 1;
      float2 x = {widen(from[i]), widen(from[j])};
      if (pair < rotated) x = heads.rotated(position, pair, x);
      store(i, x.x), store(j, x.y);
    }
  };
  int kv_head = head - heads.q_heads;
  if (kv_head < 0) {
    Q* query = args.queries.at(token, head);
    move(query, rotated, [&](int i, float x) { query[i] = narrow<Q>(x); });
  } else if (kv_head < 2 * heads.kv_heads) {
    auto store = [place = CachePlace(heads, token, head)](int i, float x) { place.store(i, x); };
    kv_head < heads.kv_heads ? move(args.k_new.at(token, kv_head), args.dim / 2, store)
                             : move(args.v_new.at(token, kv_head - heads.kv_heads), args.dim / 2, store);
  }
}
