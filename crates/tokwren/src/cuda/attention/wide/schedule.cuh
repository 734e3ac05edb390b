// Which item a block has. Every block works that out from the lengths on the device.
//
// A share is all the call's tiles divided by `args.most_parts`, and a unit has a part for each whole share in it,
// unless fewer parts would be short already. So only long units are split, and their parts together are never more than
// `args.most_parts`. Those parts go to the first blocks.
#pragma once
#include "attention/wide/item.cuh"

constexpr int KEYS_PER_TILE = launcher::KEYS_PER_TILE;  // as in tile.cuh, which the join does without
constexpr int SHORT_PART = launcher::SHORT_PART;        // in tiles: a part of no more is not worth cutting in two

// A sequence's units, which are weighed as if each saw all the keys that any might.
struct Units {
  int rows;  // for each KV head
  int count;
  int tiles;

  INLINE Units(const Args& args, const Sequence& sequence) {
    rows = sequence.rows();
    count = args.kv_heads * ceil_div(rows, ROWS);
    int keys = max(sequence.length - sequence.start, 0);
    if (args.window && args.window < keys) keys = min(keys, args.window + sequence.queries);
    tiles = ceil_div(keys, KEYS_PER_TILE);
  }

  // Of each unit, if it may have this many.
  INLINE int parts_up_to(int most) const { return max(min(most, ceil_div(tiles, SHORT_PART)), 1); }
  INLINE int parts(int share) const { return parts_up_to(u32(tiles) / share); }
};

// The whole warp calls this.
INLINE int find_share(const Args& args, auto sequence_at) {
  if (args.most_parts == 0) return LARGEST_INT;
  // Wrong offsets could give every sequence all the tokens, which even 64 bits might not count.
  constexpr u64 MOST_TILES = 1ull << 46;
  u64 tiles = 0;
  ROLLED for (int index = lane(); index < args.sequences; index += WARP_LANES) {
    Units units(args, sequence_at(index));
    tiles = min(tiles + u64(units.count) * units.tiles, MOST_TILES);
  }
  u64 share = (warp_sum(tiles) + args.most_parts - 1) / args.most_parts;
  return max(int(min(share, u64(LARGEST_INT))), 1);
}

// A sequence's items are [part][unit in a KV head][kv_head], so that those which read the same keys run together. Its
// last rows see the most keys, so their units come first.
INLINE Item item_of(const Args& args, int sequence, const Units& units, int parts, u32 number) {
  if (number >= units.count * parts) return {};
  int unit = units.count - 1 - number % units.count;
  int first_row = u32(unit) / args.kv_heads * ROWS;
  return {.sequence = sequence,
          .kv_head = int(u32(unit) % args.kv_heads),
          .first_row = first_row,
          .rows = min(ROWS, units.rows - first_row),
          .part = int(number / units.count),
          .parts = parts,
          .apart = units.count};
}

// Among the sequences sequence_at(0), sequence_at(1) and so on. The whole warp calls this.
INLINE Item find_item(const Args& args, auto sequence_at) {
  // One sequence needs no search.
  if (args.sequences == 1) {
    Units units(args, sequence_at(0));
    return item_of(args, 0, units, units.parts_up_to(u32(args.most_parts) / max(units.count, 1)), blockIdx.x);
  }

  int share = find_share(args, sequence_at);
  auto split_items = [&](int index) {
    Units units(args, sequence_at(index));
    return units.parts(share) > 1 ? units.count * units.parts(share) : 0;
  };
  auto whole_items = [&](int index) {
    Units units(args, sequence_at(index));
    return units.parts(share) > 1 ? 0 : units.count;
  };

  int place = blockIdx.x;
  int before;
  int sequence = find_sequence(args, place, before, split_items);
  if (sequence == args.sequences) {
    place -= before;
    sequence = find_sequence(args, place, before, whole_items);
  }
  if (sequence == args.sequences) return {};
  Units units(args, sequence_at(sequence));
  return item_of(args, sequence, units, units.parts(share), place - before);
}

// The same, from the lengths in memory.
INLINE Item find_item(const Args& args) {
  return find_item(args, [&](int index) { return Sequence(args, index); });
}
