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
  int q_heads, kv_heads, dim, pages, page_slots, pairs, table_positions;
};

// Calls store(dimension, value) for each of the first `pairs` pairs of a head, rotated if it is among the `rotated`.
template <class T, class Store>
INLINE void for_each_pair(const Args& args, u32 position, const T* head, int pairs, int rotated, Store store) {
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
  int token = blockIdx.x, head = blockIdx.y * (THREADS / 32) + warp();
  // The position is rarely the work of the kernel just before, so it is worth fetching its angles on a guess.
  if (u32 guess = args.pairs ? args.positions(token) : -1; guess < args.table_positions && lane() < args.pairs) {
    prefetch(args.cos.at(guess) + lane()), prefetch(args.sin.at(guess) + lane());
  }
  await_inputs();
  u32 position = args.pairs ? args.positions(token) : 0;
  if (head < args.q_heads) {
    Q* query = args.queries.at(token, head);
    return for_each_pair(args, position, query, args.pairs, args.pairs,
                         [&](int i, float x) { query[i] = narrow<Q>(x); });
  }
  head -= args.q_heads;
  if (head >= 2 * args.kv_heads) return;

  int slot = args.slots(token);
  auto into = [&](const Tensor<Cache, 4>& cache, const Tensor<const float>& scales, int chunk) {
    return [&, chunk, scale = scales ? scales(head) : 1](int i, float x) {
      int page = u32(slot) / args.page_slots, place = u32(slot) % args.page_slots;
      if (slot < 0 || page >= args.pages) return;
      cache.at(page, head, place, chunk ? i / chunk : 0)[chunk ? i % chunk : i] =
          narrow<Cache>(sizeof(Cache) == 1 ? x / scale : x);
    };
  };
  if (head < args.kv_heads) {
    for_each_pair(args, position, args.k_new.at(token, head), args.dim / 2, args.pairs,
                  into(args.k, args.k_scale, KEY_CHUNK));
  } else {
    head -= args.kv_heads;
    for_each_pair(args, position, args.v_new.at(token, head), args.dim / 2, 0, into(args.v, args.v_scale, 0));
  }
}
