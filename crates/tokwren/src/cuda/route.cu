// Groups slots by expert, in one block: a stable counting sort in which each warp takes a run of the slots. With few
// tokens it first does the router's top-k as well, a warp to a token, which saves a launch.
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

// A slot as it is listed, and its expert: EXPERTS if the id is out of range, and BINS past the last slot.
struct Routed {
  u32 listed, bin;

  INLINE Routed() {}
  INLINE Routed(const Args& args, const u16* chosen, u32 flat, u32 end) {
    u32 token = flat / SLOTS, slot = flat % SLOTS;
    listed = token * SLOT_STRIDE + slot;
    bin = flat >= end ? BINS : args.logits ? chosen[flat] : min(u32(args.ids(token, slot)), u32(EXPERTS));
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
  __shared__ u16 chosen[FUSED_TOKENS * SLOTS];
  int me = warp(), count = args.tokens * SLOTS, run = round_up(ceil_div(count, WARPS), 32);
  int begin = min(me * run, count), end = min(begin + run, count);
  for (int bin = lane(); bin < BINS; bin += 32) places[me][bin] = 0;
  await_inputs();

  for (int token = me; args.logits && token < args.tokens; token += WARPS) {
    Choice choice = warp_top_k<ceil_div(EXPERTS, 32)>(args.logits.at(token), EXPERTS, SLOTS, 1, true);
    if (lane() >= SLOTS) continue;
    chosen[token * SLOTS + lane()] = args.ids(token, lane()) = choice.id;
    args.weights(token, lane()) = choice.probability;
  }
  __syncthreads();

  if (count <= 32) {
    if (me == 0) group_in_warp(args, Routed(args, chosen, lane(), count));
    return;
  }

  // Calls use(listed slot, place) for this warp's slots in order, where places count up within a bin.
  auto deal = [&](auto use) {
    constexpr int BATCH = 4;
    for (int first = begin; first < end; first += 32 * BATCH) {
      Routed batch[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) batch[i] = Routed(args, chosen, first + 32 * i + lane(), end);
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
    int bin = threadIdx.x * OWN_BINS + i, first = before[0];
    // An expert's groups are equal in size, which pads them least.
    for (int left = sizes[i], groups = groups_in(i); groups > 0; groups--) {
      int size = ceil_div(left, groups);
      args.groups->list[before[1]++] = {bin, first, size};
      first += size, left -= size;
    }
    UNROLL for (auto& counts : places) {
      int size = counts[bin];
      counts[bin] = before[0], before[0] += size;
    }
  }
  if (threadIdx.x == THREADS - 1) args.groups->count = before[1];
  __syncthreads();
  deal([&](int listed, int place) { args.slots[place] = listed; });
}
