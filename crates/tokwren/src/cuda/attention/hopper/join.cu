// Merges the partials that `attend.cu` has left. A block takes the place of one item at a time.
#include "attention/hopper/item.cuh"
#include "attention/split_unit.cuh"

constexpr int THREADS = launcher::THREADS;

KERNEL(attention_join, THREADS) {
  // This kernel is too short to hide the start of the next.
  release_successor();
  await_inputs();
  const Parts& parts = *Parts::of(args);
  // An item is read before the count has said that there is one, which spares a trip to memory.
  for (int ticket = blockIdx.x; ticket < MOST_PARTIALS; ticket += gridDim.x) {
    Item item = parts.items[ticket];
    if (ticket >= parts.count) return;
    const Partial* first = parts.partials + (ticket - item.part);
    SplitUnit unit{item.sequence, item.kv_head, item.first_row, item.rows(), item.parts};
    unit.finish_share<THREADS>(args, item.part, [&](int part) -> const Partial& { return first[part]; });
  }
}
