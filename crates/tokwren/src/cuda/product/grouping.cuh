// A product's groups of slots, wherever they come from. A dense product is one expert, whose tokens are cut into groups
// in order.
#pragma once
#include "product/call.cuh"

struct Grouping {
  int count;

  // The whole warp calls this, and `at`.
  INLINE Grouping(const Args& args) {
    if constexpr (ROUTES_ITSELF) {
      route_token(args);
    } else if constexpr (ONE_TOKEN) {
      read_ids(args);
    } else if constexpr (GROUPED) {
      count = args.routes.lists.groups->count;
    } else {
      count = ceil_div(args.tokens, args.group_size);
    }
  }

  INLINE Group at(const Args& args, int index) const {
    if constexpr (ONE_TOKEN) {
      int slot = ROUTES_ITSELF ? index : __fns(listed_slots, 0, index + 1);
      return {.expert = from_lane(slot, own_expert), .first = slot, .count = 1};
    } else if constexpr (GROUPED) {
      return args.routes.lists.groups->list[index];
    } else {
      int first = index * args.group_size;
      return {.expert = 0, .first = first, .count = min(args.group_size, args.tokens - first)};
    }
  }

 private:
  // With one token, lane i has the expert of slot i, and bit i says whether that slot is a group.
  int own_expert;
  u32 listed_slots;

  INLINE void route_token(const Args& args) {
    bool records = args.routes.chosen_ids && blockIdx.x == 0 && own_warp() == 0;
    Choice choice = args.routes.router.route(0, args.experts, args.top_k, records);
    count = args.top_k;
    own_expert = choice.id;
    if (records && lane() < count) {
      args.routes.chosen_ids[lane()] = choice.id;
      args.routes.chosen_weights[lane()] = choice.probability;
    }
  }

  INLINE void read_ids(const Args& args) {
    own_expert = expert_or_stray(args.routes.ids(min(lane(), args.top_k - 1)), args.experts);
    listed_slots = __ballot_sync(ALL_LANES, lane() < args.top_k && own_expert < args.experts + args.list_strays);
    count = __popc(listed_slots);
  }
};

// Where one member of a group has its input and output.
struct Slot {
  int token;
  int slot;

  static INLINE Slot listed_as(u32 listed) {
    return {.token = int(listed / SLOT_STRIDE), .slot = int(listed % SLOT_STRIDE)};
  }

  static INLINE Slot of(const Args& args, const Group& group, int member) {
    if constexpr (ONE_TOKEN) {
      return {.token = 0, .slot = group.first};
    } else if constexpr (GROUPED) {
      return listed_as(args.routes.lists.slots[group.first + member]);
    } else {
      return {.token = group.first + member, .slot = 0};
    }
  }

  INLINE const X* input(const Args& args) const { return args.x.at(token, slot); }
  INLINE Out* output(const Args& args) const { return args.out.at(token, slot); }
};

// Whether a group's ids are out of range.
INLINE bool is_stray(const Args& args, const Group& group) { return GROUPED && group.expert == args.experts; }
