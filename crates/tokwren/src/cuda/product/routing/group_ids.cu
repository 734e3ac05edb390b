// Groups slots by expert: a stable counting sort in which each warp takes a run of the slots. Counting is far cheaper
// than listing, so each block counts the other blocks' slots for itself, and none waits for another.
#include "product/routing/groups.cuh"

constexpr int EXPERTS = launcher::EXPERTS;
constexpr int TOP_K = launcher::TOP_K;  // slots per token
constexpr int WARPS = launcher::WARPS;

constexpr int THREADS = WARPS * WARP_LANES;
// There is a bin for each expert, and then one for the strays.
constexpr int BINS = EXPERTS + 1;
constexpr int OWN_BINS = ceil_div(BINS, THREADS);

struct Args {
  Tensor<const int, 2> ids;  // [tokens][TOP_K]
  Lists lists;
  int tokens;
  int group_size;   // at most
  int list_strays;  // slots whose ids are out of range get groups too
};

// For each run and bin: first how many slots it has there, and then where the next of them goes. The runs are all
// earlier blocks' slots, those of each warp, and all later blocks'.
constexpr int RUNS = WARPS + 2;
using Places = int[RUNS][BINS];

struct BinnedSlot {
  u32 number;  // by token, and then by its place in that
  u32 bin;     // BINS, past the last slot

  INLINE BinnedSlot() {}

  INLINE BinnedSlot(const Args& args, u32 number, u32 end) : number(number) {
    bin = number >= end ? BINS : expert_or_stray(args.ids(number / TOP_K, number % TOP_K), EXPERTS);
  }

  INLINE bool exists() const { return bin < BINS; }

  INLINE void list_at(const Args& args, int place) const {
    args.lists.add_slot(place, number / TOP_K, number % TOP_K, TOP_K);
  }

  // The lanes that have the same bin. A vote for each bit is far quicker than __match_any_sync.
  INLINE u32 peers() const {
    u32 peers = ALL_LANES;
    UNROLL for (u32 bit = 1; bit <= BINS; bit *= 2) {
      u32 have_bit = __ballot_sync(ALL_LANES, bin & bit);
      peers &= bin & bit ? have_bit : ~have_bit;
    }
    return peers;
  }
};

INLINE int lanes_before(u32 lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// Up to 32 slots need no counts: each lane finds its peers, which have the same expert.
INLINE void group_in_warp(const Args& args, BinnedSlot own) {
  u32 peers = own.peers();
  int size = __popc(peers);
  int ahead = lanes_before(peers);
  int end = warp_scan(ahead == 0 ? size : 0);
  int first_peer = __ffs(peers) - 1;
  int place = from_lane(first_peer, end) - size + ahead;

  bool leads_group = own.bin < EXPERTS + args.list_strays && (ahead == 0 || ahead % args.group_size == 0);
  u32 leaders = __ballot_sync(ALL_LANES, leads_group);
  if (leads_group) {
    Group group = {.expert = int(own.bin), .first = place, .count = min(size - ahead, args.group_size)};
    args.lists.groups->list[lanes_before(leaders)] = group;
  }
  if (own.exists()) own.list_at(args, place);
  if (lane() == 0) args.lists.groups->count = __popc(leaders);
}

// Calls use(slot, place) for the slots from `begin` up to `end`, counting up this warp's places as it goes.
template <class Use>
INLINE void deal(const Args& args, int (&places)[BINS], int begin, int end, Use use) {
  constexpr int BATCH = 4;
  for (int first = begin; first < end; first += BATCH * WARP_LANES) {
    BinnedSlot batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) batch[i] = BinnedSlot(args, first + i * WARP_LANES + lane(), end);
    UNROLL for (int i = 0; i < BATCH && first + i * WARP_LANES < end; i++) {
      BinnedSlot own = batch[i];
      u32 peers = own.peers();
      int ahead = lanes_before(peers);
      int place = own.exists() ? places[own.bin] + ahead : 0;
      __syncwarp();
      if (own.exists()) use(own, place);
      if (own.exists() && ahead == 0) places[own.bin] = place + __popc(peers);
      __syncwarp();
    }
  }
}

// The whole block counts the slots from `begin` up to `end`, in any order.
INLINE void count_slots(const Args& args, int (&counts)[BINS], int begin, int end) {
  constexpr int BATCH = 8;
  ROLLED for (int first = begin; first < end; first += BATCH * THREADS) {
    BinnedSlot batch[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) batch[i] = BinnedSlot(args, first + i * THREADS + threadIdx.x, end);
    UNROLL for (BinnedSlot slot : batch) {
      if (slot.exists()) atomicAdd(&counts[slot.bin], 1);
    }
  }
}

struct Tally {
  int slots;
  int groups;
};

// The sum of `own` over the threads before this one.
INLINE Tally sum_before(Tally own, int me) {
  __shared__ int warp_slots[WARPS];
  __shared__ int warp_groups[WARPS];
  auto within_warp = [&](int count, int (&totals)[WARPS]) {
    int before = warp_scan(count) - count;
    if (lane() == LAST_LANE) totals[me] = before + count;
    return before;
  };
  auto of_earlier_warps = [&](const int (&totals)[WARPS]) {
    return __reduce_add_sync(ALL_LANES, lane() < me ? totals[lane()] : 0);
  };
  Tally before = {within_warp(own.slots, warp_slots), within_warp(own.groups, warp_groups)};
  __syncthreads();
  before.slots += of_earlier_warps(warp_slots);
  before.groups += of_earlier_warps(warp_groups);
  return before;
}

// Lists the groups, and turns the counts in `places` into places. Each thread takes some adjacent bins.
INLINE void list_groups(const Args& args, Places& places, int me) {
  int sizes[OWN_BINS] = {};
  auto bin_of = [](int i) { return threadIdx.x * OWN_BINS + i; };
  auto groups_in = [&](int i) {
    bool listed = bin_of(i) < EXPERTS || args.list_strays;
    return listed ? ceil_div(sizes[i], args.group_size) : 0;
  };
  Tally own = {};
  UNROLL for (int i = 0; i < OWN_BINS && bin_of(i) < BINS; i++) {
    UNROLL for (auto& of_run : places) sizes[i] += of_run[bin_of(i)];
    own.slots += sizes[i];
    own.groups += groups_in(i);
  }

  Tally before = sum_before(own, me);
  UNROLL for (int i = 0; i < OWN_BINS && bin_of(i) < BINS; i++) {
    int bin = bin_of(i);
    Group slots = {.expert = bin, .first = before.slots, .count = sizes[i]};
    if (blockIdx.x == 0) args.lists.add_groups(before.groups, groups_in(i), slots);
    before.groups += groups_in(i);
    UNROLL for (auto& of_run : places) {
      int count = of_run[bin];
      of_run[bin] = before.slots;
      before.slots += count;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) args.lists.groups->count = before.groups;
}

KERNEL(group_ids, THREADS) {
  __shared__ Places places;
  int me = warp();
  int slots = args.tokens * TOP_K;
  int run = round_up(ceil_div(slots, gridDim.x * WARPS), WARP_LANES);
  auto start_of = [&](int warp) { return min((int(blockIdx.x) * WARPS + warp) * run, slots); };
  for (int i = threadIdx.x; i < RUNS * BINS; i += THREADS) places[i / BINS][i % BINS] = 0;
  __syncthreads();
  await_inputs();

  if (slots <= WARP_LANES) {
    if (me == 0) group_in_warp(args, BinnedSlot(args, lane(), slots));
    return;
  }
  // The first deal only counts.
  deal(args, places[1 + me], start_of(me), start_of(me + 1), [](BinnedSlot, int) {});
  count_slots(args, places[0], 0, start_of(0));
  count_slots(args, places[RUNS - 1], start_of(WARPS), slots);
  __syncthreads();
  list_groups(args, places, me);
  __syncthreads();
  deal(args, places[1 + me], start_of(me), start_of(me + 1),
       [&](BinnedSlot slot, int place) { slot.list_at(args, place); });
}
