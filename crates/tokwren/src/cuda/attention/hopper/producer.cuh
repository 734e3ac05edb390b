// The first warpgroup of a block. It takes items, and keeps their queries, keys and values coming.
#pragma once
#include "attention/hopper/schedule.cuh"
#include "attention/hopper/source.cuh"

constexpr int Q_COPY_BYTES = launcher::Q_COPY_BYTES;  // every query is aligned to this, up to 16

struct Maps {
  TensorMap keys;
  TensorMap values;
};

// A bad page spoils the whole sequence, so each unit looks at all that it has. The unit's parts share the search, since
// one NaN is enough, and so do the warpgroup's threads.
INLINE bool finds_bad_page(const Args& args, const Item& item, Keys keys) {
  bool bad = false;
  if constexpr (PAGE > 0) {
    int first = keys.begin / PAGE + item.part * WARPGROUP_THREADS + threadIdx.x;
    UNROLL_BY(4) for (int entry = first; entry < ceil_div(keys.end, PAGE); entry += item.parts * WARPGROUP_THREADS) {
      bad |= u32(args.page_table(item.sequence.index, entry)) >= args.pages;
    }
  }
  return __any_sync(ALL_LANES, bad);
}

struct Producer {
  const Args& args;
  const Maps& maps;
  Shared& shared;
  RingPlace of_items;
  RingPlace of_keys;
  RingPlace of_values;

  INLINE void run() {
    Schedule schedule = Schedule::choose(args);
    bool reports = blockIdx.x == 0 && threadIdx.x == 0 && Parts::of(args);
    if (reports) Parts::of(args)->count = schedule.split_items;
    int ticket = blockIdx.x;
    ROLLED while (true) {
      Item item = schedule.item(args, ticket);
      if (item.parts == 0) {
        shared.of_queries.await_empty(of_items);
        post(item);
        return;
      }
      if (item.parts > 1 && threadIdx.x == 0) Parts::of(args)->items[ticket] = item;
      produce(item);
      ticket = draw_ticket(schedule.items);
    }
  }

 private:
  // Each block starts with the item of its own number, and draws after every item. So there are as many draws as items,
  // and the counter comes round to zero.
  INLINE int draw_ticket(int items) {
    if (items <= gridDim.x) return items;
    int& ticket = shared.tickets[of_items.parity];
    if (threadIdx.x == 0) ticket = gridDim.x + atomicInc(args.merging.arrivals, items - 1);
    Meeting{.number = 1 + CONSUMERS, .threads = WARPGROUP_THREADS}.attend();
    return from_lane(0, ticket);
  }

  // Stages go in the order in which they are used: a stage's values after the next one's keys.
  INLINE void produce(const Item& item) {
    const Sequence& sequence = item.sequence;
    Keys seen = sequence.visible<WARP_LANES>(args, 0, sequence.queries);
    Stages stages(item.keys);
    // Keys that only other units see are masked, and need not be zeros. That spares cutting a tile.
    Keys copied{seen.begin, min(seen.end, round_up(item.keys.end, TILE_KEYS))};
    bool read_once = READ_ONCE && sequence.rows() <= UNIT_ROWS;
    StageSource source{sequence.index, item.kv_head, copied, CachePolicy::of(read_once)};

    Posting& posting = shared.postings[of_items.parity];
    // The search for bad pages waits until the rings are full, or until only the last values are to come.
    int searching_stage = min(STAGES, stages.count) - 1;

    int pages = source.pages(args, stages.key(0));
    int next_pages = source.pages(args, stages.key(1));
    copy_queries(item);
    post(item);
    ROLLED for (int stage = -1; stage < stages.count; stage++) {
      int later_pages = source.pages(args, stages.key(stage + 2));
      if (stage + 1 < stages.count) copy_keys(source, stages.key(stage + 1), stage < 0 ? pages : next_pages);
      if (stage < 0) continue;
      if (stage == searching_stage) {
        bool broken = finds_bad_page(args, item, seen) || sequence.overlong;
        if (lane() == 0) posting.broken[own_warp()] = broken;
      }
      copy_values(source, stages.key(stage), pages);
      pages = next_pages;
      next_pages = later_pages;
    }
  }

  INLINE void copy_keys(const StageSource& source, int first_key, int pages) {
    Handover& handover = shared.of_keys[of_keys.stage];
    handover.await_empty(of_keys);
    source.copy(args, Half<KEY_CHUNK>{args.k, maps.keys}, shared.keys[of_keys.stage], handover.full, first_key, pages);
    of_keys.advance(STAGES);
  }

  INLINE void copy_values(const StageSource& source, int first_key, int pages) {
    Handover& handover = shared.of_values[of_values.stage];
    handover.await_empty(of_values);
    source.copy(args, Half<DIM>{args.v, maps.values}, shared.values[of_values.stage], handover.full, first_key, pages);
    of_values.advance(STAGES);
  }

  // Rows past the last are zeros, and are never written.
  INLINE void copy_queries(const Item& item) {
    constexpr int PIECE_DIMS = Q_COPY_BYTES / sizeof(Q);
    constexpr int ROW_PIECES = WIDE_DIM / PIECE_DIMS;
    const Q* first = args.q.at(item.sequence.first_token, item.kv_head * RATIO);
    shared.of_queries.await_empty(of_items);
    UNROLL_BY(2) for (u32 piece = threadIdx.x; piece < UNIT_ROWS * ROW_PIECES; piece += WARPGROUP_THREADS) {
      u32 row = piece / ROW_PIECES;
      u32 dimension = piece % ROW_PIECES * PIECE_DIMS;
      u32 index = item.first_row + row;
      const Q* from = first + index / RATIO * args.q.stride[0] + index % RATIO * args.q.stride[1] + dimension;
      bool wanted = row < item.rows() && dimension < DIM;
      copy_async<Q_COPY_BYTES>(shared.queries.at(row, dimension), from, wanted ? Q_COPY_BYTES : 0);
    }
  }

  // The consumers get the item once its queries have landed.
  INLINE void post(const Item& item) {
    if (threadIdx.x == 0) shared.postings[of_items.parity].item = item;
    shared.of_queries.full.arrive_after_copies();
    shared.of_queries.full.arrive_as_warp();
    of_items.advance(1);
  }
};
