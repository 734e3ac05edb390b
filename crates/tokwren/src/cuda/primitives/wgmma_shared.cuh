// Two more forms of the wgmma whose a is in shared memory.
#pragma once
#include "primitives/wgmma.cuh"

// An a of 64 rows and only 16 values, in a quarter of the room that WgmmaRows would take.
struct NarrowOperand {
  uint4 halves[2][WARPGROUP_ROWS];

  INLINE void* at(int row, int byte) { return &halves[byte / VECTOR_BYTES][row]; }

  // Its descriptor, which has no swizzle.
  INLINE u64 bits() const {
    constexpr u64 EIGHT_ROWS_APART = u64(8) << 32;
    return EIGHT_ROWS_APART | Descriptor::of(this, sizeof(halves[0])).low;
  }
};

// clang-format off
template <class T, int WIDTH, int N>
INLINE void wgmma(float (&c)[N][4], const NarrowOperand& a, Descriptor b, bool add = true) {
  FOR_EVERY_WIDTH(FROM_SHARED) static_assert(N == 0, "no wgmma of this width");
}

#define FROM_SHARED_TRANSPOSED(width, ADD, B, A, ...) \
  WGMMA_OF_WIDTH(width, ADD, "%" #A ", %" #B ", add, 1, 1, 0, 1", "r"(1), "l"(b.bits()), "l"(a.bits()))

// c (64 x WIDTH) += a (64 rows of 16 values) * b (16 rows of WIDTH).
template <class T, int WIDTH, int N>
INLINE void wgmma_transposed(float (&c)[N][4], Descriptor a, Descriptor b) {
  FOR_EVERY_WIDTH(FROM_SHARED_TRANSPOSED) static_assert(N == 0, "no wgmma of this width");
}
// clang-format on
