// Attention with heads too large for one warp, with values of another size than the keys, or with latent queries.
//
// A block takes one item: up to 32 rows of one sequence and KV head, over all of their keys or over a part. Its warps
// divide the *dimensions*. Each keeps its slice of the queries and of the weighted values in registers, and copies only
// its slice of each tile, through a ring of its own. A tile then takes three steps, with a barrier between them:
//
// 1. Each warp scores all rows over its slice.
// 2. Each warp adds up those scores for eight rows, and turns them into weights.
// 3. Each warp adds its slice of the values to all rows.
//
// A latent is copied once, as a value, and serves steps 1 and 3. The parts of a split unit are merged by join.cu.
//
// The headers each list the `launcher::` constants that they take, and mod.rs chooses them.
#include "attention/wide/keys.cuh"
#include "attention/wide/products.cuh"

constexpr int STAGES = launcher::STAGES;                // in a warp's ring, of one tile each
constexpr int SHARED_BYTES = launcher::SHARED_BYTES;    // for the rings and the exchange, and later a partial
constexpr int BLOCKS_PER_SM = launcher::BLOCKS_PER_SM;  // that must have room for their registers

constexpr int THREADS = WARPS * WARP_LANES;
constexpr int STAGE_BYTES = ValueSlice::BYTES + KeySlice::BYTES;
constexpr int RING_BYTES = STAGES * STAGE_BYTES;
static_assert(WARPS * RING_BYTES + sizeof(Exchange) <= SHARED_BYTES && sizeof(Partial) <= SHARED_BYTES);

// A warp's slices of an item's tiles, on their way through shared memory.
struct Ring {
  TileSource source;

  static INLINE char* values(int stage) { return shared_memory + own_warp() * RING_BYTES + stage * STAGE_BYTES; }
  static INLINE char* keys(int stage) { return values(stage) + ValueSlice::BYTES; }
  INLINE int first_key(int tile) const { return source.first_key() + tile * TILE_KEYS; }
  INLINE bool has(int tile) const { return first_key(tile) < source.keys.end; }

  INLINE void copy(const Args& args, int stage, int tile, int page) const {
    if (has(tile)) {
      ValueSlice::copy(args, args.v, source, first_key(tile), page, values(stage));
      KeySlice::copy(args, args.k, source, first_key(tile), page, keys(stage));
    }
    // Even if there were none, since await_copies counts commits.
    commit_copies();
  }
};

// Leaves the state of an item's rows in `partial`, which may lie where the rings do.
INLINE void attend(const Args& args, const Item& item, Partial& partial) {
  Exchange& exchange = *reinterpret_cast<Exchange*>(shared_memory + WARPS * RING_BYTES);
  Sequence sequence(args, item.sequence);
  Ring ring{{item.sequence, item.kv_head, keys_of(args, sequence, item)}};

  // Small loads go before the copies, or they would queue behind them.
  int page = ring.source.page(args, 0);
  Products products(args, sequence, item);
  Softmax softmax(args, sequence, item);
  bool broken = finds_bad_page<THREADS>(args, sequence, item) || sequence.overlong;
  ROLLED for (int stage = 0; stage < STAGES; stage++) {
    int next_page = ring.source.page(args, stage + 1);
    ring.copy(args, stage, stage, page);
    page = next_page;
  }

  int stage = 0;
  ROLLED for (int tile = 0; ring.has(tile); tile++) {
    int page_ahead = ring.source.page(args, tile + STAGES);
    // This lane's copies of the oldest tile have landed, and after the barrier so have the other lanes'.
    await_copies<STAGES - 1>();
    __syncwarp();
    products.score(ring.keys(stage), ring.values(stage), exchange);
    __syncthreads();
    if (softmax.has_rows()) softmax.weigh(args, exchange, ring.first_key(tile));
    __syncthreads();
    products.gather(ring.values(stage), exchange);
    // No lane may refill the stage while another still reads it.
    __syncwarp();
    ring.copy(args, stage, tile + STAGES, page_ahead);
    stage = next_in_ring<STAGES>(stage);
  }

  // After this barrier, no warp needs its ring or the exchange.
  broken = __syncthreads_or(broken);
  products.store(partial);
  if (softmax.has_rows()) softmax.store(partial, broken);
  __syncthreads();
}

// Writes an item's rows, or leaves them for join.cu.
INLINE void finish(const Args& args, const Item& item, const Partial& partial) {
  if (item.is_split()) {
    Partial& recorded = *Partial::of_block(args);
    for_each_four<THREADS>(item.rows, [&](int row, int dimension) {
      Four::load(partial, row, dimension).store(recorded, row, dimension);
    });
    return;
  }
  Sequence sequence(args, item.sequence);
  for_each_four<THREADS>(item.rows, [&](int row, int dimension) {
    Destination destination(args, sequence, item.kv_head, item.first_row + row);
    Four::load(partial, row, dimension).write(args, destination, dimension);
  });
}

KERNEL(attention_wide, THREADS, BLOCKS_PER_SM) {
  // The item waits here while the tiles need every register.
  __shared__ Item kept;
  await_inputs();
  Item item = find_item(args);
  if (threadIdx.x == 0) kept = item;
  if (item.parts > 0) {
    Partial& partial = *reinterpret_cast<Partial*>(shared_memory);
    attend(args, item, partial);
    finish(args, kept, partial);
  }
  if (args.query_offsets) write_padding<THREADS>(args);
}
