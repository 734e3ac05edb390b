// Attention for chunks of a prompt. A block takes 4 * WARP_ROWS rows of one sequence and KV head, and makes one pass
// over the keys that they see. Its four warps share each stage of TILES tiles, and each copies one of them. The last
// rows of a sequence see the most keys, so their blocks start first.
#include "attention_rows.cuh"

constexpr int WARPS = 4, BLOCK_ROWS = WARPS * WARP_ROWS, STAGE_BYTES = TILES * TILE_BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES && TILES <= WARPS);

INLINE int row_tiles(const Args& args, const Sequence& sequence) {
  return sequence.queries > args.most_queries ? ceil_div(sequence.queries * RATIO, BLOCK_ROWS) : 0;
}

// A bad page spoils the whole sequence, so each block looks at them all.
INLINE bool has_bad_page(const Args& args, const Sequence& sequence) {
  bool bad = false;
  if constexpr (PAGE > 0) {
    Keys keys = sequence.visible<32>(args, 0, sequence.queries);
    for (int page = keys.begin / PAGE + threadIdx.x; page * PAGE < keys.end; page += 32 * WARPS) {
      bad |= u32(args.page_table(sequence.index, page)) >= args.pages;
    }
  }
  return __syncthreads_or(bad);
}

KERNEL(attention_prefill, 32 * WARPS, BLOCKS_PER_SM) {
  await_inputs();
  int kv_head = blockIdx.x % args.kv_heads, place = blockIdx.x / args.kv_heads, before;
  int index = find_sequence(args, place, before, [&](int i) { return row_tiles(args, Sequence(args, i)); });
  if (index == args.sequences) return;
  Sequence sequence(args, index);
  int rows_in_all = sequence.queries * RATIO,
      block_row = (row_tiles(args, sequence) - 1 - (place - before)) * BLOCK_ROWS;
  int end_query = ceil_div(min(block_row + BLOCK_ROWS, rows_in_all), RATIO), first_row = block_row + warp() * WARP_ROWS;
  TileSource source{index, kv_head, sequence.visible<32>(args, block_row / RATIO, end_query)};
  int steps = ceil_div(source.tiles(), TILES), own_tile = warp(), page = source.page(args, own_tile);

  auto copy_stage = [&](int step) {
    if (step < steps && own_tile < TILES) {
      source.copy(args, shared_memory + step % STAGES * STAGE_BYTES + own_tile * TILE_BYTES, step * TILES + own_tile,
                  page);
      page = source.page(args, (step + 1) * TILES + own_tile);
    }
    commit_copies();
  };
  for (int step = 0; step < STAGES - 1; step++) copy_stage(step);
  WarpRows<WARP_ROWS> rows(args, sequence, kv_head, first_row);
  bool broken = has_bad_page(args, sequence) || sequence.overlong;
  _Pragma("unroll 1") for (int step = 0; step < steps; step++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    copy_stage(step + STAGES - 1);
    rows.attend<TILES>(args, shared_memory + step % STAGES * STAGE_BYTES,
                       source.first_key() + step * TILES * TILE_KEYS);
  }

  UNROLL for (int own = 0; own < rows.OWN; own++) {
    float sum = warp_sum<4>(rows.sum[own]);
    if (first_row + rows.row(own) >= rows_in_all) continue;
    Destination destination(args, sequence, kv_head, first_row + rows.row(own));
    float factor = destination.factor(args, rows.max[own], broken ? NAN : sum, lane() % 4 == 0);
    rows.for_each_run(own, [&](int dimension, auto value) {
      destination.write<WarpRows<WARP_ROWS>::RUN>(args, dimension, [&](int i) { return value(i) * factor; });
    });
  }
}
