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
  int tokens, slots_per_token, group_size;
  int list_strays;  // slots whose ids are out of range get groups too
};

constexpr int THREADS = 32 * WARPS, BINS = EXPERTS + 1, OWN_BINS = ceil_div(BINS, THREADS);

KERNEL(route, THREADS) {
  __shared__ int places[WARPS][BINS], warp_totals[2][WARPS];
  __shared__ u16 routed[FUSED_SLOTS];
  int me = warp(), count = args.tokens * args.slots_per_token, run = round_up(ceil_div(count, WARPS), 32);
  int begin = min(me * run, count), end = min(begin + run, count);
  for (int bin = lane(); bin < BINS; bin += 32) places[me][bin] = 0;
  await_inputs();

  for (int token = me; args.logits && token < args.tokens; token += WARPS) {
    Choice choice = warp_top_k<ceil_div(EXPERTS, 32)>(args.logits.at(token), EXPERTS, args.slots_per_token, 1, true);
    if (lane() >= args.slots_per_token) continue;
    routed[token * args.slots_per_token + lane()] = args.ids(token, lane()) = choice.id;
    args.weights(token, lane()) = choice.probability;
  }
  __syncthreads();

  // Calls use(listed slot, place) for this warp's slots in order, where places count up within a bin.
  auto deal = [&](auto use) {
    constexpr int BATCH = 4;
    for (int first = begin; first < end; first += 32 * BATCH) {
      u32 bins[BATCH], listed[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        u32 flat = first + 32 * i + lane(), token = flat / args.slots_per_token, slot = flat % args.slots_per_token;
        bins[i] = flat >= end ? BINS : args.logits ? routed[flat] : min(u32(args.ids(token, slot)), u32(EXPERTS));
        listed[i] = token * SLOT_STRIDE + slot;
      }
      UNROLL for (int i = 0; i < BATCH && first + 32 * i < end; i++) {
        u32 peers = __match_any_sync(ALL_LANES, bins[i]);
        int ahead = __popc(peers & ((1u << lane()) - 1)), place = bins[i] < BINS ? places[me][bins[i]] + ahead : 0;
        __syncwarp();
        if (bins[i] < BINS) use(listed[i], place);
        if (bins[i] < BINS && ahead == 0) places[me][bins[i]] = place + __popc(peers);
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
  UNROLL for (int j = 0; j < 2; j++) before[j] += __reduce_add_sync(ALL_LANES, lane() < me ? warp_totals[j][lane()] : 0);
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
