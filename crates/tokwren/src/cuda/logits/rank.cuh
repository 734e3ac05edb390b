// The order in which top-k ranks logits, and the top-k of a row that one warp holds in registers.
#pragma once
#include "primitives/common.cuh"

constexpr u32 SIGN_BIT = 0x80000000;
constexpr u32 NAN_ORDER = 1;

// A logit as an integer with the same order: -0 is +0, and NaN is below -inf. Zero is below every logit.
INLINE u32 order_of(float logit) {
  u32 bits = __float_as_uint(logit + 0.0f);
  // A negative logit has all its bits flipped, and any other only its sign.
  return isnan(logit) ? NAN_ORDER : bits ^ (int(bits) >> 31 | SIGN_BIT);
}

INLINE float logit_of(u32 order) { return __uint_as_float(order ^ (int(~order) >> 31 | SIGN_BIT)); }

// A logit and its id. A greater key comes first, no two are equal, and zero is below them all.
using Key = u64;
INLINE Key key_of(u32 order, int id) { return Key(order) << 32 | ~u32(id); }
INLINE int id_of(Key key) { return ~u32(key); }
INLINE float logit_of(Key key) { return logit_of(u32(key >> 32)); }

// As `warp_max`, with one reduction in place of five shuffles.
INLINE float warp_largest(float x) { return logit_of(__reduce_max_sync(ALL_LANES, order_of(x))); }

INLINE Key warp_max_key(Key key) {
  u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
  return Key(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? u32(key) : 0);
}

struct Choice {
  int id;
  float probability;
};

// The id of the i-th logit that this lane holds.
INLINE int own_id(int i) { return i * WARP_LANES + lane(); }

struct Ranked {
  u32 order;
  u32 id;
};

// Finds the best logit that a warp still holds, and takes it out.
template <int OWN>
INLINE Ranked take_best(u32 (&orders)[OWN]) {
  constexpr u32 NO_ID = 0xffffffff;
  u32 best = 0;
  UNROLL for (u32 order : orders) best = max(best, order);
  best = __reduce_max_sync(ALL_LANES, best);
  // Ties go to the lowest id.
  u32 id = NO_ID;
  UNROLL for (int i = OWN - 1; i >= 0; i--) id = orders[i] == best ? own_id(i) : id;
  id = __reduce_min_sync(ALL_LANES, id);
  UNROLL for (int i = 0; i < OWN; i++) orders[i] = id == own_id(i) ? 0 : orders[i];
  return {best, id};
}

// The best k of a row of up to 32 * OWN logits, which a warp holds. Lane i of the first k has the i-th.
template <int OWN>
struct WarpBest {
  float logits[OWN];
  u32 first_order;
  Ranked chosen = {};
  int k;

  template <class T>
  INLINE WarpBest(const T* row, int columns, int k) : k(k) {
    UNROLL for (int i = 0; i < OWN; i++) logits[i] = own_id(i) < columns ? widen(row[own_id(i)]) : -INFINITY;
    u32 orders[OWN];
    UNROLL for (int i = 0; i < OWN; i++) orders[i] = own_id(i) < columns ? order_of(logits[i]) : 0;
    for (int place = 0; place < k; place++) {
      Ranked best = take_best(orders);
      if (place == 0) first_order = best.order;
      if (place == lane()) chosen = best;
    }
  }

  INLINE int id() const { return chosen.id; }

  // The whole warp calls this.
  INLINE float probability(float inverse_temperature, bool renormalize) const {
    float most = fmaxf(logit_of(first_order), LOWEST);
    auto weight = [&](float logit) { return fast_exp((logit - most) * inverse_temperature); };
    float all = 0;
    UNROLL for (float logit : logits) all += weight(logit);
    float own = lane() < k ? weight(logit_of(chosen.order)) : 0;
    // A NaN anywhere in the row spoils the sum, even if it was not chosen.
    float sum = warp_sum(renormalize && !isnan(all) ? own : all);
    return sum == 0 ? 0 : own / sum;
  }
};

template <int OWN, class T>
INLINE Choice warp_top_k(const T* row, int columns, int k, float inverse_temperature, bool renormalize) {
  WarpBest<OWN> best(row, columns, k);
  return {best.id(), best.probability(inverse_temperature, renormalize)};
}
