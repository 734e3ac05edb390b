// The order in which top-k ranks logits, and the top-k of a row that one warp holds in registers.
#pragma once
#include "common.cuh"

// A logit as an integer with the same order: -0 is +0, and NaN is 1, below -inf. Zero is below every logit.
INLINE u32 order_of(float logit) {
  u32 bits = __float_as_uint(logit + 0.0f);
  return isnan(logit) ? 1 : bits ^ (int(bits) >> 31 | 0x80000000);
}

INLINE float logit_of(u32 order) { return __uint_as_float(order ^ (int(~order) >> 31 | 0x80000000)); }

// A logit and its id. A greater key comes first, no two are equal, and zero is below them all.
using Key = u64;
INLINE Key key_of(u32 order, int id) { return Key(order) << 32 | ~u32(id); }
INLINE int id_of(Key key) { return ~u32(key); }
INLINE float logit_of(Key key) { return logit_of(u32(key >> 32)); }

struct Choice {
  int id;
  float probability;
};

// Lane i of the first k gets the i-th choice of a row of up to 32 * OWN logits.
template <int OWN, class T>
INLINE Choice warp_top_k(const T* row, int columns, int k, float inverse_temperature, bool renormalize) {
  float logits[OWN];
  UNROLL for (int i = 0; i < OWN; i++) logits[i] = 32 * i + lane() < columns ? widen(row[32 * i + lane()]) : -INFINITY;
  u32 orders[OWN], chosen = 0, first;
  UNROLL for (int i = 0; i < OWN; i++) orders[i] = 32 * i + lane() < columns ? order_of(logits[i]) : 0;
  int chosen_id = 0;
  for (int place = 0; place < k; place++) {
    u32 best = 0, id = 0xffffffff;
    UNROLL for (u32 order : orders) best = max(best, order);
    best = __reduce_max_sync(ALL_LANES, best);
    UNROLL for (int i = OWN - 1; i >= 0; i--) id = orders[i] == best ? 32 * i + lane() : id;
    id = __reduce_min_sync(ALL_LANES, id);
    UNROLL for (int i = 0; i < OWN; i++) orders[i] = id == 32 * i + lane() ? 0 : orders[i];
    if (place == 0) first = best;
    if (place == lane()) chosen = best, chosen_id = id;
  }
  float most = fmaxf(logit_of(first), LOWEST), all = 0;
  auto weight = [&](float logit) { return fast_exp((logit - most) * inverse_temperature); };
  UNROLL for (float logit : logits) all += weight(logit);
  float own = lane() < k ? weight(logit_of(chosen)) : 0, sum = warp_sum(renormalize && !isnan(all) ? own : all);
  return {chosen_id, sum == 0 ? 0 : own / sum};
}
