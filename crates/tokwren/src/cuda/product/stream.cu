// A product with up to 16 slots in a group, where the time goes into reading weights.
//
// One block for each SM takes an equal share of the row tiles of all groups. For each group that it meets, it puts the
// activations in shared memory, norm included. Its warps then divide its tiles evenly, in memory order, and stream them
// through rings of their own, with no barrier on the way. A row tile belongs to the warp that starts it; a warp that
// joins one midway leaves its sums in shared memory for the owner.
#include "product/decoders/decoder.cuh"
#include "product/epilogue.cuh"
#include "product/stream_inputs.cuh"

constexpr int STAGES = launcher::STAGES;                // in a warp's ring
constexpr int STAGE_TILES = launcher::STAGE_TILES;      // that a warp copies at once
constexpr int REFILL_TILES = launcher::REFILL_TILES;    // that an SM reads in the time it takes to start another group
constexpr int FIXED_BYTES = launcher::FIXED_BYTES;      // of shared memory, but for the activations
constexpr int BLOCKS_PER_SM = launcher::BLOCKS_PER_SM;  // that must have room for their registers

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int RING_TILES = STAGES * STAGE_TILES;

// Of one row tile, for all of a group's slots.
using Sums = float[OCTETS][4];

struct Shared {
  WeightTiles<RING_TILES> rings[WARPS];
  float4 joined[WARPS][OCTETS][WARP_LANES];
  Inputs inputs;
};
static_assert(sizeof(Shared) - sizeof(Inputs::operands) == FIXED_BYTES);

// A warp's run of tiles, and how far along it is.
struct Stretch {
  int row_tile;
  int column_tile;
  int left;

  // Warp `me` takes `share` of the tiles of some row tiles.
  INLINE Stretch(int me, int share, int first_row_tile, int tiles) {
    int begin = min(me * share, tiles);
    left = min(share, tiles - begin);
    row_tile = first_row_tile + u32(begin) / COLUMN_TILES;
    column_tile = u32(begin) % COLUMN_TILES;
  }
};

// A warp's tiles on their way through shared memory.
struct Ring {
  WeightTiles<RING_TILES>& tiles;
  WeightCursor cursor;
  int uncopied;
  int place = 0;

  INLINE void fill(const Args& args) {
    ROLLED for (int stage = 0; stage < STAGES; stage++) copy_stage(args, stage * STAGE_TILES);
  }

  INLINE WeightTile front() const { return WeightTile(tiles, place); }

  // Moves on a tile. After the last of a stage, it refills that stage and waits for the next.
  INLINE void pop(const Args& args) {
    place++;
    if (u32(place) % STAGE_TILES != 0) return;
    __syncwarp();
    copy_stage(args, place - STAGE_TILES);
    if (place == RING_TILES) place = 0;
    await_copies<STAGES - 1>();
    __syncwarp();
  }

 private:
  INLINE void copy_stage(const Args& args, int first_place) {
    cursor.copy_next<STAGE_TILES>(args, tiles, first_place, uncopied);
    commit_copies();
    uncopied -= STAGE_TILES;
  }
};

// The rows of the activations that this lane loads for each octet. Slots past the last repeat it, and are never
// written.
struct InputOperands {
  const Operand* rows[OCTETS];

  INLINE InputOperands(const Inputs& inputs, const Group& group) {
    auto [row, byte] = MatrixRow::of_two_steps();
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      int member = min(octet * OCTET + row, group.count - 1);
      rows[octet] = inputs.operands[0] + member * INPUT_STRIDE + byte / int(sizeof(Operand));
    }
  }
};

// Starts the ring, and stages the activations. Weights go first if there is time to spare, and otherwise the
// activations, which would queue behind them.
INLINE void start_group(const Args& args, const Group& group, Inputs& inputs, Ring& ring, bool must_wait) {
  if (must_wait || !COPIED_INPUTS) ring.fill(args);
  if (must_wait) {
    await_inputs();
  } else {
    // Some warp may still be reading the last group's activations.
    __syncthreads();
  }
  inputs.stage(args, group);
  if (COPIED_INPUTS && !must_wait) ring.fill(args);
  if (COPIED_INPUTS && must_wait) {
    await_copies<0>();
  } else {
    await_copies<STAGES - 1>();
  }
  __syncthreads();
}

// Even and odd steps add to different sums, which halves the chain of dependent products.
template <int USED_OCTETS>
INLINE void multiply(Sums (&sums)[2], const WeightTile& tile, const InputOperands& inputs, int column_tile) {
  UNROLL for (int first_step = 0; first_step < TILE_STEPS; first_step += 2) {
    u32 a[2][WEIGHT_PARTS][4];
    UNROLL for (int step = 0; step < 2; step++) tile.operand(first_step + step, a[step]);
    UNROLL for (int octet = 0; octet < USED_OCTETS; octet++) {
      UNROLL for (int x_part = 0; x_part < X_PARTS; x_part++) {
        const Operand* row = inputs.rows[octet] + x_part * PADDED_COLUMNS;
        u32 b[4];
        load_matrices(b, row + column_tile * TILE_COLUMNS + first_step * STEP_COLUMNS);
        UNROLL for (int step = 0; step < 2; step++) {
          UNROLL for (int part = 0; part < weight_parts_for(x_part, WEIGHT_PARTS); part++) {
            mma<Operand>(sums[step][octet], a[step][part], b[2 * step], b[2 * step + 1]);
          }
        }
      }
    }
  }
}

// Multiplies tiles up to the end of the row tile, or of the stretch.
template <int USED_OCTETS>
INLINE void stream_tiles(const Args& args, Sums (&sums)[2], Stretch& stretch, Ring& ring, const InputOperands& inputs) {
  int end = min(COLUMN_TILES, stretch.column_tile + stretch.left);
  stretch.left -= end - stretch.column_tile;
  ROLLED for (; stretch.column_tile < end; stretch.column_tile++) {
    multiply<USED_OCTETS>(sums, ring.front(), inputs, stretch.column_tile);
    ring.pop(args);
  }
}

// Sets `sums` to this warp's share of the current row tile.
INLINE void sum_row_tile(const Args& args, const Group& group, Sums& sums, Stretch& stretch, Ring& ring,
                         const InputOperands& inputs) {
  Sums by_step[2] = {};
  if (OCTETS == 1 || group.count <= OCTET) {
    stream_tiles<1>(args, by_step, stretch, ring, inputs);
  } else {
    stream_tiles<OCTETS>(args, by_step, stretch, ring, inputs);
  }
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    UNROLL for (int i = 0; i < 4; i++) sums[octet][i] = by_step[0][octet][i] + by_step[1][octet][i];
  }
}

INLINE void leave_for_owner(Shared& shared, int me, const Sums& sums) {
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    shared.joined[me][octet][lane()] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
  }
}

INLINE void add_joined(const Shared& shared, int other, Sums& sums) {
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    float4 joined = shared.joined[other][octet][lane()];
    sums[octet][0] += joined.x;
    sums[octet][1] += joined.y;
    sums[octet][2] += joined.z;
    sums[octet][3] += joined.w;
  }
}

INLINE void write(const Args& args, const Shared& shared, const Group& group, const Epilogue& epilogue,
                  const Sums& sums) {
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    UNROLL for (int i = 0; i < 2; i++) {
      int member = own_member(octet, i);
      if (member >= group.count) continue;
      float factor = SUM_FACTOR;
      if constexpr (NORM) {
        float squares = 0;
        for (float of_span : shared.inputs.squares[member]) squares += of_span;
        factor *= inverse_rms(squares, args.epsilon);
      }
      Slot slot = Slot::of(args, group, member);
      epilogue.write(args, slot, RowPair::of(sums[octet], i) * factor);
    }
  }
}

// Multiplies one group by `row_tiles` row tiles, from `first_row_tile` on.
INLINE void run_group(const Args& args, const Group& group, int first_row_tile, int row_tiles, bool must_wait) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  int me = warp();
  int tiles = row_tiles * COLUMN_TILES;
  int share = ceil_div(tiles, WARPS);
  Stretch stretch(me, share, first_row_tile, tiles);
  Ring ring{shared.rings[me], WeightCursor(args, group.expert, stretch.row_tile, stretch.column_tile), stretch.left};
  start_group(args, group, shared.inputs, ring, must_wait);

  InputOperands inputs(shared.inputs, group);
  Sums sums;
  Epilogue epilogue;
  bool awaits_others = false;
  while (stretch.left > 0) {
    bool owner = stretch.column_tile == 0;
    if (owner) epilogue = Epilogue(args, group.expert, own_row(stretch.row_tile));
    if (owner && !GROUPED) epilogue.expect(args, Slot::of(args, group, min(quad_lane(), group.count - 1)));
    sum_row_tile(args, group, sums, stretch, ring, inputs);
    awaits_others = owner && stretch.column_tile < COLUMN_TILES;
    if (!owner) {
      leave_for_owner(shared, me, sums);
    } else if (!awaits_others) {
      write(args, shared, group, epilogue, sums);
    }
    stretch.row_tile++;
    stretch.column_tile = 0;
  }
  __syncthreads();

  if (!awaits_others) return;
  // The warps that begin before the end of our last row tile have the rest of it.
  for (int other = me + 1; other * share < (stretch.row_tile - first_row_tile) * COLUMN_TILES; other++) {
    add_joined(shared, other, sums);
  }
  write(args, shared, group, epilogue, sums);
}

// This block's run of the row tiles of all groups.
struct Share {
  int group;
  int first_row_tile;  // within that group
  int left;

  // A block that meets two groups has to refill its rings, so groups get whole blocks unless that costs more.
  INLINE Share(int groups, int row_tiles) {
    int group_blocks = gridDim.x / max(groups, 1);
    int equal_share = ceil_div(groups * row_tiles, gridDim.x);
    if (group_blocks > 0 && ceil_div(row_tiles, group_blocks) <= equal_share + REFILL_TILES / COLUMN_TILES) {
      int share = ceil_div(row_tiles, group_blocks);
      group = blockIdx.x / group_blocks;
      first_row_tile = blockIdx.x % group_blocks * share;
      left = min(share, row_tiles - first_row_tile);
    } else {
      group = blockIdx.x * equal_share / row_tiles;
      first_row_tile = blockIdx.x * equal_share % row_tiles;
      left = equal_share;
    }
  }
};

KERNEL(product_stream, THREADS, BLOCKS_PER_SM) {
  // The wait is put off until the first weights have been asked for, if they may be.
  bool must_wait = args.early;
  if (!must_wait) await_inputs();
  Grouping grouping(args);
  int row_tiles = ceil_div(args.rows, TILE_ROWS);
  Share share(grouping.count, row_tiles);
  while (share.left > 0 && share.group < grouping.count) {
    Group group = grouping.at(args, share.group);
    int taken = min(share.left, row_tiles - share.first_row_tile);
    share.left -= taken;
    if (is_stray(args, group)) {
      if (must_wait) await_inputs();
      write_zeros(args, group, share.first_row_tile, taken);
    } else {
      run_group(args, group, share.first_row_tile, taken, must_wait);
    }
    must_wait = false;
    share.group++;
    share.first_row_tile = 0;
  }
  if (must_wait) await_inputs();
}
