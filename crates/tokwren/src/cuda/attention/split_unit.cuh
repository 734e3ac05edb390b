// Merging a unit whose keys were split into parts, in a kernel after the one that left their partials. A block stands
// for one part, and finishes an equal share of the unit's fours. So it reads about one partial's worth.
#pragma once
#include "attention/four.cuh"

struct SplitUnit {
  Sequence sequence;
  int kv_head;
  int first_row;
  int rows;
  int parts;

  // Takes partial(0) to partial(parts - 1), in a fixed order. The block's THREADS all call this.
  template <int THREADS, class PartialAt>
  INLINE void finish_share(const Args& args, int own_part, PartialAt partial) const {
    int fours = rows * ROW_FOURS;
    int share = round_up(ceil_div(fours, parts), SECTOR_FOURS);
    int begin = own_part * share;
    int end = min(begin + share, fours);
    int way_bits = bits_of_ways();
    int ways = 1 << way_bits;
    int warp_fours = WARP_LANES >> way_bits;
    int way = lane() * ways / WARP_LANES;

    ROLLED for (int first = begin + own_warp() * warp_fours; first < end; first += THREADS >> way_bits) {
      int wanted = first + (lane() & (warp_fours - 1));
      u32 number = min(wanted, end - 1);
      int row = number / ROW_FOURS;
      int dimension = number % ROW_FOURS * 4;
      Destination destination(args, sequence, kv_head, first_row + row);
      int own_parts = (parts - way + ways - 1) >> way_bits;
      Four four;
      four.merge<BATCH>(row, dimension, own_parts, [&](int own) -> const auto& { return partial(own * ways + way); });
      for (int bit = warp_fours; bit < WARP_LANES; bit *= 2) four.merge_across(bit);
      if (way == 0 && wanted < end) four.write(args, destination, dimension);
    }
  }

 private:
  // The partials that a thread has in flight.
  static constexpr int BATCH = 8;
  static constexpr int SECTOR_FOURS = SECTOR_BYTES / sizeof(float4);

  // With many parts, a four has several lanes, which take those in turn. This is the logarithm of their number.
  INLINE int bits_of_ways() const {
    int bits = 0;
    while (BATCH << bits < parts && WARP_LANES >> bits > SECTOR_FOURS) bits++;
    return bits;
  }
};
