// Bulk copies of a box of a tensor to shared memory, from sm_90 on. One thread starts one, and a barrier counts its
// bytes.
#pragma once
#include "primitives/kernel.cuh"
#include "primitives/pipeline.cuh"

// What L2 does with the lines that a copy reads.
struct CachePolicy {
  u64 bits;

  static INLINE CachePolicy of(bool read_once) {
    u64 bits;
    if (read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(bits));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(bits));
    }
    return {bits};
  }
};

// Where a box begins in a tensor of matrices, which has two outer axes.
struct Corner {
  int column;
  int row = 0;
  int inner = 0;
  int outer = 0;
};

// Operands 0 to 6 are the same for every kind of copy.
#define COPY_BOX(options, more, ...)                                                                 \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" options \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" more ";" ::"r"(shared_address(to)),             \
               "l"(this), "r"(corner.column), "r"(corner.row), "r"(corner.inner), "r"(corner.outer), \
               "r"(landed.address())__VA_OPT__(, ) __VA_ARGS__                                       \
               : "memory")

// A tensor and the size of its boxes, from `tensor_map.rs`. A box lands as WgmmaRows. What lies outside the tensor
// becomes zeros, and its bytes count too.
struct alignas(64) TensorMap {
  u64 words[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  INLINE void copy(void* to, Corner corner, Barrier& landed) const { COPY_BOX("", ""); }

  INLINE void copy(void* to, Corner corner, Barrier& landed, CachePolicy policy) const {
    COPY_BOX(".L2::cache_hint", ", %7", "l"(policy.bits));
  }

  // To the same place, and the same barrier, in the blocks of a cluster that have a bit in `ranks`.
  INLINE void copy_to_blocks(u16 ranks, void* to, Corner corner, Barrier& landed) const {
    COPY_BOX(".multicast::cluster", ", %7", "h"(ranks));
  }

  INLINE void copy_to_blocks(u16 ranks, void* to, Corner corner, Barrier& landed, CachePolicy policy) const {
    COPY_BOX(".multicast::cluster.L2::cache_hint", ", %7, %8", "h"(ranks), "l"(policy.bits));
  }

  // The same, in each of a cluster's BLOCKS.
  template <int BLOCKS>
  INLINE void broadcast(void* to, Corner corner, Barrier& landed) const {
    if constexpr (BLOCKS == 1) {
      copy(to, corner, landed, CachePolicy::of(false));
    } else {
      copy_to_blocks((1 << BLOCKS) - 1, to, corner, landed);
    }
  }
};

// `WithMaps` of `tensor_map.rs`.
template <class Args, class Maps>
struct WithMaps {
  Args args;
  Maps maps;
};

// A kernel whose `call` has tensor maps after its Args, in a struct called Maps. A block has an SM to itself.
#define KERNEL_WITH_MAPS(name, threads) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ WithMaps<Args, Maps> call)
