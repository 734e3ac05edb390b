// A thread's place in its warp, and reductions and meetings. A whole warp must call those.
#pragma once
#include "primitives/types.cuh"

constexpr int WARP_LANES = 32;
constexpr int LAST_LANE = WARP_LANES - 1;
constexpr u32 ALL_LANES = 0xffffffff;

INLINE int lane() { return threadIdx.x % WARP_LANES; }

// The same in all lanes, though the compiler does not know that.
INLINE u32 own_warp() { return threadIdx.x / WARP_LANES; }

// The shuffle tells the compiler that the whole warp agrees, so it can use uniform registers and branches.
INLINE int warp() { return __shfl_sync(ALL_LANES, own_warp(), 0); }

// A quad is four adjacent lanes. In a tensor core's operands and sums, quad g holds row or column g.
constexpr int QUAD_LANES = 4;
INLINE int quad() { return lane() / QUAD_LANES; }
INLINE int quad_lane() { return lane() % QUAD_LANES; }

// What `x` is in another lane.
template <class T>
INLINE T from_lane(int source, T x) {
  return __shfl_sync(ALL_LANES, x, source);
}

// What `x` is in another lane of this quad.
template <class T>
INLINE T from_quad_lane(int source, T x) {
  return __shfl_sync(ALL_LANES, x, source, QUAD_LANES);
}

// Reductions over the lanes whose numbers differ only in the bits from FROM up to TO. Each of them gets the result.
template <int TO = WARP_LANES, int FROM = 1, class T>
INLINE T warp_sum(T x) {
  UNROLL for (int bit = FROM; bit < TO; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

template <int TO = WARP_LANES, int FROM = 1>
INLINE float warp_max(float x) {
  UNROLL for (int bit = FROM; bit < TO; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

// The sum over the lanes up to and including this one.
template <class T>
INLINE T warp_scan(T x) {
  UNROLL for (int step = 1; step < WARP_LANES; step *= 2) {
    T earlier = __shfl_up_sync(ALL_LANES, x, step);
    if (lane() >= step) x += earlier;
  }
  return x;
}

// The sum over a block. A kernel may take only one, since nothing guards the shared memory for another.
template <int BLOCK_WARPS>
INLINE float block_sum(float x) {
  __shared__ float of_warp[BLOCK_WARPS];
  x = warp_sum(x);
  if (lane() == 0) of_warp[own_warp()] = x;
  __syncthreads();
  return warp_sum(lane() < BLOCK_WARPS ? of_warp[lane()] : 0);
}

// A barrier over some of a block's warps, `threads` in all. Number 0 is __syncthreads().
struct Meeting {
  int number;
  int threads;

  INLINE void attend() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
  // Counts this warp in, without waiting.
  INLINE void pass() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory"); }
};
