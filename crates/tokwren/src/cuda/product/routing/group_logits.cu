// Routes up to 32 tokens and groups their slots, in one block. A warp takes a token, and a lane one of its slots. An
// expert's tokens are the bits of a word, which need no sort.
#include "product/routing/groups.cuh"
#include "product/routing/router.cuh"

constexpr int EXPERTS = launcher::EXPERTS;
constexpr int TOP_K = launcher::TOP_K;  // slots per token
constexpr int WARPS = launcher::WARPS;  // at least the tokens

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int PADDED_EXPERTS = LANE_EXPERTS * WARP_LANES;

struct Args {
  Router router;
  Tensor<int, 2> ids;        // [tokens][TOP_K]
  Tensor<float, 2> weights;  // the same
  Lists lists;
  int tokens;
  int group_size;  // at most
};

// Every warp finds where each expert's slots begin, 32 experts a round, and the first also where its groups do.
INLINE void list(const Args& args, const u32 (&tokens_of)[PADDED_EXPERTS], int token, bool has_slot, int own_expert) {
  int slots_before = 0;
  int groups_before = 0;
  UNROLL_BY(4) for (int round = 0; round < LANE_EXPERTS; round++) {
    int expert = round * WARP_LANES + lane();
    u32 tokens = tokens_of[expert];
    int slots = __popc(tokens);
    int end = slots_before + warp_scan(slots);
    int from_token_on = __popc(tokens >> token);
    int place = from_lane(own_expert, end - from_token_on);
    if (has_slot && own_expert / WARP_LANES == round) args.lists.add_slot(place, token, lane(), TOP_K);
    slots_before = from_lane(LAST_LANE, end);
    if (token > 0) continue;

    int groups = ceil_div(slots, args.group_size);
    int groups_end = groups_before + warp_scan(groups);
    args.lists.add_groups(groups_end - groups, groups, {.expert = expert, .first = end - slots, .count = slots});
    groups_before = from_lane(LAST_LANE, groups_end);
  }
  if (threadIdx.x == 0) args.lists.groups->count = groups_before;
}

KERNEL(group_logits, THREADS) {
  __shared__ u32 tokens_of[PADDED_EXPERTS];
  for (int expert = threadIdx.x; expert < PADDED_EXPERTS; expert += THREADS) tokens_of[expert] = 0;
  __syncthreads();
  await_inputs();

  int token = warp();
  bool has_slot = token < args.tokens && lane() < TOP_K;
  Choice choice = args.router.route(min(token, args.tokens - 1), EXPERTS, TOP_K);
  if (has_slot) {
    atomicOr(&tokens_of[choice.id], 1u << token);
    args.ids(token, lane()) = choice.id;
    args.weights(token, lane()) = choice.probability;
  }
  __syncthreads();
  list(args, tokens_of, token, has_slot, choice.id);
}
