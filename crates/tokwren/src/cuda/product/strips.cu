// A dense product of 16-bit weights and tens of tokens. The time goes into reading weights, but the activations are too
// many to keep in shared memory.
//
// One block for each SM takes some strips of 8 rows. Here the tokens are the 16-row operand, so that rows can be dealt
// out that finely. Warps take turns at the tiles of 64 columns, each streaming both sides through a ring of its own,
// and add their sums together at the end. Both sides are operands already, in aligned rows.
#include "primitives/mma.cuh"
#include "product/epilogue.cuh"

constexpr int STRIPS = launcher::STRIPS;            // that a block takes
constexpr int TOKEN_TILES = launcher::TOKEN_TILES;  // of 16 tokens, enough for all
constexpr int WARPS = launcher::WARPS;
constexpr int STAGES = launcher::STAGES;            // in a warp's ring
constexpr int RING_BYTES = launcher::RING_BYTES;    // of all warps' rings
constexpr int EARLY_TILES = launcher::EARLY_TILES;  // of each row, that go to L2 before the inputs are ready
constexpr bool READ_ONCE = launcher::READ_ONCE;     // L2 should drop the weights first

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int STRIP_ROWS = 8;
constexpr int TILE_TOKENS = 16;
constexpr int ROW_BYTES = TILE_COLUMNS * sizeof(Operand);
using Rows = SharedRows<ROW_BYTES>;

// The same 64 columns of COUNT rows.
template <int COUNT>
struct Tile {
  char bytes[COUNT * ROW_BYTES];

  // `stride` is in bytes. Rows past the last repeat it, and are never written.
  template <bool ONCE>
  INLINE void copy(const void* first, i64 stride, int rows, int column_tile) {
    constexpr int ROW_LANES = ROW_BYTES / VECTOR_BYTES;
    int byte = lane() % ROW_LANES * VECTOR_BYTES;
    int along = column_tile * ROW_BYTES + byte;
    UNROLL for (int row = lane() / ROW_LANES; row < COUNT; row += WARP_LANES / ROW_LANES) {
      const char* from = static_cast<const char*>(first) + min(row, rows - 1) * stride + along;
      int valid = along < COLUMNS * sizeof(Operand) ? VECTOR_BYTES : 0;
      copy_async<VECTOR_BYTES, ONCE>(bytes + Rows::offset(row, byte), from, valid);
    }
  }
};

struct Stage {
  Tile<STRIP_ROWS * STRIPS> weights;
  Tile<TILE_TOKENS * TOKEN_TILES> inputs;
};

// A fragment is a strip's sums for a tile of tokens. They are numbered by strip, and then by tile.
constexpr int FRAGMENTS = STRIPS * TOKEN_TILES;
// Those that one warp finishes.
constexpr int OWN_FRAGMENTS = ceil_div(FRAGMENTS, WARPS);

union WarpShared {
  Stage ring[STAGES];
  float4 sums[FRAGMENTS][WARP_LANES];
};
static_assert(sizeof(WarpShared) == STAGES * sizeof(Stage) && WARPS * sizeof(WarpShared) == RING_BYTES);

// The rows that this block takes.
struct BlockRows {
  int first;
  int count;

  INLINE BlockRows(const Args& args)
      : first(blockIdx.x * STRIP_ROWS * STRIPS), count(min(args.rows - first, STRIP_ROWS * STRIPS)) {}

  // L2 is never stale, so even weights that are still being written can be asked for.
  INLINE void prefetch_first_tiles(const Args& args, int me) const {
    for (int row = me; lane() == 0 && row < count; row += WARPS) {
      prefetch_run(args.weights.at(0, first + row), min(EARLY_TILES * TILE_COLUMNS, COLUMNS) * sizeof(Operand));
    }
  }

  INLINE void copy(const Args& args, Stage& stage, int column_tile) const {
    if (column_tile < COLUMN_TILES) {
      stage.inputs.copy<false>(args.x.data, args.x.stride[0] * sizeof(X), args.tokens, column_tile);
      stage.weights.copy<READ_ONCE>(args.weights.at(0, first), args.weights.stride[1], count, column_tile);
    }
    commit_copies();
  }
};

// Two steps at a time, which is what one load of a strip holds.
INLINE void multiply(float (&sums)[FRAGMENTS][4], const Stage& stage) {
  UNROLL for (int first_step = 0; first_step < TILE_STEPS; first_step += 2) {
    u32 a[TOKEN_TILES][2][4];
    UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
      UNROLL for (int step = 0; step < 2; step++) {
        auto [token, byte] = MatrixRow::of_a();
        int offset = Rows::offset(tile * TILE_TOKENS + token, (first_step + step) * MMA_BYTES + byte);
        load_matrices(a[tile][step], stage.inputs.bytes + offset);
      }
    }
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      // Each 8 lanes give the strip's rows, a vector further along.
      int row = strip * STRIP_ROWS + lane() % STRIP_ROWS;
      int byte = first_step * MMA_BYTES + lane() / STRIP_ROWS * VECTOR_BYTES;
      u32 b[4];
      load_matrices(b, stage.weights.bytes + Rows::offset(row, byte));
      UNROLL for (int tile = 0; tile < TOKEN_TILES; tile++) {
        UNROLL for (int step = 0; step < 2; step++) {
          mma<Operand>(sums[strip * TOKEN_TILES + tile], a[tile][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }
}

// A pair of rows that this lane finishes, for one token.
struct Result {
  int own;  // which of the warp's fragments it is in
  int fragment;
  bool lower;  // the token is among the fragment's last 8
  Slot slot;
};

template <class Use>
INLINE void for_each_result(const Args& args, int me, Use use) {
  UNROLL for (int own = 0; own < OWN_FRAGMENTS; own++) {
    UNROLL for (int half = 0; half < 2; half++) {
      int fragment = me + own * WARPS;
      int token = fragment % TOKEN_TILES * TILE_TOKENS + half * 8 + quad();
      if (fragment < FRAGMENTS && token < args.tokens) use(Result{own, fragment, half == 1, {token, 0}});
    }
  }
}

INLINE RowPair sum_over_warps(const WarpShared* shared, const Result& result) {
  RowPair pair = {};
  UNROLL for (int other = 0; other < WARPS; other++) {
    float4 sums = shared[other].sums[result.fragment][lane()];
    pair.even += result.lower ? sums.z : sums.x;
    pair.odd += result.lower ? sums.w : sums.y;
  }
  return pair;
}

KERNEL(product_strips, THREADS, 1) {
  WarpShared* shared = reinterpret_cast<WarpShared*>(shared_memory);
  int me = warp();
  BlockRows rows(args);
  rows.prefetch_first_tiles(args, me);
  await_inputs();
  ROLLED for (int stage = 0; stage < STAGES; stage++) rows.copy(args, shared[me].ring[stage], me + stage * WARPS);

  Epilogue epilogues[OWN_FRAGMENTS];
  for_each_result(args, me, [&](Result result) {
    int strip = result.fragment / TOKEN_TILES;
    if (!result.lower) epilogues[result.own] = Epilogue(args, 0, rows.first + strip * STRIP_ROWS + 2 * quad_lane());
    epilogues[result.own].expect(args, result.slot);
  });

  float sums[FRAGMENTS][4] = {};
  int stage = 0;
  ROLLED for (int column_tile = me; column_tile < COLUMN_TILES; column_tile += WARPS) {
    await_copies<STAGES - 1>();
    __syncwarp();
    multiply(sums, shared[me].ring[stage]);
    __syncwarp();
    rows.copy(args, shared[me].ring[stage], column_tile + STAGES * WARPS);
    stage = next_in_ring<STAGES>(stage);
  }

  UNROLL for (int i = 0; i < FRAGMENTS; i++) {
    shared[me].sums[i][lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  }
  __syncthreads();
  for_each_result(
      args, me, [&](Result result) { epilogues[result.own].write(args, result.slot, sum_over_warps(shared, result)); });
}
