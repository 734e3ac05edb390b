// A team of CLUSTER blocks that can reach each other's shared memory. With one block it needs no hardware support.
#pragma once
#include "common.cuh"

INLINE int cluster_rank() { return blockIdx.x % CLUSTER; }

// The two halves of a barrier over every thread of the cluster. Arriving publishes this thread's writes.
INLINE void cluster_arrive() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
}

// Arrives without publishing anything, which is cheaper.
INLINE void cluster_arrive_relaxed() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

INLINE void cluster_wait() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

INLINE void cluster_sync() {
  if constexpr (CLUSTER == 1) __syncthreads();
  cluster_arrive();
  cluster_wait();
}

// The same shared variable in another block, which must have started and not yet ended.
template <class T>
INLINE T& in_block(int rank, T& ours) {
  T* theirs = &ours;
  if constexpr (CLUSTER > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(rank));
  return *theirs;
}
