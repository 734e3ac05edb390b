// A tile's keys and values as the b operands of tensor-core products, of the queries' type.
#pragma once
#include "attention/tile.cuh"
#include "primitives/mma.cuh"

// A step is what one product consumes of a query.
constexpr int STEP_DIMS = MMA_BYTES / sizeof(Q);
constexpr int QUERY_STEPS = PADDED_DIM / STEP_DIMS;
// One product gives the scores of an octet of keys, or the sums of a block of the values' dimensions.
constexpr int TILE_OCTETS = TILE_KEYS / OCTET;
constexpr int VALUE_BLOCKS = PADDED_DIM / 8;
// A span is what one load of matrices takes of each key.
constexpr int KEY_SPANS = KEY_BYTES / MMA_BYTES;

// Two E4M3 values, in the upper bytes of two halves, as a pair of f16. It is for GPUs that have no such instruction.
INLINE u32 e4m3_to_f16(u32 upper_bytes) {
  constexpr u32 SIGNS = 0x80008000;
  constexpr u32 MAGNITUDES = 0x7f007f00;
  constexpr u32 LAST_PLACES = 0x00800080;
  constexpr u32 TOP_EXPONENT_BITS = 0x40004000;
  constexpr u32 BOTH_256 = 0x5c005c00;
  // Moved into f16's fields, a value is 256 times too small.
  u32 fields = (upper_bytes & MAGNITUDES) >> 1;
  // Only NaN's code carries into the top bit of the exponent.
  u32 nan = (fields + LAST_PLACES) & TOP_EXPONENT_BITS;
  u32 halves;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(fields | nan | (upper_bytes & SIGNS)), "r"(BOTH_256));
  return halves;
}

// Two 8-bit floats, bytes FIRST and SECOND of `word`, as a pair of Q. Every value is exact in either type.
template <int FIRST, int SECOND>
INLINE u32 widen_pair(u32 word) {
  // A selector has a nibble for each byte of the result. Byte 4 is the first of the zeros.
  constexpr u32 AS_UPPER_BYTES = 0x0404 | FIRST << 4 | SECOND << 12;
  // E5M2 is the upper byte of an f16.
  u32 halves = __byte_perm(word, 0, AS_UPPER_BYTES);
  if constexpr (same<Cache, e4m3> && __CUDA_ARCH__ >= 890) {
    constexpr u32 SIDE_BY_SIDE = FIRST | SECOND << 4;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(__byte_perm(word, 0, SIDE_BY_SIDE))));
  } else if constexpr (same<Cache, e4m3>) {
    halves = e4m3_to_f16(halves);
  }
  if constexpr (same<Q, f16>) {
    return halves;
  } else {
    float2 wide = unpack<f16>(halves);
    return pack_upper_halves(wide.x, wide.y);
  }
}

// The first dimension in this lane's register `half` of a step of a query, to match how its keys arrive.
INLINE int query_dimension(int step, int half) {
  constexpr int WORD_DIMS = sizeof(u32) / sizeof(Q);
  // A word of 8-bit keys fills both of a lane's registers.
  int word = EIGHT_BIT ? 2 * quad_lane() + half : QUAD_LANES * half + quad_lane();
  return step * STEP_DIMS + word * WORD_DIMS;
}

INLINE u32 load_query_word(const Q* at) {
  if constexpr (ROWS_ALIGNED || same<Q, f32>) {
    return *reinterpret_cast<const u32*>(at);
  } else {
    auto halves = reinterpret_cast<const u16*>(at);
    return halves[0] | u32(halves[1]) << 16;
  }
}

// Calls use(step, octet, b0, b1) with the operand for each step of each octet of keys.
template <class Use>
INLINE void for_each_key_operand(const char* tile, Use use) {
  UNROLL for (int span = 0; span < KEY_SPANS; span++) {
    auto [key, byte] = MatrixRow::of_two_octets();
    u32 m[4];
    load_matrices(m, tile + place_of<KEY_CHUNK>(key, span * MMA_BYTES + byte));
    UNROLL for (int octet = 0; octet < TILE_OCTETS; octet++) {
      if constexpr (EIGHT_BIT) {
        UNROLL for (int i = 0; i < 2; i++) {
          u32 word = m[2 * octet + i];
          use(2 * span + i, octet, widen_pair<0, 1>(word), widen_pair<2, 3>(word));
        }
      } else {
        use(span, octet, m[2 * octet], m[2 * octet + 1]);
      }
    }
  }
}

// A span is one block, and a step covers one octet of keys.
template <class Use>
INLINE void for_each_f32_operand(const char* values, int span, Use use) {
  auto value = [&](int key) {
    int byte = span * MMA_BYTES + quad() * int(sizeof(f32));
    return *reinterpret_cast<const u32*>(values + KeyRows::offset(key, byte));
  };
  UNROLL for (int step = 0; step < TILE_OCTETS; step++) {
    int key = step * OCTET + 2 * quad_lane();
    use(span, step, value(key), value(key + 1));
  }
}

// One step covers all keys. With 8-bit values, a pair of blocks holds the even and the odd of 16 dimensions.
template <class Use>
INLINE void for_each_transposed_operand(const char* values, int span, Use use) {
  auto [key, byte] = MatrixRow::of_a();
  u32 m[4];
  load_matrices_transposed(m, values + KeyRows::offset(key, span * MMA_BYTES + byte));
  UNROLL for (int i = 0; i < 2; i++) {
    int vector = 2 * span + i;
    u32 b0 = m[2 * i];
    u32 b1 = m[2 * i + 1];
    if constexpr (EIGHT_BIT) {
      use(2 * vector, 0, widen_pair<0, 2>(b0), widen_pair<0, 2>(b1));
      use(2 * vector + 1, 0, widen_pair<1, 3>(b0), widen_pair<1, 3>(b1));
    } else {
      use(vector, 0, b0, b1);
    }
  }
}

// Calls use(block, step, b0, b1) with the operand for each step of each block of the values.
template <class Use>
INLINE void for_each_value_operand(const char* tile, Use use) {
  const char* values = tile + HALF_TILE_BYTES;
  UNROLL for (int span = 0; span < KEY_SPANS; span++) {
    if constexpr (same<Cache, f32>) {
      for_each_f32_operand(values, span, use);
    } else {
      for_each_transposed_operand(values, span, use);
    }
  }
}
