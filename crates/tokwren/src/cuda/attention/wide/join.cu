// Merges the partials that `attend.cu` or `latent/attend.cu` has left, in a fixed order.
//
// A strip is as much of a row as a warp holds in fours. A column of the grid takes the place of one item, and a unit's
// blocks take turns at its strips. With few parts, each warp has strips of its own. With many, the warps share the
// parts of one strip, since a single warp would wait for memory too many times.
#include "attention/wide/schedule.cuh"

constexpr int WARPS = launcher::WARPS;
constexpr int BATCH = launcher::BATCH;  // the partials that a thread has in flight

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int STRIP_DIMS = 4 * WARP_LANES;
constexpr int ROW_STRIPS = ceil_div(DIM, STRIP_DIMS);
// With more strips than this for each block, the warps have enough to do alone.
constexpr int FEW_STRIPS = 2;

// This lane's place in a strip.
struct Place {
  int row;
  int dimension;
  bool exists;  // if not, it repeats the end of the row

  INLINE Place(u32 strip) : row(strip / ROW_STRIPS) {
    int wanted = strip % ROW_STRIPS * STRIP_DIMS + 4 * lane();
    dimension = min(wanted, DIM - 4);
    exists = wanted < DIM;
  }
};

struct Unit {
  Item item;
  Sequence sequence;
  const Partial* first_part;

  INLINE int strips() const { return item.rows * ROW_STRIPS; }
  INLINE int blocks() const { return item.parts * gridDim.y; }
  INLINE int own_block() const { return item.part * gridDim.y + blockIdx.y; }

  // Of every `step`-th part from `first` on.
  INLINE Four merged(const Place& place, int first, int step) const {
    auto partial = [&](int i) -> const Partial& { return first_part[(first + i * step) * item.apart]; };
    Four four;
    four.merge<BATCH>(place.row, place.dimension, ceil_div(item.parts - first, step), partial);
    return four;
  }

  INLINE void write(const Args& args, const Place& place, const Four& four) const {
    Destination destination(args, sequence, item.kv_head, item.first_row + place.row);
    if (place.exists) four.write(args, destination, place.dimension);
  }
};

INLINE void join_few(const Args& args, const Unit& unit) {
  int first = unit.own_block() + own_warp() * unit.blocks();
  ROLLED for (int strip = first; strip < unit.strips(); strip += WARPS * unit.blocks()) {
    Place place(strip);
    unit.write(args, place, unit.merged(place, 0, 1));
  }
}

// A partial of one strip.
struct alignas(VECTOR_BYTES) Strip {
  float values[1][STRIP_DIMS];
  Statistics statistics[1];
};

INLINE void join_many(const Args& args, const Unit& unit) {
  __shared__ Strip of_warp[WARPS];
  ROLLED for (int strip = unit.own_block(); strip < unit.strips(); strip += unit.blocks()) {
    Place place(strip);
    unit.merged(place, own_warp(), WARPS).store(of_warp[own_warp()], 0, 4 * lane());
    __syncthreads();
    if (own_warp() == 0) {
      Four four;
      four.merge<WARPS>(0, 4 * lane(), WARPS, [&](int warp) -> const Strip& { return of_warp[warp]; });
      unit.write(args, place, four);
    }
    __syncthreads();
  }
}

KERNEL(attention_wide_join, THREADS) {
  // The kernel before has waited for the lengths, and does not change them.
  Item item = find_item(args);
  if (!item.is_split()) {
    await_inputs();
    return;
  }
  Unit unit{item, Sequence(args, item.sequence), Partial::of_block(args) - item.part * item.apart};
  await_inputs();
  if (item.parts <= BATCH || unit.strips() > FEW_STRIPS * unit.blocks()) {
    join_few(args, unit);
  } else {
    join_many(args, unit);
  }
}
