// Defining a kernel, and overlapping it with the one before.
#pragma once
#include "primitives/types.cuh"

// A kernel takes one struct, called Args. After its name come its threads, and optionally the blocks that an SM must
// have the registers for.
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args args)

// Waits for the kernel before this one, and then lets the next one start. So whatever a kernel does before this call
// overlaps only its predecessor, and may read anything that was complete before that began.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start even before this one's wait. Only if that reads nothing early but weights and guesses, as
// the first kernel of any op does.
INLINE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Counts one arrival, wrapping to zero after `last`, and returns the count before it. What this thread has written or
// seen is visible to those that arrive later.
INLINE u32 count_arrival(u32* counter, u32 last) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(last) : "memory");
  return earlier;
}
