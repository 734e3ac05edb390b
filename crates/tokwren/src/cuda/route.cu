// Groups slots by expert, in one block: a stable counting sort in which each warp takes a run of the slots. With up to
// 32 tokens it does the router's top-k as well, a warp to a token, and an expert's tokens are then the bits of a word.
#include "groups.cuh"
#include "rank.cuh"

struct Args {
  Tensor<const Logit> logits;
  Tensor<int, 2> ids;  // written, with the weights, if there are logits
  Tensor<float, 2> weights;
  Groups* groups;
  int* slots;
  int tokens, group_size;
  int list_strays;  // slots whose ids are out of range get groups too
};

constexpr int THREADS = 32 * WARPS, BINS = EXPERTS + 1, OWN_BINS = ceil_div(BINS, THREADS);

// Lists an expert's groups from `index` on. They are equal in size, which pads them least.
INLINE void list_groups(const Args& args, int index, int groups, int expert, int first, int slots) {
  for (; groups > 0; groups--) {
    int size = ceil_div(slots, groups);
    args.groups->list[index++] = {expert, first, size};
    first += size, slots -= size;
  }
}

#if FROM_LOGITS

KERNEL(route, THREADS) {
  constexpr int OWN = ceil_div(EXPERTS, 32);
  __shared__ u32 tokens_of[32 * OWN];
  for (int expert = threadIdx.x; expert < 32 * OWN; expert += THREADS) tokens_of[expert] = 0;
  __syncthreads();
  await_inputs();
  int token = warp();
  bool has_slot = token < args.tokens && lane() < SLOTS;
  Choice choice = warp_top_k<OWN>(args.logits.at(min(token, args.tokens - 1)), EXPERTS, SLOTS, 1, true);
  if (has_slot) {
    atomicOr(&tokens_of[choice.id], 1u << token);
    args.ids(token, lane()) = choice.id, args.weights(token, lane()) = choice.probability;
  }
  __syncthreads();

  // Every warp finds where each expert's slots begin, and the first also where its groups do.
  int slots_before = 0, groups_before = 0;
  _Pragma("unroll 4") for (int round = 0; round < OWN; round++) {
    u32 tokens = tokens_of[32 * round + lane()];
    int size = __popc(tokens), end = slots_before + warp_scan(size);
    int place = __shfl_sync(ALL_LANES, end - __popc(tokens >> token), choice.id);
    if (has_slot && choice.id / 32 == round) args.slots[place] = token * SLOT_STRIDE + lane();
    slots_before = __shfl_sync(ALL_LANES, end, 31);
    if (token > 0) continue;
    int groups = ceil_div(size, args.group_size), last = groups_before + warp_scan(groups);
    list_groups(args, last - groups, groups, 32 * round + lane(), end - size, size);
    groups_before = __shfl_sync(ALL_LANES, last, 31);
  }
  if (threadIdx.x == 0) args.groups->count = groups_before;
}

#else

// A slot as it is listed, and its expert: EXPERTS if the id is out of range, and BINS past the last slot.
struct Routed {
  u32 listed, bin;

  INLINE Routed() {}
  INLINE Routed(const Args& args, u32 flat, u32 end) {
    u32 token = flat / SLOTS, slot = flat % SLOTS;
    listed = token * SLOT_STRIDE + slot;
    bin = flat >= end ? BINS : min(u32(args.ids(token, slot)), u32(EXPERTS));
  }
};

INLINE int lanes_before(u32 lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// Up to 32 slots need no counts: each lane finds the others that have its expert.
INLINE void group_in_warp(const Args& args, Routed own) {
  u32 peers = __match_any_sync(ALL_LANES, own.bin);
  int size = __popc(peers), ahead = lanes_before(peers), end = warp_scan(ahead == 0 ? size : 0);
  int place = __shfl_sync(ALL_LANES, end, __ffs(peers) - 1) - size + ahead;
  bool leads = own.bin < EXPERTS + args.list_strays && (ahead == 0 || ahead % args.group_size == 0);
  u32 leaders = __ballot_sync(ALL_LANES, leads);
  if (leads) args.groups->list[lanes_before(leaders)] = {int(own.bin), place, min(size - ahead, args.group_size)};
  if (own.bin < BINS) args.slots[place] = own.listed;
  if (lane() == 0) args.groups->count = __popc(leaders);
}

KERNEL(route, THREADS) {
  __shared__ int places[WARPS][BINS], warp_totals[2][WARPS];
  int me = warp(), count = args.tokens * SLOTS, run = round_up(ceil_div(count, WARPS), 32);
  int begin = min(me * run, count), end = min(begin + run, count);
  for (int bin = lane(); bin < BINS; bin += 32) places[me][bin] = 0;
  __syncwarp();
  await_inputs();

  if (count <= 32) {
    if (me == 0) group_in_warp(args, Routed(args, lane(), count));
    return;
  }

  // Calls use(listed slot, place) for this warp's slots in order, where places count up within a bin.
  auto deal = [&](auto use) {
    constexpr int BATCH = 4;
    for (int first = begin; first < end; first += 32 * BATCH) {
      Routed batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) batch[i] = Routed(args, first + 32 * i + lane(), end);
      UNROLL for (int i = 0; i < BATCH && first + 32 * i < end; i++) {
        auto [listed, bin] = batch[i];
        u32 peers = __match_any_sync(ALL_LANES, bin);
        int ahead = lanes_before(peers), place = bin < BINS ? places[me][bin] + ahead : 0;
        __syncwarp();
        if (bin < BINS) use(listed, place);
        if (bin < BINS && ahead == 0) places[me][bin] = place + __popc(peers);
        __syncwarp();
      }
    }
  };
  deal([](int, int) {});
  __syncthreads();

  // Each thread takes some bins, and a scan over the block tells where their slots and their groups begin.
  int sizes[OWN_BINS] = {}, own[2] = {}, before[2];
  auto groups_in = [&](int i) {
    return threadIdx.x * OWN_BINS + i < EXPERTS || args.list_strays ? ceil_div(sizes[i], args.group_size) : 0;
  };
  UNROLL for (int i = 0; i < OWN_BINS && threadIdx.x * OWN_BINS + i < BINS; i++) {
    UNROLL for (auto& counts : places) sizes[i] += counts[threadIdx.x * OWN_BINS + i];
    own[0] += sizes[i], own[1] += groups_in(i);
  }
  UNROLL for (int j = 0; j < 2; j++) {
    before[j] = warp_scan(own[j]) - own[j];
    if (lane() == 31) warp_totals[j][me] = before[j] + own[j];
  }
  __syncthreads();
  UNROLL for (int j = 0; j < 2; j++) before[j] +=
      __reduce_add_sync(ALL_LANES, lane() < me ? warp_totals[j][lane()] : 0);
  UNROLL for (int i = 0; i < OWN_BINS && threadIdx.x * OWN_BINS + i < BINS; i++) {
    int bin = threadIdx.x * OWN_BINS + i;
    list_groups(args, before[1], groups_in(i), bin, before[0], sizes[i]);
    before[1] += groups_in(i);
    UNROLL for (auto& counts : places) {
      int size = counts[bin];
      counts[bin] = before[0], before[0] += size;
    }
  }
  if (threadIdx.x == THREADS - 1) args.groups->count = before[1];
  __syncthreads();
  deal([&](int listed, int place) { args.slots[place] = listed; });
}

#endif
