// A block's work, and what it leaves for `join.cu`. DIM is the size of a value here, and so of an output.
#pragma once
#include "attention/four.cuh"

constexpr int ROWS = launcher::ROWS;                    // the most in a unit
constexpr int PARTIAL_BYTES = launcher::PARTIAL_BYTES;  // what the launcher takes a Partial's size to be

// One of the parts that a unit's keys are cut into. A unit is some rows of one sequence and KV head.
struct alignas(VECTOR_BYTES) Item {
  int sequence;
  int kv_head;
  int first_row;
  int rows;
  int part;
  int parts;  // zero for a block that has no item
  int apart;  // the blocks from one part of this unit to the next

  INLINE bool is_split() const { return parts > 1; }
};

// The state of a unit's rows over some of its keys.
struct alignas(VECTOR_BYTES) Partial {
  // The padding keeps a warp's stores in different banks.
  float values[ROWS][round_up(DIM, 32) + 4];
  Statistics statistics[ROWS];

  // The workspace has one for each of the first `args.most_parts` blocks, which have all the split items.
  static INLINE Partial* of_block(const Args& args) {
    return reinterpret_cast<Partial*>(args.merging.partials) + blockIdx.x;
  }
};
static_assert(sizeof(Partial) == PARTIAL_BYTES);
