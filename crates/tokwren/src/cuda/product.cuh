// What the product kernels share: their arguments, the groups of slots, the activations as operands, and the epilogue.
//
// Weights are the 16-row operand of the tensor cores and slots are the columns, so one token wastes little. Operand is
// bf16, or f16 if both sides are. A side that bf16 cannot hold is split into two parts that add up to it.
#pragma once
#include "groups.cuh"

struct Args {
  Tensor<const char, 2> weights;  // strides in bytes, unless packed
  Tensor<const X, 2> x;
  const Gain* gain;
  Tensor<const Bias> bias;
  Tensor<Out, 2> out;
  Operand* prepared;  // [rows of x][X_PARTS][PADDED_COLUMNS]
  const Groups* groups;
  const int* slots;  // in the order of their groups
  int tokens, inputs_per_token, rows, experts;
  int group_size;  // at most
  int early;       // the weights and the groups may be read before the kernel before has ended
  float epsilon, scale, alpha, low, high, offset;
};

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 64;
constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS), PADDED_COLUMNS = COLUMN_TILES * TILE_COLUMNS;

// A dense product is one expert, whose tokens are cut into groups in order.
INLINE int group_count(const Args& args) {
  return GROUPED ? args.groups->count : ceil_div(args.tokens, args.group_size);
}

INLINE Group group_at(const Args& args, int index) {
  if constexpr (GROUPED) return args.groups->list[index];
  return {0, index * args.group_size, min(args.group_size, args.tokens - index * args.group_size)};
}

struct Slot {
  int token, slot;

  static INLINE Slot of(const Args& args, const Group& group, int member) {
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
      auto value = [&](int i) { return NORM ? x[i] * factor * gain[i] : x[i]; };
      u32 pairs[4][X_PARTS];
      UNROLL for (int i = 0; i < 4; i++) split(value(2 * i), value(2 * i + 1), pairs[i]);
      UNROLL for (int part = 0; part < X_PARTS; part++) {
        *reinterpret_cast<uint4*>(to + part * part_stride) = {pairs[0][part], pairs[1][part], pairs[2][part],
                                                              pairs[3][part]};
      }
    }
  }
};

INLINE float inverse_rms(const Args& args, float squares) { return rsqrtf(squares / COLUMNS + args.epsilon); }

// Finishes a lane's two adjacent rows of a tile. It is made early, so that the bias is there when the sums are.
struct Epilogue {
  int row;
  Bias bias[2] = {};

  INLINE Epilogue() {}

  INLINE Epilogue(const Args& args, int expert, int row_tile) : row(row_tile * TILE_ROWS + lane() / 4 * 2) {
    UNROLL for (int i = 0; i < 2; i++) {
      if (args.bias && row + i < args.rows) bias[i] = args.bias.at(expert)[row + i];
    }
  }

  INLINE void write(const Args& args, Out* out, float even, float odd) const {
    if (row >= args.rows) return;
    even += widen(bias[0]), odd += widen(bias[1]);
    auto finish = [&](int column, float x) { return x * args.scale + (ACCUMULATE ? widen(out[column]) : 0); };
    if constexpr (SWIGLU) {
      // Comparisons let NaN through, which min and max would not.
      float gate = even > args.high ? args.high : even, up = odd > args.high  ? args.high
                                                             : odd < args.low ? args.low
                                                                              : odd;
      float sigmoid = __fdividef(1, 1 + fast_exp(-args.alpha * gate));
      out[row / 2] = narrow<Out>(finish(row / 2, gate * sigmoid * (up + args.offset)));
    } else if constexpr (OUT_PAIRED) {
      Vector<Out, 2>::of([&](int i) { return finish(row + i, i ? odd : even); }).store(out + row);
    } else {
      out[row] = narrow<Out>(finish(row, even));
      if (row + 1 < args.rows) out[row + 1] = narrow<Out>(finish(row + 1, odd));
    }
  }
};

// The result, over some row tiles, of a group whose ids are out of range.
INLINE void write_zeros(const Args& args, const Group& group, int first_tile, int tiles) {
  int first = first_tile * TILE_ROWS >> SWIGLU, end = min((first_tile + tiles) * TILE_ROWS, args.rows) >> SWIGLU;
  for (int member = threadIdx.x / 32; member < group.count && !ACCUMULATE; member += blockDim.x / 32) {
    Slot slot = Slot::of(args, group, member);
    for (int i = first + lane(); i < end; i += 32) args.out.at(slot.token, slot.slot)[i] = Out{};
  }
}
