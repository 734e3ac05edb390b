// The keys and the pages that an item looks at.
#pragma once
#include "attention/tile.cuh"
#include "attention/wide/schedule.cuh"

// An even part, in whole tiles, of the keys that an item's rows see. The whole warp calls this.
INLINE Keys keys_of(const Args& args, const Sequence& sequence, const Item& item) {
  int end_query = ceil_div(item.first_row + item.rows, RATIO);
  TileSource all{.keys = sequence.visible<WARP_LANES>(args, item.first_row / RATIO, end_query)};
  u32 even = u32(all.tiles()) / item.parts;
  u32 left_over = u32(all.tiles()) % item.parts;
  auto edge = [&](u32 part) { return all.first_key() + int(part * even + min(part, left_over)) * TILE_KEYS; };
  Keys own{max(edge(item.part), all.keys.begin), min(edge(item.part + 1), all.keys.end)};
  return own.empty() ? Keys{0, 0} : own;
}

// Whether this thread finds a page that the cache does not have. One spoils the whole sequence, so the parts of each
// unit look at them all between them. THREADS adjacent threads call this.
template <int THREADS>
INLINE bool finds_bad_page(const Args& args, const Sequence& sequence, const Item& item) {
  bool bad = false;
  if constexpr (PAGE > 0) {
    Keys keys = sequence.visible<WARP_LANES>(args, 0, sequence.queries);
    int first = keys.begin / PAGE + item.part * THREADS + threadIdx.x % THREADS;
    ROLLED for (int entry = first; entry < ceil_div(keys.end, PAGE); entry += item.parts * THREADS) {
      bad |= u32(args.page_table(sequence.index, entry)) >= args.pages;
    }
  }
  return bad;
}
