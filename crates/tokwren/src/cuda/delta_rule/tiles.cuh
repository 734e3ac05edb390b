// Products of 16 x 16 tiles on the tensor cores, for values that need more than bf16's precision. Each value is split
// into two bf16 parts, and three of the four products of parts keep 16 bits. Values that came as bf16 are EXACT in
// their high parts, which spares the products of the low ones.
#pragma once
#include "primitives/mma.cuh"

constexpr int TILE = 16;
constexpr int OCTET = 8;

// Two adjacent values.
struct SplitPair {
  u32 high;
  u32 low;

  static INLINE SplitPair of(float first, float second) {
    u32 high = pack<bf16>(first, second);
    float2 rounded = unpack<bf16>(high);
    return {high, pack<bf16>(first - rounded.x, second - rounded.y)};
  }
};

// A tile as an a of `mma.cuh`, or as a b for each half of the product's columns.
template <bool EXACT = false>
struct Operand {
  u32 high[4];
  u32 low[4];
};

// A tile of sums. The whole warp calls each method.
struct Tile {
  float halves[2][4] = {};

  // Calls visit(row, column, value) with each value that this lane holds.
  template <class F>
  INLINE void for_each(F visit) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++)
          visit(quad() + i / 2 * OCTET, half * OCTET + 2 * quad_lane() + i % 2, halves[half][i]);
    }
  }

  template <bool A_EXACT, bool B_EXACT>
  INLINE void add_product(const Operand<A_EXACT>& a, const Operand<B_EXACT>& b) {
    UNROLL for (int half = 0; half < 2; half++) {
      if constexpr (!A_EXACT) mma<bf16>(halves[half], a.low, b.high[2 * half], b.high[2 * half + 1]);
      if constexpr (!B_EXACT) mma<bf16>(halves[half], a.high, b.low[2 * half], b.low[2 * half + 1]);
      mma<bf16>(halves[half], a.high, b.high[2 * half], b.high[2 * half + 1]);
    }
  }

  INLINE void add_scaled(const Tile& other, float factor) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++) halves[half][i] += factor * other.halves[half][i];
    }
  }

  // A lane holds the same places of an a as of a product.
  INLINE Operand<> as_a() const {
    Operand<> a;
    UNROLL for (int word = 0; word < 4; word++) {
      const float* pair = &halves[word / 2][word % 2 * 2];
      SplitPair split = SplitPair::of(pair[0], pair[1]);
      a.high[word] = split.high;
      a.low[word] = split.low;
    }
    return a;
  }
};

// A row of tiles in shared memory.
template <int COLUMNS, bool EXACT = false>
struct alignas(VECTOR_BYTES) SplitMatrix {
  using Rows = SharedRows<COLUMNS * sizeof(bf16)>;
  char high[TILE * Rows::STRIDE];
  char low[TILE * Rows::STRIDE];

  INLINE void set(int row, int column, float value) {
    SplitPair split = SplitPair::of(value, 0);
    int offset = Rows::offset(row, column * sizeof(bf16));
    *reinterpret_cast<u16*>(high + offset) = split.high;
    *reinterpret_cast<u16*>(low + offset) = split.low;
  }

  // `column` is a multiple of 8.
  INLINE void set_octet(int row, int column, const float (&values)[OCTET]) {
    Vector<bf16, OCTET> high_parts;
    Vector<bf16, OCTET> low_parts;
    UNROLL for (int word = 0; word < OCTET / 2; word++) {
      SplitPair split = SplitPair::of(values[2 * word], values[2 * word + 1]);
      high_parts.words[word] = EXACT ? pack_upper_halves(values[2 * word], values[2 * word + 1]) : split.high;
      low_parts.words[word] = split.low;
    }
    int offset = Rows::offset(row, column * sizeof(bf16));
    high_parts.store(reinterpret_cast<bf16*>(high + offset));
    if constexpr (!EXACT) low_parts.store(reinterpret_cast<bf16*>(low + offset));
  }

  // One tile, for the products tile * x, x * tile and x * transpose(tile). The whole warp calls these.
  INLINE Operand<EXACT> on_left(int tile) const { return load<false>(tile, MatrixRow::of_a()); }
  INLINE Operand<EXACT> on_right(int tile) const { return load<true>(tile, MatrixRow::of_a()); }
  INLINE Operand<EXACT> transposed_on_right(int tile) const { return load<false>(tile, MatrixRow::of_two_octets()); }

 private:
  template <bool TRANSPOSES>
  INLINE Operand<EXACT> load(int tile, MatrixRow place) const {
    int offset = Rows::offset(place.row, tile * MMA_BYTES + place.byte);
    Operand<EXACT> operand;
    if constexpr (TRANSPOSES) {
      load_matrices_transposed(operand.high, high + offset);
      if constexpr (!EXACT) load_matrices_transposed(operand.low, low + offset);
    } else {
      load_matrices(operand.high, high + offset);
      if constexpr (!EXACT) load_matrices(operand.low, low + offset);
    }
    return operand;
  }
};
