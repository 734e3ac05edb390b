// Asking for memory that will soon be read.
#pragma once
#include "primitives/types.cuh"

// Memory moves in sectors, of which a line has four.
constexpr int SECTOR_BYTES = 32;
constexpr int LINE_SECTORS = 4;

// Starts a line on its way to L2. Unlike a load whose result is unused, the assembler keeps this.
INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Starts a run of bytes on its way to L2. Both ends are multiples of 16.
INLINE void prefetch_run(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}
