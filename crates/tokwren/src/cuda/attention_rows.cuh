// A warp's rows, and their running softmax over tiles of keys. Lane 4g + t holds part of rows g, g + 8 and so on.
#pragma once
#include "attention_tile.cuh"

// HEIGHT is 8, 16 or 32. With 8, the lower half of each product is idle, so it takes other dimensions of the same
// rows, and costs no registers.
template <int HEIGHT>
struct WarpRows {
  static constexpr int OWN = HEIGHT / 8;
  // Values that lie side by side in one lane.
  static constexpr int RUN = EIGHT_BIT ? 4 : 2;

  u32 query[OWN][QUERY_STEPS][2];
  float values[OWN][VALUE_BLOCKS][2] = {};
  float max[OWN];       // of the base-2 logits
  float sum[OWN] = {};  // this lane's share
  Keys visible[OWN];
  int anchor[OWN];
  float slope[OWN], scale;

  static INLINE int row(int own) { return 8 * own + lane() / 4; }

  INLINE WarpRows(const Args& args, const Sequence& sequence, int kv_head, int first_row) {
    scale = args.scale * (args.k_scale ? args.k_scale(kv_head) : 1) * (SOFT_CAP ? 1 / args.soft_cap : LOG2_E);
    UNROLL for (int own = 0; own < OWN; own++) {
      // Rows past the last repeat it, and are never written.
      int index = min(first_row + row(own), sequence.queries * RATIO - 1), head = kv_head * RATIO + index % RATIO;
      const Q* q = args.q.at(sequence.first_token + index / RATIO, head);
      UNROLL for (int i = 0; i < 2 * QUERY_STEPS; i++) {
        int dimension = query_dimension(i / 2, i % 2);
        query[own][i / 2][i % 2] = PADDED_DIM == DIM || dimension < DIM ? load_word(q + dimension) : 0;
      }
      int position = sequence.position(args, index / RATIO);
      visible[own] = sequence.seen_from(args, position, position);
      max[own] = LOWEST;
      if constexpr (ALIBI)
        anchor[own] = sequence.anchor(args, index / RATIO), slope[own] = widen(args.slopes(head)) * LOG2_E;
    }
  }

  // Takes in COUNT adjacent tiles, whose first key is `first`.
  template <int COUNT>
  INLINE void attend(const Args& args, const char* tiles, int first) {
    float scores[OWN][2 * COUNT][2] = {};
    UNROLL for (int tile = 0; tile < COUNT; tile++) {
      [[maybe_unused]] float folded[2][2][4] = {};
      for_each_key_operand(tiles + tile * TILE_BYTES, [&](int step, int eighth, u32 b0, u32 b1) {
        if constexpr (OWN > 1) {
          multiply(scores, 2 * tile + eighth, b0, b1, [&](int own, int half) { return query[own][step][half]; });
        } else {
          // The operand holds an even step above an odd one, and only the half that matches the keys is used.
          auto &even = query[0][step & ~1], &odd = query[0][min(step | 1, QUERY_STEPS - 1)];
          mma<Q>(folded[eighth][step % 2], {even[0], odd[0], even[1], odd[1]}, b0, b1);
        }
      });
      UNROLL for (int i = 0; i < 4 && OWN == 1; i++) scores[0][2 * tile + i / 2][i % 2] =
          folded[i / 2][0][i % 2] + folded[i / 2][1][2 + i % 2];
    }
    UNROLL for (int own = 0; own < OWN; own++) weigh(args, own, scores[own], first);
    UNROLL for (int tile = 0; tile < COUNT; tile++) {
      u32 weights[OWN][2][2];
      UNROLL for (int own = 0; own < OWN; own++) {
        UNROLL for (int eighth = 0; eighth < 2; eighth++) {
          auto [even, odd] = scores[own][2 * tile + eighth];
          if constexpr (same<Q, f32>) {
            weights[own][eighth][0] = __float_as_uint(even), weights[own][eighth][1] = __float_as_uint(odd);
          } else {
            weights[own][0][eighth] = pack<Q>(even, odd);
          }
        }
      }
      for_each_value_operand(tiles + tile * TILE_BYTES, [&](int block, int step, u32 b0, u32 b1) {
        multiply(values, block, b0, b1, [&](int own, int half) { return weights[own][step][half]; });
      });
    }
  }

  // Calls use(dimension, value) for each run of one row's values; value(i) is that at dimension + i.
  template <class Use>
  INLINE void for_each_run(int own, Use use) const {
    UNROLL for (int run = 0; run < PADDED_DIM / (4 * RUN); run++) {
      int dimension = RUN * (4 * run + lane() % 4);
      if (PADDED_DIM > DIM && dimension >= DIM) continue;
      use(dimension, [&](int i) { return EIGHT_BIT ? values[own][2 * run + i % 2][i / 2] : values[own][run][i]; });
    }
  }

 private:
  static INLINE u32 load_word(const Q* at) {
    auto halves = reinterpret_cast<const u16*>(at);
    return ROWS_ALIGNED || sizeof(Q) == 4 ? *reinterpret_cast<const u32*>(at) : halves[0] | u32(halves[1]) << 16;
  }

  // sums[own][block] += a(own) * b, for all rows.
  template <int BLOCKS, class A>
  static INLINE void multiply(float (&sums)[OWN][BLOCKS][2], int block, u32 b0, u32 b1, A a) {
    UNROLL for (int product = 0; product < ceil_div(OWN, 2); product++) {
      // With 8 rows, the first half of the blocks lies above the second, and the operand is zero for the other one.
      int upper = 2 * product, lower = OWN > 1 ? upper + 1 : 0;
      auto &top = sums[upper][OWN > 1 ? block : block % (BLOCKS / 2)],
           &bottom = sums[lower][OWN > 1 ? block : block % (BLOCKS / 2) + BLOCKS / 2];
      bool above = OWN > 1 || block < BLOCKS / 2, below = OWN > 1 || !above;
      float c[] = {top[0], top[1], bottom[0], bottom[1]};
      mma<Q>(c, {above ? a(upper, 0) : 0, below ? a(lower, 0) : 0, above ? a(upper, 1) : 0, below ? a(lower, 1) : 0},
             b0, b1);
      top[0] = c[0], top[1] = c[1], bottom[0] = c[2], bottom[1] = c[3];
    }
  }

  // Turns one row's scores into weights, and rescales what it has gathered if its maximum rises.
  template <int EIGHTHS>
  INLINE void weigh(const Args& args, int own, float (&scores)[EIGHTHS][2], int first) {
    auto each = [&](auto change) {
      UNROLL for (int i = 0; i < 2 * EIGHTHS; i++)
          change(scores[i / 2][i % 2], first + i / 2 * 8 + lane() % 4 * 2 + i % 2);
    };
    each([&](float& x, int key) {
      x *= scale;
      if constexpr (SOFT_CAP) x = tanhf(x) * (args.soft_cap * LOG2_E);
      if constexpr (ALIBI) x += slope[own] * (key - anchor[own]);
    });
    if (__any_sync(ALL_LANES, first < visible[own].begin || first + 8 * EIGHTHS > visible[own].end)) {
      each([&](float& x, int key) { x = visible[own].has(key) ? x : -INFINITY; });
    }
    float most = max[own];
    each([&](float& x, int) { most = fmaxf(most, x); });
    if (__any_sync(ALL_LANES, most > max[own])) {
      most = warp_max<4>(most);
      float shrink = fast_exp2(max[own] - most);
      UNROLL for (int i = 0; i < 2 * VALUE_BLOCKS; i++) values[own][i / 2][i % 2] *= shrink;
      sum[own] *= shrink, max[own] = most;
    }
    each([&](float& x, int) { sum[own] += x = fast_exp2(x - most); });
  }
};
