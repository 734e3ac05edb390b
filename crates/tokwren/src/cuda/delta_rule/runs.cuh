// A call's runs of tokens: each sequence, and with offsets the padding before the first and after the last. Offsets and
// slots are checked here, so that no value of them leads out of bounds.
#pragma once
#include "primitives/common.cuh"

constexpr int NO_SLOT = -1;

struct Run {
  int first;  // of its tokens
  int end;
  int slot;    // where its state goes. With none, it gives zeros
  int source;  // where that comes from. With none, it starts from zeros

  bool operator==(const Run&) const = default;
};

struct Runs {
  Tensor<const int> slots;    // [sequences]
  Tensor<const int> sources;  // the same
  Tensor<const int> offsets;  // [sequences + 1], optional
  Tensor<const int> copies;   // [tokens], optional
  int tokens;
  int sequences;
  int tokens_each;  // of the sequences, if there are no offsets
  int pool;         // the slots that there are

  INLINE int checked(int slot) const { return u32(slot) < pool ? slot : NO_SLOT; }

  // Every load is issued before any is used.
  INLINE Run at(int index) const {
    bool is_padding = index >= sequences;
    int slot = is_padding ? NO_SLOT : slots(u32(index));
    int source = is_padding ? NO_SLOT : sources(u32(index));
    int first = u32(index) * tokens_each;
    int end = u32(first) + tokens_each;
    if (offsets) {
      first = offsets(u32(min(index, sequences)));
      end = offsets(u32(is_padding ? 0 : index + 1));
      first = index == sequences ? 0 : clamp(first, 0, tokens);
      end = index > sequences ? tokens : clamp(end, first, tokens);
    }
    return {first, end, checked(slot), checked(source)};
  }

  // Where a copy of the state after a token goes.
  INLINE int copy_after(int token) const { return copies ? checked(copies(token)) : NO_SLOT; }
};
