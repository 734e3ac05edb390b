// What the product kernels share: their arguments, the groups of slots, and the activations as operands.
//
// Weights are the 16-row operand of the tensor cores and slots are the columns, so one token wastes little. Operand is
// bf16, or f16 if both sides are. A side that bf16 cannot hold is split into two parts that add up to it.
#pragma once
#include "cache.cuh"
#include "groups.cuh"
#include "rank.cuh"

struct Args {
  Tensor<const char, 2> weights;  // strides in bytes, unless packed
  Tensor<const X, 2> x;
  const Gain* gain;
  Tensor<const Bias> bias;
  Tensor<Out, 2> out;
  Operand* prepared;  // [rows of x][X_PARTS][PADDED_COLUMNS]
  const Groups* groups;
  const int* slots;  // in the order of their groups
  Tensor<const int> ids;
  const Logit* logits;
  int* chosen_ids;  // written, with the weights, unless null
  float* chosen_weights;
  Heads heads;
  int tokens, inputs_per_token, rows, experts, top_k;
  int group_size;   // at most
  int early;        // the weights and the groups may be read before the kernel before has ended
  int list_strays;  // slots whose ids are out of range get groups too
  float epsilon, scale, alpha, low, high, offset;
};

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 64;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS), PADDED_COLUMNS = COLUMN_TILES * TILE_COLUMNS;

// Where the groups come from. A dense product is one expert, whose tokens are cut into groups in order. ONE_TOKEN needs
// no route kernel, since each slot is a group: every warp reads its ids, or with ROUTER_ITEMS takes the top k itself.
struct Grouping {
  int count, own_expert;
  u32 listed_slots;

  INLINE Grouping(const Args& args) {
    if constexpr (ROUTER_ITEMS > 0) {
      Choice choice = warp_top_k<ROUTER_ITEMS ? ROUTER_ITEMS : 1>(args.logits, args.experts, args.top_k, 1, true);
      count = args.top_k, own_expert = choice.id;
      if (args.chosen_ids && blockIdx.x == 0 && threadIdx.x < count) {
        args.chosen_ids[lane()] = choice.id, args.chosen_weights[lane()] = choice.probability;
      }
    } else if constexpr (ONE_TOKEN) {
      own_expert = min(u32(*args.ids.at(min(lane(), args.top_k - 1))), u32(args.experts));
      listed_slots = __ballot_sync(ALL_LANES, lane() < args.top_k && own_expert < args.experts + args.list_strays);
      count = __popc(listed_slots);
    } else if constexpr (GROUPED) {
      // The count, a group and its slots are each needed to find the next, but their first lines can come together.
      if (lane() < 4) prefetch(args.groups->list + 2 * lane()), prefetch(args.slots + 8 * lane());
      count = args.groups->count;
    } else {
      count = ceil_div(args.tokens, args.group_size);
    }
  }

  INLINE Group at(const Args& args, int index) const {
    if constexpr (ONE_TOKEN) {
      int slot = ROUTER_ITEMS > 0 ? index : __fns(listed_slots, 0, index + 1);
      return {__shfl_sync(ALL_LANES, own_expert, slot), slot, 1};
    }
    if constexpr (GROUPED) return args.groups->list[index];
    return {0, index * args.group_size, min(args.group_size, args.tokens - index * args.group_size)};
  }
};

struct Slot {
  int token, slot;

  static INLINE Slot of(const Args& args, const Group& group, int member) {
    if constexpr (ONE_TOKEN) return {0, group.first};
    if constexpr (!GROUPED) return {group.first + member, 0};
    u32 flat = args.slots[group.first + member];
    return {int(flat / SLOT_STRIDE), int(flat % SLOT_STRIDE)};
  }
};

// Two values as PARTS pairs of Operand.
template <int PARTS>
INLINE void split(float first, float second, u32 (&parts)[PARTS]) {
  if constexpr (PARTS == 1) {
    parts[0] = pack<Operand>(first, second);
  } else {
    // Cutting, unlike rounding, cannot overflow. An infinity leaves no remainder.
    parts[0] = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
    float2 high = unpack<bf16>(parts[0]);
    parts[1] = pack<bf16>(first == high.x ? 0 : first - high.x, second == high.y ? 0 : second - high.y);
  }
}

// Eight values of a row from `column` on, and zeros past its end.
template <class T>
INLINE Vector<T, 8> load_eight(const T* row, int column) {
  if (X_ALIGNED) return column < COLUMNS ? Vector<T, 8>::load(row + column) : Vector<T, 8>{};
  return Vector<T, 8>::of([&](int i) { return column + i < COLUMNS ? widen(row[column + i]) : 0; });
}

// Eight activations on their way to becoming operands.
struct Eight {
  Vector<X, 8> x;
  Vector<Gain, 8> gain;

  INLINE void load(const Args& args, const X* row, int column) {
    x = load_eight(row, column);
    if constexpr (NORM) gain = load_eight(args.gain, column);
  }

  INLINE float value(int i, float factor = 1) const { return NORM ? x[i] * factor * gain[i] : x[i]; }

  INLINE float squares() const {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += x[i] * x[i];
    return sum;
  }

  // Writes factor * gain * x, with its parts `part_stride` apart.
  INLINE void store(Operand* to, int part_stride, float factor = 1) const {
    if constexpr (same<X, Operand> && !NORM) {
      x.store(reinterpret_cast<X*>(to));
    } else {
      u32 pairs[4][X_PARTS];
      UNROLL for (int i = 0; i < 4; i++) split(value(2 * i, factor), value(2 * i + 1, factor), pairs[i]);
      UNROLL for (int part = 0; part < X_PARTS; part++) {
        *reinterpret_cast<uint4*>(to + part * part_stride) = {pairs[0][part], pairs[1][part], pairs[2][part],
                                                              pairs[3][part]};
      }
    }
  }
};

INLINE float inverse_rms(const Args& args, float squares) { return rsqrtf(squares / COLUMNS + args.epsilon); }
