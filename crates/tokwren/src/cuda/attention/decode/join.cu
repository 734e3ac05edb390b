// Merges the units that `attend.cu` has split over many blocks. It has the same grid, and each block finds the same
// portions. It does so before its wait: the kernel before has waited for the lengths, and does not change them.
#include "attention/decode/partial.cuh"
#include "attention/split_unit.cuh"

constexpr int THREADS = launcher::THREADS;

INLINE void join(const Args& args) {
  Walk walk{.guessing = false};
  for_each_portion(args, walk, [&](const Units& units, const Unit& unit, const Portion& portion) {
    if (portion.blocks == 1) return true;
    SplitUnit split{units.sequence, unit.kv_head, unit.first_row, unit.rows, portion.blocks};
    auto of_part = [&](int part) -> const Partial& { return Partial::of_part(args, portion, part); };
    await_inputs();
    split.finish_share<THREADS>(args, portion.part(), of_part);
    return true;
  });
}

KERNEL(attention_decode_join, THREADS) {
  // This kernel is too short to hide the start of the next.
  release_successor();
  if constexpr (LONE) {
    join(simplified(args));
  } else {
    join(args);
  }
  await_inputs();
}
