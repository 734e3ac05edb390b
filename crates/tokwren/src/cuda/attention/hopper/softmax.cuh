// The running softmax of a consumer warp's 16 rows.
#pragma once
#include "attention/hopper/ring.cuh"
#include "attention/operands.cuh"
#include "attention/sums.cuh"

constexpr bool POSITIVE_SCALE = launcher::POSITIVE_SCALE;  // the host knows that the scores' scale is above zero

// The largest score then gives the largest logit, so the scale can wait and share an instruction with the subtraction.
constexpr bool SCALED_LATE = POSITIVE_SCALE && !SOFT_CAP && !ALIBI;

constexpr int STAGE_OCTETS = STAGE_KEYS / OCTET;
using Scores = float[STAGE_OCTETS][4];
// The same as operands, a tile of keys each.
using Weights = u32[STAGE_TILES][4];
// The weighted values.
using Gathered = float[WIDE_DIM / 8][4];

// Of the unit.
INLINE int own_row(int own) { return (own_warp() - PRODUCER_WARPS) * 8 * OWN_ROWS + 8 * own + quad(); }

struct Softmax {
  float max[OWN_ROWS];       // of the base-2 logits, or up to SLACK less
  float sum[OWN_ROWS] = {};  // this lane's share
  float shrink[OWN_ROWS];    // what is gathered must be multiplied by these, if it `rose`
  bool rose;
  Keys visible[OWN_ROWS];
  int anchor[OWN_ROWS];
  float slope[OWN_ROWS];
  float scale;

  INLINE Softmax(const Args& args, const Item& item) {
    const Sequence& sequence = item.sequence;
    scale = args.scale * (args.k_scale ? args.k_scale(item.kv_head) : 1) * (SOFT_CAP ? 1 / args.soft_cap : LOG2_E);
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      u32 index = min(item.first_row + own_row(own), sequence.rows() - 1);
      int position = sequence.position(args, index / RATIO);
      Keys seen = sequence.seen_from(args, position, position);
      visible[own] = {::max(seen.begin, item.keys.begin), min(seen.end, item.keys.end)};
      max[own] = LOWEST;
      if constexpr (ALIBI) {
        anchor[own] = sequence.anchor(args, index / RATIO);
        slope[own] = widen(args.slopes(item.kv_head * RATIO + index % RATIO)) * LOG2_E;
      }
    }
  }

  // Turns a stage's scores into weights, in place.
  INLINE void weigh(const Args& args, Scores& scores, int first_key) {
    int own_first = first_key + 2 * quad_lane();
    if constexpr (!SCALED_LATE) make_logits(args, scores, own_first);
    if (__any_sync(ALL_LANES, misses_some(0, first_key) || misses_some(1, first_key))) mask(scores, own_first);
    follow_maxima(scores);
    for_each_score(scores, [&](float& x, int own, int) {
      x = fast_exp2(fmaf(x, late_scale(), -max[own]));
      sum[own] += x;
    });
  }

  INLINE void rescale(Gathered& gathered) const {
    if (!rose) return;
    UNROLL for (auto& block : gathered) { UNROLL for (int i = 0; i < 4; i++) block[i] *= shrink[i / 2]; }
  }

 private:
  INLINE float late_scale() const { return SCALED_LATE ? scale : 1; }

  INLINE void make_logits(const Args& args, Scores& scores, int own_first) const {
    for_each_score(scores, [&](float& x, int own, int key) {
      x *= scale;
      if constexpr (SOFT_CAP) x = fast_tanh(x) * (args.soft_cap * LOG2_E);
      if constexpr (ALIBI) x += slope[own] * (own_first - anchor[own] + key);
    });
  }

  INLINE bool misses_some(int own, int first_key) const {
    return first_key < visible[own].begin || first_key + STAGE_KEYS > visible[own].end;
  }

  INLINE void mask(Scores& scores, int own_first) const {
    Keys own_visible[OWN_ROWS];
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      own_visible[own] = {visible[own].begin - own_first, ::max(visible[own].end, 0) - own_first};
    }
    for_each_score(scores, [&](float& x, int own, int key) { x = own_visible[own].has(key) ? x : -INFINITY; });
  }

  INLINE void follow_maxima(Scores& scores) {
    // Even and odd keys apart, which halves the chain.
    float largest[OWN_ROWS][2] = {{-INFINITY, -INFINITY}, {-INFINITY, -INFINITY}};
    for_each_score(scores, [&](float x, int own, int key) { largest[own][key % 2] = fmaxf(largest[own][key % 2], x); });
    float most[OWN_ROWS];
    UNROLL for (int own = 0; own < OWN_ROWS; own++) most[own] = fmaxf(largest[own][0], largest[own][1]) * late_scale();
    rose = __any_sync(ALL_LANES, most[0] > max[0] + SLACK || most[1] > max[1] + SLACK);
    if (!rose) return;
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      float raised = fmaxf(max[own], warp_max<QUAD_LANES>(most[own]));
      shrink[own] = fast_exp2(max[own] - raised);
      sum[own] *= shrink[own];
      max[own] = raised;
    }
  }
};

INLINE void round_weights(const Scores& scores, Weights& weights) {
  UNROLL for (int tile = 0; tile < STAGE_TILES; tile++) round_weights(scores, tile, weights[tile]);
}
