// The items of a call, in the order in which blocks take them. Every producer warp works this out for itself, from the
// lengths on the device, and the whole warp calls all of it.
#pragma once
#include "attention/hopper/ring.cuh"

// What a sequence's units weigh, in stages. It is an estimate, which only decides how they are split.
struct Load {
  int units = 0;  // none, for a sequence that is decoded
  int longest;
  float mean;

  INLINE Load(const Args& args, int index) {
    Sequence sequence(args, index);
    if (sequence.queries > args.most_queries) units = ceil_div(sequence.rows(), UNIT_ROWS) * args.kv_heads;
    int last_sees = max(sequence.length - sequence.start, 0);
    int first_sees = max(last_sees - sequence.queries, 0);
    if (args.window) {
      last_sees = min(last_sees, args.window);
      first_sees = min(first_sees, args.window);
    }
    longest = max(ceil_div(last_sees, STAGE_KEYS), 1);
    mean = longest - (last_sees - first_sees) * (0.5f / STAGE_KEYS);
  }

  // Of each unit, if a part may have so many stages.
  INLINE int parts(int most_stages) const { return ceil_div(longest, most_stages); }

  INLINE Load in_lane(int source) const {
    Load theirs = *this;
    theirs.units = from_lane(source, units);
    theirs.longest = from_lane(source, longest);
    theirs.mean = from_lane(source, mean);
    return theirs;
  }
};

// Calls use(load) in every lane, for each sequence that has units.
template <class Use>
INLINE void for_each_load(const Args& args, Use use) {
  ROLLED for (int first = 0; first < args.sequences; first += WARP_LANES) {
    Load own(args, min(first + lane(), args.sequences - 1));
    u32 pending = __ballot_sync(ALL_LANES, first + lane() < args.sequences && own.units > 0);
    ROLLED for (; pending; pending &= pending - 1) use(own.in_lane(__ffs(pending) - 1));
  }
}

// The items of split sequences come first. Within a band of heads, the last rows do, since they see the most keys.
struct Schedule {
  int most_stages;  // of an item
  int split_items = 0;
  int items = 0;
  float stages = 0;  // in all

  // Each lane costs one limit on an item's stages, and the cheapest wins.
  static INLINE Schedule choose(const Args& args) {
    if (!Parts::of(args)) return Schedule(args, LARGEST_INT);
    Schedule own(args, own_limit(args));
    float cost = own.split_items <= MOST_PARTIALS ? own.cost() : INFINITY;
    float least = -warp_max(-cost);
    return own.in_lane(__ffs(__ballot_sync(ALL_LANES, cost == least)) - 1);
  }

  INLINE Item item(const Args& args, int ticket) const {
    bool split = ticket < split_items;
    int place = split ? ticket : ticket - split_items;
    int before = 0;
    int index = args.sequences == 1 ? 0 : find_sequence(args, place, before, [&](int i) {
      Load load(args, i);
      int parts = load.parts(most_stages);
      return (parts > 1) == split ? load.units * parts : 0;
    });
    index = min(index, args.sequences - 1);
    Item item{.sequence = Sequence(args, index), .ticket = ticket};
    if (ticket >= items) return item;

    item.parts = Load(args, index).parts(most_stages);
    u32 unit = u32(place - before) / item.parts;
    item.part = place - before - unit * item.parts;
    place_unit(args, unit, item);
    int end_query = ceil_div(item.first_row + item.rows(), RATIO);
    item.keys = item.sequence.visible<WARP_LANES>(args, item.first_row / RATIO, end_query);
    if (split) item.keys = part_of(item.keys, item.part, item.parts);
    return item;
  }

 private:
  INLINE Schedule(const Args& args, int most_stages) : most_stages(most_stages) {
    for_each_load(args, [&](const Load& load) {
      int parts = load.parts(most_stages);
      items += load.units * parts;
      if (parts > 1) split_items += load.units * parts;
      stages += load.units * load.mean;
    });
  }

  // Half of the lanes cut the longest unit into 1 to 16 parts. The others cut it so as to fill 1 to 16 sixteenths of
  // the blocks.
  static INLINE int own_limit(const Args& args) {
    constexpr int CHOICES = WARP_LANES / 2;
    int longest = 1;
    float total = 0;
    for_each_load(args, [&](const Load& load) {
      longest = max(longest, load.longest);
      total += float(load.units) * load.longest;
    });
    int choice = lane() % CHOICES + 1;
    int filling = __fdividef(float(gridDim.x * choice) * longest, CHOICES * fmaxf(total, 1)) + 0.01f;
    return ceil_div(longest, lane() < CHOICES ? choice : max(filling, 1));
  }

  // About how long the call would take, in stages.
  INLINE float cost() const {
    constexpr float TO_START_AN_ITEM = 1;
    constexpr float TO_LEAVE_A_PARTIAL = 1;
    constexpr float TO_JOIN = 1.5f;
    float work = stages + items * TO_START_AN_ITEM + split_items * TO_LEAVE_A_PARTIAL;
    float in_waves = ceil_div(items, gridDim.x) * __fdividef(work, max(items, 1));
    return fmaxf(in_waves, most_stages + TO_START_AN_ITEM) + (split_items > 0 ? TO_JOIN : 0);
  }

  INLINE Schedule in_lane(int source) const {
    Schedule theirs = *this;
    theirs.most_stages = from_lane(source, most_stages);
    theirs.split_items = from_lane(source, split_items);
    theirs.items = from_lane(source, items);
    return theirs;
  }

  // Sets the head and rows of a sequence's unit. Heads go a band at a time, so that the units which run together find
  // their keys in L2. A band fills the card a few times, or its large units would end long after its small ones.
  static INLINE void place_unit(const Args& args, u32 unit, Item& item) {
    constexpr int BAND_WAVES = 2;
    u32 head_units = ceil_div(item.sequence.rows(), UNIT_ROWS);
    u32 band_units = BAND_WAVES * gridDim.x;
    u32 first_head = 0;
    u32 heads = args.kv_heads;
    if (heads * head_units > 2 * band_units) {
      u32 band_heads = band_units / head_units + 1;
      // The first band also takes the heads that are left over.
      u32 left_over = heads % band_heads;
      u32 band = max(int(unit / head_units - left_over), 0) / band_heads;
      first_head = band == 0 ? 0 : left_over + band * band_heads;
      heads = band == 0 ? left_over + band_heads : band_heads;
    }
    u32 in_band = unit - first_head * head_units;
    u32 from_last = in_band / heads;
    item.kv_head = first_head + in_band - from_last * heads;
    item.first_row = (head_units - 1 - from_last) * UNIT_ROWS;
  }

  // Parts are whole stages, and the last ones may be empty.
  static INLINE Keys part_of(Keys keys, int part, int parts) {
    Stages all(keys);
    int each = ceil_div(all.count, parts);
    int first = min(part * each, all.count);
    int end = min(first + each, all.count);
    Keys own{max(keys.begin, all.key(first)), min(keys.end, all.key(end))};
    return own.empty() ? Keys{0, 0} : own;
  }
};
