// Routing: from a token's logits to its experts and their weights. Every kernel that routes calls this. A warp takes
// a token, and each lane holds every 32nd expert.
#pragma once
#include "logits/rank.cuh"

using Logit = launcher::Logit;
constexpr int LANE_EXPERTS = launcher::LANE_EXPERTS;    // the experts over 32, rounded up
constexpr bool RENORMALIZE = launcher::RENORMALIZE;     // the weights of the chosen experts sum to 1
constexpr bool SIGMOID = launcher::SIGMOID;             // weights are sigmoids, and not a softmax
constexpr int EXPERT_GROUPS = launcher::EXPERT_GROUPS;  // the equal runs that a sigmoid router cuts the experts into
constexpr int KEPT_GROUPS = launcher::KEPT_GROUPS;      // how many of them it chooses from

using OwnOrders = u32[LANE_EXPERTS];

// The sum of the two best scores among the experts from `first` up to `end`.
INLINE float group_score(const OwnOrders& orders, int first, int end) {
  OwnOrders members;
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) members[i] = own_id(i) >= first && own_id(i) < end ? orders[i] : 0;
  float best = logit_of(take_best(members).order);
  float second = logit_of(take_best(members).order);
  return best + second;
}

// Makes NaN of the experts outside the groups that are kept.
INLINE void drop_groups(OwnOrders& orders, int experts) {
  int size = u32(experts) / EXPERT_GROUPS;
  // Lane g has group g.
  u32 groups[1] = {};
  for (int group = 0; group < EXPERT_GROUPS; group++) {
    float score = group_score(orders, group * size, (group + 1) * size);
    if (group == lane()) groups[0] = order_of(score);
  }
  u32 kept = 0;
  for (int place = 0; place < KEPT_GROUPS; place++) kept |= 1u << take_best(groups).id;
  UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
    if (own_id(i) < experts && !(kept >> (own_id(i) / size) & 1)) orders[i] = NAN_ORDER;
  }
}

struct Router {
  Tensor<const Logit> logits;  // [tokens]
  const float* bias;           // [experts], and optional

  // Lane i of the first `top_k` gets the token's i-th expert, and its weight if it `weighs`. The whole warp calls this.
  INLINE Choice route(int token, int experts, int top_k, bool weighs = true) const {
    if constexpr (SIGMOID) {
      return by_sigmoid(logits.at(token), experts, top_k, weighs);
    } else {
      constexpr float INVERSE_TEMPERATURE = 1;
      WarpBest<LANE_EXPERTS> best(logits.at(token), experts, top_k);
      return {best.id(), weighs ? best.probability(INVERSE_TEMPERATURE, RENORMALIZE) : 0};
    }
  }

  INLINE Choice by_sigmoid(const Logit* row, int experts, int top_k, bool weighs) const {
    constexpr float SUM_EPSILON = 1e-20f;
    OwnOrders orders;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
      int expert = min(own_id(i), experts - 1);
      float biased = sigmoid(widen(row[expert])) + (bias ? bias[expert] : 0);
      orders[i] = own_id(i) < experts ? order_of(biased) : 0;
    }
    if constexpr (KEPT_GROUPS < EXPERT_GROUPS) drop_groups(orders, experts);

    int chosen = 0;
    for (int place = 0; place < top_k; place++) {
      int best = take_best(orders).id;
      if (place == lane()) chosen = best;
    }
    if (!weighs) return {chosen, 0};
    float weight = lane() < top_k ? sigmoid(widen(row[chosen])) : 0;
    if constexpr (RENORMALIZE) weight /= warp_sum(weight) + SUM_EPSILON;
    return {chosen, weight};
  }
};
