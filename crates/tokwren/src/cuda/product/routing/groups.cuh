// Slots in groups by expert: what the grouping kernels write and the product kernels read.
#pragma once
#include "primitives/common.cuh"

// A slot is listed as token * SLOT_STRIDE + its place in the token.
constexpr int SLOT_STRIDE = 32;

// Some slots that have the same expert.
struct alignas(16) Group {
  int expert;  // one past the last, for strays: slots whose ids are out of range
  int first;   // in the list of slots
  int count;
};

struct Groups {
  int count;
  Group list[1];  // which goes on, for `count`
};

struct Lists {
  Groups* groups;
  int* slots;   // every one, strays too, with those of a group side by side
  int* places;  // [tokens][slots per token]: where each is in that list

  INLINE void add_slot(int place, int token, int slot, int slots_per_token) const {
    slots[place] = token * SLOT_STRIDE + slot;
    places[token * slots_per_token + slot] = place;
  }

  // Lists the groups of an expert's slots, from `index` on. They are equal in size, which pads them least.
  INLINE void add_groups(int index, int count, Group slots) const {
    for (; count > 0; count--) {
      int size = ceil_div(slots.count, count);
      groups->list[index] = {.expert = slots.expert, .first = slots.first, .count = size};
      index++;
      slots.first += size;
      slots.count -= size;
    }
  }
};

// An id, or one past the last expert if it is out of range.
INLINE u32 expert_or_stray(int id, int experts) { return min(u32(id), u32(experts)); }
