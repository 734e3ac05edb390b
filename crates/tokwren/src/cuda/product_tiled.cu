// A product with many slots in a group, where the time goes into the tensor cores.
//
// A block takes one group and WARPS * WARP_TILES row tiles, and walks the columns in stages of 64. Each warp unpacks
// its own weights in registers, once for all of the group's slots, whose operands the block shares. The loop exists at
// four widths, so a small group pays for little padding. On sm_90 the products are wgmma, and elsewhere mma.sync.
// Rows of x are operands already: aligned, padded to whole stages, and with one part after the other.
#include "weights.cuh"
#if WGMMA_PRODUCTS
#include "wgmma.cuh"
#endif

constexpr int THREADS = 32 * WARPS;
using InputRows = SharedRows<TILE_COLUMNS * sizeof(Operand)>;
// A wgmma may still be reading the stage before the current one.
constexpr int AHEAD = STAGES - 1 - WGMMA_PRODUCTS;

struct Shared {
  char inputs[STAGES][X_PARTS][GROUP * InputRows::STRIDE];
  WeightSlots<WARPS * WARP_TILES> weights[STAGES];
  Out* outputs[GROUP];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES);

template <int OCTETS>
INLINE void multiply(float (&sums)[WARP_TILES][OCTETS][4], const Shared& shared, int stage, int me) {
  WeightTile tiles[WARP_TILES];
  UNROLL for (int i = 0; i < WARP_TILES; i++) tiles[i] = WeightTile(shared.weights[stage], me * WARP_TILES + i);
  UNROLL for (int step = 0; step < 4; step++) {
    u32 a[WARP_TILES][WEIGHT_PARTS][4];
    UNROLL for (int i = 0; i < WARP_TILES; i++) tiles[i].operand(step, a[i]);
    auto each_product = [&](int x_part, auto product) {
      UNROLL for (int i = 0; i < WARP_TILES; i++) {
        UNROLL for (int part = 0; part < (x_part ? 1 : WEIGHT_PARTS); part++) product(sums[i], a[i][part]);
      }
    };
#if WGMMA_PRODUCTS
    begin_wgmma();
    UNROLL for (int x_part = 0; x_part < X_PARTS; x_part++) {
      u64 b = describe_rows(shared.inputs[stage][x_part]) + 2 * step;
      each_product(x_part, [&](auto& c, auto& a) { wgmma<Operand>(c, a, b); });
    }
    commit_wgmma();
    await_wgmma<1>();
#else
    UNROLL for (int i = 0; i < OCTETS / 2 * X_PARTS; i++) {
      int pair = i / X_PARTS, x_part = i % X_PARTS, member = 16 * pair + lane() / 16 * 8 + lane() % 8;
      u32 b[4];
      load_matrices(b, shared.inputs[stage][x_part] + InputRows::offset(member, 32 * step + lane() / 8 % 2 * 16));
      each_product(x_part, [&](auto& c, auto& a) {
        mma<Operand>(c[2 * pair], a, b[0], b[1]);
        mma<Operand>(c[2 * pair + 1], a, b[2], b[3]);
      });
    }
#endif
  }
}

template <int WIDTH>
INLINE void run(const Args& args, Shared& shared, const Group& group, int block_tile) {
  constexpr int OCTETS = WIDTH / 8, COPIES = ceil_div(8 * WIDTH, THREADS);
  int me = warp(), first_tile = block_tile + me * WARP_TILES, last_tile = ceil_div(args.rows, TILE_ROWS) - 1;
  // Slots and row tiles past the last repeat it, and are never written.
  const Operand* inputs[COPIES];
  UNROLL for (int i = 0; i < COPIES; i++) {
    int member = (i * THREADS + threadIdx.x) / 8;
    Slot slot = Slot::of(args, group, min(member, group.count - 1));
    inputs[i] = args.x.at(slot.token, slot.slot) + threadIdx.x % 8 * 8;
    if (threadIdx.x % 8 == 0 && member < WIDTH) shared.outputs[member] = args.out.at(slot.token, slot.slot);
  }
  auto cursor = [&](int i) { return WeightCursor(args, group.expert, min(first_tile + i, last_tile), 0); };
  WeightCursor cursors[] = {cursor(0), cursor(WARP_TILES - 1)};
  static_assert(WARP_TILES <= 2);

  auto copy_stage = [&](int column_tile, int stage) {
    if (column_tile < COLUMN_TILES) {
      UNROLL for (int i = 0; i < WARP_TILES; i++) cursors[i].copy_next(args, shared.weights[stage],
                                                                       me * WARP_TILES + i);
      UNROLL for (int i = 0; i < COPIES * X_PARTS; i++) {
        int member = (i / X_PARTS * THREADS + threadIdx.x) / 8, part = i % X_PARTS;
        char* to = shared.inputs[stage][part] + InputRows::offset(member, threadIdx.x % 8 * 16);
        const Operand* from = inputs[i / X_PARTS] + part * PADDED_COLUMNS + column_tile * TILE_COLUMNS;
        if (8 * WIDTH % THREADS == 0 || member < WIDTH) copy_async<16>(to, from);
      }
    }
    commit_copies();
  };
  _Pragma("unroll 1") for (int stage = 0; stage < AHEAD; stage++) copy_stage(stage, stage);
  Epilogue epilogues[WARP_TILES];
  UNROLL for (int i = 0; i < WARP_TILES; i++) epilogues[i] = Epilogue(args, group.expert, own_row(first_tile + i));

  float sums[WARP_TILES][OCTETS][4] = {};
  int stage = 0, free_stage = AHEAD;
  _Pragma("unroll 1") for (int column_tile = 0; column_tile < COLUMN_TILES; column_tile++) {
    await_copies<AHEAD - 1>();
#if WGMMA_PRODUCTS
    publish_to_wgmma();
#endif
    __syncthreads();
    copy_stage(column_tile + AHEAD, free_stage);
    multiply(sums, shared, stage, me);
    stage = stage + 1 == STAGES ? 0 : stage + 1, free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
  }
#if WGMMA_PRODUCTS
  await_wgmma<0>();
  UNROLL for (auto& tile : sums) pin(tile);
#endif

  UNROLL for (int j = 0; j < 2 * OCTETS; j++) {
    int member = j / 2 * 8 + lane() % 4 * 2 + j % 2;
    if (member >= group.count) continue;
    UNROLL for (int i = 0; i < WARP_TILES; i++) {
      epilogues[i].write(args, shared.outputs[member], sums[i][j / 2][j % 2], sums[i][j / 2][2 + j % 2]);
    }
  }
}

KERNEL(product_tiled, THREADS, BLOCKS_PER_SM) {
  await_inputs();
  // Blocks that run together cover few groups, so that their inputs and an expert's weights stay in L2.
  int row_blocks = ceil_div(args.rows, WARPS * WARP_TILES * TILE_ROWS), index = blockIdx.x / row_blocks;
  int block_tile = blockIdx.x % row_blocks * WARPS * WARP_TILES;
  Grouping groups(args);
  if (index >= groups.count) return;
  Group group = groups.at(args, index);
  if (GROUPED && group.expert == args.experts) return write_zeros(args, group, block_tile, WARPS * WARP_TILES);

  // The swizzle that wgmma undoes follows address bits, so rows must start at a multiple of 1,024.
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory + -shared_address(shared_memory) % 1024);
  if (group.count > GROUP * 3 / 4) return run<GROUP>(args, shared, group, block_tile);
  if (group.count > GROUP / 2) return run<GROUP * 3 / 4>(args, shared, group, block_tile);
  if (group.count > GROUP / 4) return run<GROUP / 2>(args, shared, group, block_tile);
  run<GROUP / 4>(args, shared, group, block_tile);
}
