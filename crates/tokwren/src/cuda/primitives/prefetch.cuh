// Asking for memory that will soon be read.
#pragma once
#include "primitives/types.cuh"

// Starts a line on its way to L2. Unlike a load whose result is unused, the assembler keeps this.
INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
