// The line of work that the decode kernel's blocks share: all units end to end, each weighed by its tiles of keys. A
// unit is some rows of one sequence and KV head.
#pragma once
#include "attention/tile.cuh"

constexpr int ROWS = launcher::ROWS;   // the most in a unit: 8 or 16
constexpr bool LONE = launcher::LONE;  // there is one sequence, with no offsets, start or positions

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

// This block's part of one unit.
struct Portion {
  int begin;  // tiles
  int end;
  int first_block;  // of those that share the unit
  int blocks;

  // Whether there is one, if the blocks in a row of the grid share the unit.
  INLINE bool find_in_row(const Args& args, const Units& units) {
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
