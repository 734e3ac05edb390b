// A product with up to 16 slots in a group, where the time goes into reading weights.
//
// One block for each SM takes an equal share of the row tiles of all groups. For each group that it meets, it puts the
// activations in shared memory, norm included. Its warps then divide its tiles evenly, in memory order, and stream them
// through rings of their own, with no barrier on the way. A row tile belongs to the warp that starts it; a warp that
// joins one midway leaves its sums in shared memory for the owner.
#include "weights.cuh"

constexpr int THREADS = 32 * WARPS, RING_TILES = STAGES * STAGE_TILES;
// The padding puts the slots of one operand in different banks.
constexpr int PART_STRIDE = PADDED_COLUMNS, INPUT_STRIDE = X_PARTS * PART_STRIDE + 8;
// A warp stages 256 activations at a time.
constexpr int SPANS = ceil_div(PADDED_COLUMNS, 256);

constexpr bool COPIED_INPUTS = same<X, Operand> && X_ALIGNED && !NORM;

using Sums = float[OCTETS][4];

struct Shared {
  WeightSlots<RING_TILES> rings[WARPS];
  float4 joined[WARPS][OCTETS][32];
  float squares[8 * OCTETS][SPANS];
  Operand inputs[1][INPUT_STRIDE];  // one for each slot of the largest group
};
static_assert(sizeof(Shared) - sizeof(Shared::inputs) == FIXED_BYTES);

// The norm's division commutes with the product, so it waits for the epilogue, and one pass over x is enough.
INLINE void stage_inputs(const Args& args, Shared& shared, const Group& group) {
  Slot own = Slot::of(args, group, min(lane(), group.count - 1));
  i64 own_offset = args.x.at(own.token, own.slot) - args.x.data;
  if constexpr (COPIED_INPUTS) {
    _Pragma("unroll 2") for (u32 flat = warp(); flat < group.count * SPANS; flat += WARPS) {
      int member = flat / SPANS, column = flat % SPANS * 256 + 8 * lane();
      const X* from = args.x.data + __shfl_sync(ALL_LANES, own_offset, member) + column;
      char* to = reinterpret_cast<char*>(shared.inputs[0] + member * INPUT_STRIDE + column);
      if (column < PADDED_COLUMNS) copy_async<16>(to, from, column < COLUMNS ? 16 : 0);
    }
    return commit_copies();
  }
  for (int first = warp(); first < group.count * SPANS; first += STAGE_BATCH * WARPS) {
    Eight eights[STAGE_BATCH];
    auto each = [&](auto use) {
      UNROLL for (int i = 0; i < STAGE_BATCH; i++) {
        u32 flat = first + i * WARPS;
        if (flat < group.count * SPANS) use(eights[i], flat / SPANS, flat % SPANS, flat % SPANS * 256 + 8 * lane());
      }
    };
    each([&](Eight& eight, int member, int, int column) {
      eight.load(args, args.x.data + __shfl_sync(ALL_LANES, own_offset, member), column);
    });
    each([&](Eight& eight, int member, int span, int column) {
      if (column < PADDED_COLUMNS) eight.store(shared.inputs[0] + member * INPUT_STRIDE + column, PART_STRIDE);
      if constexpr (NORM) {
        float squares = warp_sum(eight.squares());
        if (lane() == 0) shared.squares[member][span] = squares;
      }
    });
  }
}

// Even and odd steps add to different sums, which halves the chain of dependent products.
template <int USED_OCTETS>
INLINE void multiply(Sums (&sums)[2], const WeightTile& tile, const Operand* const (&inputs)[OCTETS], int column_tile) {
  UNROLL for (int half = 0; half < 2; half++) {
    u32 a[2][WEIGHT_PARTS][4];
    UNROLL for (int step = 0; step < 2; step++) tile.operand(2 * half + step, a[step]);
    UNROLL for (int i = 0; i < USED_OCTETS * X_PARTS; i++) {
      int octet = i / X_PARTS, x_part = i % X_PARTS;
      u32 b[4];
      load_matrices(b, reinterpret_cast<const char*>(inputs[octet] + x_part * PART_STRIDE + column_tile * TILE_COLUMNS +
                                                     32 * half));
      UNROLL for (int step = 0; step < 2; step++) {
        UNROLL for (int part = 0; part < (x_part ? 1 : WEIGHT_PARTS); part++) {
          mma<Operand>(sums[step][octet], a[step][part], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }
}

INLINE void write(const Args& args, const Shared& shared, const Group& group, const Epilogue& epilogue,
                  const Sums& sums) {
  UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
    int member = i / 2 * 8 + lane() % 4 * 2 + i % 2;
    if (member >= group.count) continue;
    float factor = 1;
    if constexpr (NORM) {
      float squares = 0;
      for (float span : shared.squares[member]) squares += span;
      factor = inverse_rms(args, squares);
    }
    epilogue.write(args, Slot::of(args, group, member), sums[i / 2][i % 2] * factor, sums[i / 2][2 + i % 2] * factor);
  }
}

// Multiplies one group by `row_tiles` row tiles, from `first_tile` on.
INLINE void run(const Args& args, const Group& group, int first_tile, int row_tiles, bool must_wait) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  int me = warp(), tiles = row_tiles * COLUMN_TILES, share = ceil_div(tiles, WARPS);
  int begin = min(me * share, tiles), left = min(share, tiles - begin);
  int row_tile = first_tile + u32(begin) / COLUMN_TILES, column_tile = u32(begin) % COLUMN_TILES;
  auto& ring = shared.rings[me];
  WeightCursor cursor(args, group.expert, row_tile, column_tile);
  int uncopied = left;
  auto copy_stage = [&](int slot) {
    cursor.copy_next<STAGE_TILES>(args, ring, slot, uncopied);
    commit_copies();
    uncopied -= STAGE_TILES;
  };
  auto fill_ring = [&] {
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES; stage++) copy_stage(stage * STAGE_TILES);
  };
  // Weights go first if there is time to spare, and otherwise the activations, which would queue behind them.
  if (must_wait || !COPIED_INPUTS) fill_ring();

  must_wait ? await_inputs() : __syncthreads();
  if (HEAD_DIM && args.heads.pairs) prefetch(args.heads.positions.at(group.first));
  stage_inputs(args, shared, group);
  if (COPIED_INPUTS && !must_wait) fill_ring();
  COPIED_INPUTS&& must_wait ? await_copies<0>() : await_copies<STAGES - 1>();
  __syncthreads();

  // Columns past the last slot repeat it, and are never written.
  const Operand* inputs[OCTETS];
  UNROLL for (int octet = 0; octet < OCTETS; octet++) {
    inputs[octet] = shared.inputs[0] + min(8 * octet + lane() % 8, group.count - 1) * INPUT_STRIDE + lane() / 8 * 8;
  }
  Sums sums;
  Epilogue epilogue;
  bool unfinished = false;
  for (int slot = 0; left > 0; row_tile++, column_tile = 0) {
    bool owner = column_tile == 0;
    if (owner) epilogue = Epilogue(args, group.expert, own_row(row_tile));
    if (owner && !GROUPED) epilogue.expect(args, Slot::of(args, group, min(lane() % 4, group.count - 1)));
    Sums halves[2] = {};
    auto stream = [&]<int USED_OCTETS>() {
      int end = min(COLUMN_TILES, column_tile + left);
      left -= end - column_tile;
      _Pragma("unroll 1") for (; column_tile < end; column_tile++) {
        multiply<USED_OCTETS>(halves, WeightTile(ring, slot), inputs, column_tile);
        if (u32(++slot) % STAGE_TILES) continue;
        __syncwarp();
        copy_stage(slot - STAGE_TILES);
        slot = slot == RING_TILES ? 0 : slot;
        await_copies<STAGES - 1>();
        __syncwarp();
      }
    };
    OCTETS == 1 || group.count <= 8 ? stream.operator()<1>() : stream.operator()<OCTETS>();
    UNROLL for (int i = 0; i < 4 * OCTETS; i++) sums[i / 4][i % 4] = halves[0][i / 4][i % 4] + halves[1][i / 4][i % 4];
    unfinished = owner && column_tile < COLUMN_TILES;
    if (!owner) {
      UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        shared.joined[me][octet][lane()] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
      }
    } else if (!unfinished) {
      write(args, shared, group, epilogue, sums);
    }
  }
  __syncthreads();
  if (!unfinished) return;
  for (int other = me + 1; other * share < (row_tile - first_tile) * COLUMN_TILES; other++) {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      float4 more = shared.joined[other][octet][lane()];
      sums[octet][0] += more.x, sums[octet][1] += more.y, sums[octet][2] += more.z, sums[octet][3] += more.w;
    }
  }
  write(args, shared, group, epilogue, sums);
}

KERNEL(product_stream, THREADS, 1) {
  for (int i = 32 * threadIdx.x; NORM && i < COLUMNS; i += 32 * THREADS) prefetch(args.gain + i);
  bool must_wait = args.early;
  if (!must_wait) await_inputs();
  Grouping grouping(args);
  int groups = grouping.count, row_tiles = ceil_div(args.rows, TILE_ROWS);
  // A block that meets two groups has to refill its pipeline, so groups get whole blocks unless that costs more.
  int per_group = gridDim.x / max(groups, 1), share = ceil_div(groups * row_tiles, gridDim.x), index, first;
  if (per_group > 0 && ceil_div(row_tiles, per_group) <= share + REFILL_TILES / COLUMN_TILES) {
    share = ceil_div(row_tiles, per_group), index = blockIdx.x / per_group, first = blockIdx.x % per_group * share;
    share = min(share, row_tiles - first);
  } else {
    index = blockIdx.x * share / row_tiles, first = blockIdx.x * share % row_tiles;
  }
  for (; share > 0 && index < groups; index++, first = 0) {
    Group group = grouping.at(args, index);
    int tiles = min(share, row_tiles - first);
    share -= tiles;
    if (GROUPED && group.expert == args.experts) {
      if (must_wait) await_inputs();
      write_zeros(args, group, first, tiles);
    } else {
      run(args, group, first, tiles, must_wait);
    }
    must_wait = false;
  }
  if (must_wait) await_inputs();
}
