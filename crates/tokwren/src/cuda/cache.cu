// Cache writes and rotation. A warp takes one head of one token: a query, a key or a value. A lane takes whole pairs of
// dimensions, so queries can be rotated in place.
#include "common.cuh"

struct Args {
  Tensor<Q, 2> queries;
  Tensor<const NewK, 2> k_new;
  Tensor<const NewV, 2> v_new;
  Tensor<Cache, 4> k, v;
  Tensor<const float> k_scale, v_scale, cos, sin;
  Tensor<const int> positions, slots;
  int q_heads, kv_heads, dim, k_chunk, pages, page_slots, pairs, table_positions;
};

// Calls store(dimension, value) for each of the first `pairs` pairs of a head, rotated if it is among the `rotated`.
template <class T, class Store>
INLINE void for_each_pair(const Args& args, int token, const T* head, int pairs, int rotated, Store store) {
  u32 position = rotated ? args.positions(token) : 0;
  for (int pair = lane(); pair < pairs; pair += 32) {
    bool apart = pair < rotated && !INTERLEAVED;
    int i = apart ? pair : 2 * pair, j = apart ? pair + rotated : 2 * pair + 1;
    float a = widen(head[i]), b = widen(head[j]);
    if (pair < rotated) {
      bool known = position < args.table_positions;
      float cos = known ? args.cos.at(position)[pair] : NAN, sin = known ? args.sin.at(position)[pair] : NAN;
      store(i, a * cos - b * sin), store(j, b * cos + a * sin);
    } else {
      store(i, a), store(j, b);
    }
  }
}

KERNEL(cache, THREADS) {
  await_inputs();
  int token = blockIdx.x, head = blockIdx.y * (THREADS / 32) + warp();
  if (head < args.q_heads) {
    Q* query = args.queries.at(token, head);
    return for_each_pair(args, token, query, args.pairs, args.pairs, [&](int i, float x) { query[i] = narrow<Q>(x); });
  }
  head -= args.q_heads;
  if (head >= 2 * args.kv_heads) return;

  int slot = args.slots(token), page = u32(slot) / args.page_slots, place = u32(slot) % args.page_slots;
  auto into = [&](const Tensor<Cache, 4>& cache, const Tensor<const float>& scales, int chunk) {
    return [&, chunk, scale = scales ? scales(head) : 1](int i, float x) {
      if (slot < 0 || page >= args.pages) return;
      cache.at(page, head, place, i / chunk)[i % chunk] = narrow<Cache>(sizeof(Cache) == 1 ? x / scale : x);
    };
  };
  if (head < args.kv_heads) {
    for_each_pair(args, token, args.k_new.at(token, head), args.dim / 2, args.pairs, into(args.k, args.k_scale, args.k_chunk));
  } else {
    head -= args.kv_heads;
    for_each_pair(args, token, args.v_new.at(token, head), args.dim / 2, 0, into(args.v, args.v_scale, args.dim));
  }
}
