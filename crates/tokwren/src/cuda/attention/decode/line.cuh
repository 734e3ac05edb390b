// The line of work that the blocks share: all units end to end, each weighed by its tiles of keys. A
// unit is some rows of one sequence and KV head.
#pragma once
#include "attention/tile.cuh"
#include "primitives/cluster.cuh"

constexpr int ROWS = launcher::ROWS;   // the most in a unit: 8, 16 or 32
constexpr bool LONE = launcher::LONE;  // there is one sequence, with no offsets, start or positions
static_assert(LONE || CLUSTER == 1);

// The same arguments, with what is known of a lone sequence spelt out for the compiler.
INLINE Args simplified(Args args) {
  args.sequences = 1;
  args.query_offsets.data = nullptr;
  args.starts.data = nullptr;
  args.query_positions.data = nullptr;
  return args;
}

// A sequence's units, which are all alike.
struct Units {
  Sequence sequence;
  Keys keys = {};
  int count = 0;
  int tiles;   // of each
  int weight;  // of each, on the line

  INLINE Units(const Args& args, int index) : sequence(args, index) {
    if (LONE || (sequence.queries > 0 && sequence.queries <= args.most_queries)) {
      count = args.kv_heads * ceil_div(sequence.rows(), ROWS);
      keys = sequence.visible(args, 0, sequence.queries);
    }
    tiles = TileSource{.keys = keys}.tiles();
    weight = max(tiles + args.sharing.unit_cost, 1);
    // Whole multiples of the splits make equal sequences divide exactly at the edges of blocks.
    if (args.sharing.splits > 1) weight = round_up(weight, args.sharing.splits);
  }

  INLINE int size() const { return count * weight; }
};

// The length of the line, and of its part before one sequence.
struct Line {
  int total;
  int before;

  // The whole warp calls this.
  static INLINE Line measure(const Args& args, int sequence) {
    int total = 0;
    int before = 0;
    ROLLED for (int index = lane(); index < args.sequences; index += WARP_LANES) {
      int size = Units(args, index).size();
      total += size;
      before += index < sequence ? size : 0;
    }
    return {__reduce_add_sync(ALL_LANES, total), __reduce_add_sync(ALL_LANES, before)};
  }
};

// This block's share of the line, and how far along it is.
struct Walk {
  int total;
  int share;
  int place;      // of the current sequence
  bool guessing;  // all this was read before the inputs were ready, and has not been checked

  // Whether the current sequence is really what it seemed to be, and where.
  INLINE bool holds(const Args& args, const Units& units) const {
    Units now(args, units.sequence.index);
    if constexpr (LONE) return now.sequence == units.sequence;
    Line line = args.sequences == 1 ? Line{now.size(), 0} : Line::measure(args, units.sequence.index);
    return line.total == total && line.before == place && now.sequence == units.sequence && now.keys == units.keys;
  }
};

// A lone sequence's grid has a row for each unit. Any other has one row.
INLINE int own_block() { return LONE ? blockIdx.y * gridDim.x + blockIdx.x : blockIdx.x; }

// One of a sequence's units. They are numbered by their rows, and then by KV head.
struct Unit {
  int kv_head;
  int first_row;
  int rows;

  INLINE Unit(const Args& args, const Units& units, int number) {
    // Most sequences have one in each head, and are spared the division.
    int in_head = number < args.kv_heads ? 0 : u32(number) / args.kv_heads;
    kv_head = number - in_head * args.kv_heads;
    first_row = in_head * ROWS;
    rows = min(ROWS, units.sequence.rows() - first_row);
  }
};

// This block's part of one unit.
struct Portion {
  int begin;  // tiles
  int end;
  int first_block;  // of those that share the unit
  int blocks;

  // This block's place among those.
  INLINE int part() const { return own_block() - first_block; }

  // Whether there is one, if the blocks in a row of the grid share the unit. Those of a cluster all take it whole.
  INLINE bool find_in_row(const Args& args, const Units& units) {
    if constexpr (CLUSTER > 1) {
      *this = {.begin = 0, .end = units.tiles};
      return true;
    }
    int share = units.tiles;
    blocks = 1;
    if (units.tiles > args.sharing.unsplit && args.sharing.splits > 1) {
      share = ceil_div(units.tiles, args.sharing.splits);
      blocks = ceil_div(units.tiles, share);
    }
    first_block = own_block() - blockIdx.x;
    begin = blockIdx.x * share;
    end = min(begin + share, units.tiles);
    return blockIdx.x < blocks;
  }

  // Whether there is one. A short unit goes whole to the block in whose share it starts.
  INLINE bool find(const Args& args, const Walk& walk, const Units& units, int unit) {
    int place = walk.place + unit * units.weight;
    int offset = blockIdx.x * walk.share - place;
    first_block = blockIdx.x;
    blocks = 1;
    begin = max(offset, 0);
    end = min(offset + walk.share, units.tiles);
    if (units.tiles <= args.sharing.unsplit) {
      if (offset > 0) return false;
      end = units.tiles;
    } else if (begin >= end) {
      return false;
    } else if (begin > 0 || end < units.tiles) {
      first_block = u32(place) / walk.share;
      int last_block = u32(place + units.tiles - 1) / walk.share;
      blocks = last_block - first_block + 1;
    }
    return true;
  }
};

// Calls use(units, unit, portion) for each portion of this block's share, and stops if that returns false. It also
// stops if a guess is still unchecked after the first sequence. The whole warp calls this.
template <class Use>
INLINE bool for_each_portion(const Args& args, Walk& walk, Use use) {
  Portion portion;
  if constexpr (LONE) {
    Units units(args, 0);
    if (!portion.find_in_row(args, units)) return true;
    return use(units, Unit(args, units, blockIdx.y), portion);
  }
  walk.total = Line::measure(args, 0).total;
  walk.share = ceil_div(walk.total, gridDim.x);
  int begin = blockIdx.x * walk.share;
  int end = begin + walk.share;
  auto size_of = [&](int index) { return Units(args, index).size(); };
  // This also moves walk.place to where that sequence starts on the line.
  int sequence = args.sequences == 1 ? 0 : find_sequence(args, begin, walk.place, size_of);
  for (; sequence < args.sequences && walk.place < end; sequence++) {
    Units units(args, sequence);
    int number = u32(max(begin - walk.place, 0)) / units.weight;
    for (; number < units.count && walk.place + number * units.weight < end; number++) {
      if (!portion.find(args, walk, units, number)) continue;
      if (!use(units, Unit(args, units, number), portion)) return false;
    }
    // The first portion checks a guess. If this sequence had none, the walk must not go on from unchecked lengths.
    if (walk.guessing) break;
    walk.place += units.size();
  }
  return true;
}
