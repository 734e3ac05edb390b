// A dense product of 16-bit weights and tens of tokens. The time goes into reading weights, but the activations are too
// many to keep in shared memory.
//
// One block for each SM takes STRIPS strips of 8 rows. Here the tokens are the 16-row operand, so that rows can be
// dealt out that finely. Warps take turns at the tiles of 64 columns, each streaming both sides through a ring of its
// own, and add their sums together at the end.
#include "epilogue.cuh"
#include "mma.cuh"

constexpr int THREADS = 32 * WARPS, ROW_BYTES = TILE_COLUMNS * sizeof(Operand);
using Rows = SharedRows<ROW_BYTES>;

template <int COUNT>
struct Tile {
  char bytes[COUNT * ROW_BYTES];

  // Rows past the last repeat it, and are never written.
  template <bool ONCE>
  INLINE void copy(const void* first, i64 stride, int rows, int column_tile) {
    int byte = lane() % 8 * 16, along = column_tile * ROW_BYTES + byte;
    UNROLL for (int row = lane() / 8; row < COUNT; row += 4) {
      const char* from = static_cast<const char*>(first) + min(row, rows - 1) * stride + along;
      copy_async<16, ONCE>(bytes + Rows::offset(row, byte), from, along < COLUMNS * sizeof(Operand) ? 16 : 0);
    }
  }
};

struct Stage {
  Tile<8 * STRIPS> weights;
  Tile<16 * TOKEN_TILES> inputs;
};

// A fragment is a strip's sums for 16 tokens.
constexpr int FRAGMENTS = STRIPS * TOKEN_TILES, OWN_FRAGMENTS = ceil_div(FRAGMENTS, WARPS);

union WarpShared {
  Stage ring[STAGES];
  float4 sums[FRAGMENTS][32];
};
static_assert(sizeof(WarpShared) == STAGES * sizeof(Stage) && WARPS * sizeof(WarpShared) == RING_BYTES);

INLINE void multiply(float (&sums)[FRAGMENTS][4], const Stage& stage) {
  UNROLL for (int half = 0; half < 2; half++) {
    u32 a[2 * TOKEN_TILES][4], b[4];
    UNROLL for (int i = 0; i < 2 * TOKEN_TILES; i++) {
      int token = i / 2 * 16 + lane() % 16, byte = 64 * half + i % 2 * 32 + lane() / 16 * 16;
      load_matrices(a[i], stage.inputs.bytes + Rows::offset(token, byte));
    }
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      load_matrices(b, stage.weights.bytes + Rows::offset(8 * strip + lane() % 8, 64 * half + lane() / 8 * 16));
      UNROLL for (int i = 0; i < 2 * TOKEN_TILES; i++) {
        mma<Operand>(sums[strip * TOKEN_TILES + i / 2], a[i], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }
}

KERNEL(product_strips, THREADS, 1) {
  WarpShared* shared = reinterpret_cast<WarpShared*>(shared_memory);
  int me = warp(), first_row = blockIdx.x * 8 * STRIPS, rows = min(args.rows - first_row, 8 * STRIPS);
  // L2 is never stale, so even weights that are still being written can be asked for.
  for (int row = me; lane() == 0 && row < rows; row += WARPS) {
    prefetch_to_l2(args.weights.at(0, first_row + row), min(EARLY_TILES * TILE_COLUMNS, COLUMNS) * sizeof(Operand));
  }
  await_inputs();
  auto copy = [&](Stage& stage, int tile) {
    if (tile < COLUMN_TILES) {
      stage.inputs.copy<false>(args.x.data, args.x.stride[0] * sizeof(X), args.tokens, tile);
      stage.weights.copy<READ_ONCE>(args.weights.at(0, first_row), args.weights.stride[1], rows, tile);
    }
    commit_copies();
  };
  _Pragma("unroll 1") for (int stage = 0; stage < STAGES; stage++) copy(shared[me].ring[stage], me + stage * WARPS);

  // Calls use(own, fragment, half, slot) for the pairs of rows that this lane will finish.
  auto each_result = [&](auto use) {
    UNROLL for (int i = 0; i < 2 * OWN_FRAGMENTS; i++) {
      int fragment = me + i / 2 * WARPS, token = fragment % TOKEN_TILES * 16 + i % 2 * 8 + lane() / 4;
      if (fragment < FRAGMENTS && token < args.tokens) use(i / 2, fragment, i % 2, Slot{token, 0});
    }
  };
  Epilogue epilogues[OWN_FRAGMENTS];
  each_result([&](int own, int fragment, int half, Slot slot) {
    if (half == 0) epilogues[own] = Epilogue(args, 0, first_row + fragment / TOKEN_TILES * 8 + lane() % 4 * 2);
    epilogues[own].expect(args, slot);
  });

  float sums[FRAGMENTS][4] = {};
  _Pragma("unroll 1") for (int tile = me, stage = 0; tile < COLUMN_TILES; tile += WARPS) {
    await_copies<STAGES - 1>();
    __syncwarp();
    multiply(sums, shared[me].ring[stage]);
    __syncwarp();
    copy(shared[me].ring[stage], tile + STAGES * WARPS);
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  UNROLL for (int i = 0; i < FRAGMENTS; i++) shared[me].sums[i][lane()] = {sums[i][0], sums[i][1], sums[i][2],
                                                                           sums[i][3]};
  __syncthreads();
  each_result([&](int own, int fragment, int half, Slot slot) {
    float even = 0, odd = 0;
    UNROLL for (int other = 0; other < WARPS; other++) {
      float4 four = shared[other].sums[fragment][lane()];
      even += half ? four.z : four.x, odd += half ? four.w : four.y;
    }
    epilogues[own].write(args, slot, even, odd);
  });
}
