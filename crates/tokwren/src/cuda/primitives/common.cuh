// The primitives that every kernel uses.
#pragma once
#include "primitives/kernel.cuh"
#include "primitives/maths.cuh"
#include "primitives/prefetch.cuh"
#include "primitives/tensor.cuh"
#include "primitives/vector.cuh"
#include "primitives/warp.cuh"
