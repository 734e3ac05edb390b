// Slots grouped by expert: what the route kernel writes and the product kernels read.
#pragma once
#include "common.cuh"

// A slot is listed as token * SLOT_STRIDE + its place in the token.
constexpr int SLOT_STRIDE = 32;

struct alignas(16) Group {
  int expert;  // one past the last, for slots whose ids are out of range
  int first;   // in the list of slots
  int count;
};

struct Groups {
  int count;
  Group list[1];
};
