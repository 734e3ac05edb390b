// A thread's share of the sums of a wgmma: its scores, or its weighted values. Quad g has rows g and g + 8 of its
// warp's 16, and each lane two columns of every octet, as in `mma.cuh`.
#pragma once
#include "attention/call.cuh"

constexpr int OWN_ROWS = 2;

// A row's maximum is left as it is until a logit passes it by this much, so most stages rescale nothing. Weights then
// reach 256, which either type holds.
constexpr float SLACK = 8;

// Calls change(score, own row, key), with keys counted from this lane's first.
template <int OCTETS, class Change>
INLINE void for_each_score(float (&scores)[OCTETS][4], Change change) {
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    UNROLL for (int i = 0; i < 4; i++) change(scores[octet][i], i / 2, octet * OCTET + i % 2);
  }
}

// The weights of one tile of keys, as an operand.
template <int OCTETS>
INLINE void round_weights(const float (&weights)[OCTETS][4], int tile, u32 (&operand)[4]) {
  UNROLL for (int i = 0; i < 4; i++) {
    const float (&octet)[4] = weights[2 * tile + i / 2];
    operand[i] = pack<Q>(octet[i % 2 * 2], octet[i % 2 * 2 + 1]);
  }
}

// Calls use(dimension, value) for this lane's runs of one row; value(i) is that at dimension + i. The sums begin at
// `first_dimension`, and may be PADDED past the last. Lanes first swap halves with their neighbours, so that a run is
// four values and a quad writes whole sectors.
template <bool PADDED, int OCTETS, class Use>
INLINE void for_each_run(const float (&sums)[OCTETS][4], int first_dimension, int own, Use use) {
  bool odd = lane() % 2 == 1;
  int first = first_dimension + lane() % 2 * OCTET + quad_lane() / 2 * 4;
  UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
    float run[4];
    UNROLL for (int i = 0; i < 2; i++) {
      float left = sums[octet][2 * own + i];
      float right = sums[octet + 1][2 * own + i];
      float theirs = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
      run[i] = odd ? theirs : left;
      run[2 + i] = odd ? right : theirs;
    }
    int dimension = first + octet * OCTET;
    if (!PADDED || dimension < DIM) use(dimension, [&](int i) { return run[i]; });
  }
}
