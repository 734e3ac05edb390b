// Copies from global to shared memory that run behind the thread that asks for them.
#pragma once
#include "common.cuh"

extern __shared__ __align__(128) char shared_memory[];

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Copies the first `valid` of BYTES bytes, and fills the rest with zeros. Both addresses are aligned to BYTES. Below
// 4 bytes there is no such instruction, so the copy is an ordinary one.
//
// L2 drops data that is read ONCE first, and so keeps the activations, indices and code that other kernels need.
template <int BYTES, bool ONCE = false>
INLINE void copy_async(char* to, const void* from, int valid = BYTES) {
  if constexpr (BYTES == 16 && ONCE && __CUDA_ARCH__ == 900) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    // ptxas 13 emits an illegal instruction if it can take a uniform register out of this address. It cannot see
    // through the xor, though threadIdx.y is zero.
    u32 address = shared_address(to) ^ threadIdx.y;
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(from),
                 "r"(valid), "l"(policy)
                 : "memory");
  } else if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid)
                 : "memory");
  } else if constexpr (BYTES >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid),
                 "n"(BYTES)
                 : "memory");
  } else if constexpr (BYTES == 2) {
    *reinterpret_cast<u16*>(to) = valid ? *static_cast<const u16*>(from) : 0;
  } else {
    *to = valid ? *static_cast<const char*>(from) : 0;
  }
}

// Closes a group of this thread's copies.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than PENDING of this thread's groups are unfinished.
template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Rows of BYTES bytes in shared memory, laid out so that the same 16 bytes of 8 rows lie in different banks: swizzled
// if BYTES is a multiple of 64, and padded if it is only one of 32.
template <int BYTES>
struct SharedRows {
  static constexpr int STRIDE = BYTES % 64 == 0 ? BYTES : BYTES + 16;

  static INLINE int offset(u32 row, u32 byte) {
    u32 swizzle = BYTES % 128 == 0 ? row % 8 : BYTES % 64 == 0 ? row / 2 % 4 : 0;
    return row * STRIDE + (byte ^ 16 * swizzle);
  }
};
