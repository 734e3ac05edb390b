// Attention for sequences with few queries.
//
// A unit is up to ROWS rows of one sequence and KV head. Every block lays all units end to end, weighed by their tiles
// of keys, and takes an equal share of that line. So the work follows the lengths on the device, and a long sequence
// spreads over as many blocks as its length calls for. Within a block, warps take turns at a unit's tiles, each through
// its own ring of copies, and merge in shared memory. A unit that spans blocks is merged by the last of them to finish.
//
// Finding its share takes a block two dependent loads and more than a microsecond. So it does that while the kernel
// before is still running, from whatever the lengths and page table then hold, and checks that guess while its first
// keys are on their way. Nothing is written on a guess.
#include "attention_rows.cuh"

constexpr int THREADS = 32 * WARPS;

// The state of a unit's rows over some of its keys.
struct Partial {
  // The padding keeps a warp's stores in different banks.
  float values[ROWS][round_up(DIM, 32) + 4 * WarpRows<ROWS>::RUN];
  float2 max_and_sum[ROWS];
};
static_assert(sizeof(Partial) == PARTIAL_BYTES && WARP_BYTES >= PARTIAL_BYTES && WARP_BYTES >= STAGES * TILE_BYTES);

// Four values of one row, on their way through a merge.
struct Quad {
  float4 values = {};
  float max = LOWEST, sum = 0;

  // Takes in part(0) to part(count - 1), reading BATCH of them at a time.
  template <int BATCH, class Part>
  INLINE void merge(int row, int dimension, int count, Part part) {
    for (int first = 0; first < count; first += BATCH) {
      Quad parts[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i >= count) continue;
        const Partial& partial = part(first + i);
        float2 stats = partial.max_and_sum[row];
        parts[i] = {*reinterpret_cast<const float4*>(&partial.values[row][dimension]), stats.x, stats.y};
      }
      Quad merged{.max = max};
      UNROLL for (const Quad& part : parts) merged.max = fmaxf(merged.max, part.max);
      merged.add(*this);
      UNROLL for (const Quad& part : parts) merged.add(part);
      *this = merged;
    }
  }

  INLINE void add(const Quad& part) {
    float weight = fast_exp2(part.max - max);
    values.x += weight * part.values.x, values.y += weight * part.values.y;
    values.z += weight * part.values.z, values.w += weight * part.values.w;
    sum += weight * part.sum;
  }

  INLINE void write(const Args& args, const Destination& destination, int dimension) const {
    float factor = destination.factor(args, max, sum, dimension == 0),
          four[] = {values.x, values.y, values.z, values.w};
    destination.write<4>(args, dimension, [&](int i) { return four[i] * factor; });
  }
};

// Calls use(row, dimension) for each quad of some rows, across the block.
template <class Use>
INLINE void for_each_quad(int rows, Use use) {
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < rows * (DIM / 4); i += THREADS)
      use(i / (DIM / 4), i % (DIM / 4) * 4);
}

// A sequence's place on the line.
struct Units {
  Sequence sequence;
  Keys keys = {};
  int count = 0, tiles, weight;

  INLINE Units(const Args& args, int index) : sequence(args, index) {
    if (sequence.queries > 0 && sequence.queries <= args.most_queries) {
      count = args.kv_heads * ceil_div(sequence.queries * RATIO, ROWS);
      keys = sequence.visible(args, 0, sequence.queries);
    }
    tiles = TileSource{.keys = keys}.tiles();
    // Whole multiples of the splits make equal sequences divide exactly at the edges of blocks.
    weight = max(tiles + args.unit_cost, 1);
    if (args.splits > 1) weight = round_up(weight, args.splits);
  }

  INLINE int size() const { return count * weight; }
};

// One trip to memory, where the loops over sequences would make one for every 32.
INLINE void prefetch_lengths(const Args& args) {
  for (int i = 8 * lane(); args.lengths && i < args.sequences; i += 8 * 32) prefetch(args.lengths.at(i));
}

// The length of the line, and of its part before one sequence.
INLINE int2 measure_line(const Args& args, int sequence) {
  int total = 0, before = 0;
  _Pragma("unroll 1") for (int index = lane(); index < args.sequences; index += 32) {
    int size = Units(args, index).size();
    total += size, before += index < sequence ? size : 0;
  }
  return {__reduce_add_sync(ALL_LANES, total), __reduce_add_sync(ALL_LANES, before)};
}

// This block's share of the line, and how far along it is.
struct Walk {
  int total, share;
  int place;  // of the current sequence
  bool guessing;

  // Whether the current sequence is really what it seemed to be, and where.
  INLINE bool holds(const Args& args, const Units& units) const {
    Units now(args, units.sequence.index);
    int2 line = args.sequences == 1 ? int2{now.size(), 0} : measure_line(args, units.sequence.index);
    return line.x == total && line.y == place && now.sequence == units.sequence && now.keys == units.keys;
  }
};

// Leaves each warp's state over its turns of the tiles [begin, end) at the start of its own shared memory, unless the
// walk was a wrong guess.
INLINE bool attend(const Args& args, Walk& walk, const Units& units, int kv_head, int first_row, int begin, int end) {
  char* ring = shared_memory + warp() * WARP_BYTES;
  TileSource source{units.sequence.index, kv_head, units.keys};
  int first = begin + warp(), pages[STAGES];
  UNROLL for (int i = 0; i < STAGES; i++) pages[i] = source.page(args, first + i * WARPS);
  if (walk.guessing) await_inputs();
  // Small loads go before the copies, or they would queue behind them.
  int checked[STAGES], page = source.page(args, first + STAGES * WARPS), stage = 0;
  UNROLL for (int i = 0; i < STAGES; i++) checked[i] = walk.guessing ? source.page(args, first + i * WARPS) : pages[i];
  if (walk.guessing) prefetch_lengths(args);
  WarpRows<ROWS> rows(args, units.sequence, kv_head, first_row);
  if (args.sinks) prefetch(args.sinks.at(kv_head * RATIO + lane() % RATIO));
  UNROLL for (int i = 0; i < STAGES; i++) {
    if (first + i * WARPS < end) source.copy(args, ring + i * TILE_BYTES, first + i * WARPS, pages[i]);
    commit_copies();
  }
  if (walk.guessing) {
    bool right = walk.holds(args, units);
    UNROLL for (int i = 0; i < STAGES; i++) right &= checked[i] == pages[i];
    walk.guessing = false;
    if (!__all_sync(ALL_LANES, right)) return await_copies<0>(), false;
  }

  _Pragma("unroll 1") for (int tile = first; tile < end; tile += WARPS) {
    int ahead = tile + STAGES * WARPS, next_page = source.page(args, ahead + WARPS);
    await_copies<STAGES - 1>();
    __syncwarp();
    rows.attend<1>(args, ring + stage * TILE_BYTES, source.first_key() + tile * TILE_KEYS);
    __syncwarp();
    if (ahead < end) source.copy(args, ring + stage * TILE_BYTES, ahead, page);
    commit_copies();
    page = next_page, stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

  Partial& partial = *reinterpret_cast<Partial*>(ring);
  bool broken = units.sequence.overlong || source.met_bad_page;
  broken = __any_sync(ALL_LANES, broken);
  UNROLL for (int own = 0; own < rows.OWN; own++) {
    float sum = warp_sum<4>(rows.sum[own]);
    if (lane() % 4 == 0) partial.max_and_sum[rows.row(own)] = {rows.max[own], broken ? NAN : sum};
    rows.for_each_run(own, [&](int dimension, auto value) {
      Vector<float, WarpRows<ROWS>::RUN>::of(value).store(&partial.values[rows.row(own)][dimension]);
    });
  }
  return true;
}

// Counts this block in, and tells whether it is the last of `blocks`. If so, it sees what the others wrote.
INLINE bool arrives_last(u32* arrivals, int blocks) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(blocks - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == blocks - 1);
}

// Does this block's share of one unit of the current sequence, unless the walk was a wrong guess.
INLINE bool run_unit(const Args& args, Walk& walk, const Units& units, int unit) {
  int place = walk.place + unit * units.weight, offset = blockIdx.x * walk.share - place, first_block = blockIdx.x,
      blocks = 1;
  int begin = max(offset, 0), end = min(offset + walk.share, units.tiles);
  if (units.tiles <= args.unsplit) {
    if (offset > 0) return true;
    end = units.tiles;
  } else if (begin >= end) {
    return true;
  } else if (begin > 0 || end < units.tiles) {
    first_block = u32(place) / walk.share, blocks = u32(place + units.tiles - 1) / walk.share - first_block + 1;
  }
  int row_tile = unit < args.kv_heads ? 0 : u32(unit) / args.kv_heads, kv_head = unit - row_tile * args.kv_heads;
  int first_row = row_tile * ROWS, rows = min(ROWS, units.sequence.queries * RATIO - first_row);
  if (!attend(args, walk, units, kv_head, first_row, begin, end)) return false;
  __syncthreads();

  // A block has at most two split units: one that it starts, and one that it joins.
  auto partial_of = [&](int block) -> Partial& {
    return reinterpret_cast<Partial*>(args.partials)[2 * block + (block == first_block)];
  };
  auto destination = [&](int row) { return Destination(args, units.sequence, kv_head, first_row + row); };
  for_each_quad(rows, [&](int row, int dimension) {
    Quad quad;
    quad.merge<WARPS>(row, dimension, WARPS,
                      [](int i) -> Partial& { return *reinterpret_cast<Partial*>(shared_memory + i * WARP_BYTES); });
    if (blocks == 1) return quad.write(args, destination(row), dimension);
    *reinterpret_cast<float4*>(&partial_of(blockIdx.x).values[row][dimension]) = quad.values;
    if (dimension == 0) partial_of(blockIdx.x).max_and_sum[row] = {quad.max, quad.sum};
  });
  if (blocks == 1) return __syncthreads(), true;
  if (!arrives_last(args.arrivals + first_block, blocks)) return true;
  for_each_quad(rows, [&](int row, int dimension) {
    Destination to = destination(row);
    Quad quad;
    quad.merge<MERGE_BATCH>(row, dimension, blocks, [&](int i) -> Partial& { return partial_of(first_block + i); });
    quad.write(args, to, dimension);
  });
  return true;
}

// The tokens of no sequence see no key.
INLINE void write_padding(const Args& args) {
  int first = clamp(args.query_offsets(0), 0, args.tokens),
      end = clamp(args.query_offsets(args.sequences), first, args.tokens);
  for (int i = blockIdx.x; i < args.tokens - (end - first); i += gridDim.x) {
    int token = i < first ? i : i + (end - first);
    for_each_quad(args.kv_heads * RATIO,
                  [&](int head, int dimension) { Quad().write(args, Destination(args, token, head), dimension); });
  }
}

// Does this block's share of the line, and tells whether it has. A guess must be checked within the first sequence.
INLINE bool run_share(const Args& args, bool guessing) {
  if (args.sequences > 32) prefetch_lengths(args);
  Walk walk{.total = measure_line(args, 0).x, .guessing = guessing};
  walk.share = ceil_div(walk.total, gridDim.x);
  int begin = blockIdx.x * walk.share, end = begin + walk.share;
  int sequence =
      args.sequences == 1 ? 0 : find_sequence(args, begin, walk.place, [&](int i) { return Units(args, i).size(); });
  for (; sequence < args.sequences && walk.place < end; sequence++) {
    Units units(args, sequence);
    int unit = u32(max(begin - walk.place, 0)) / units.weight;
    for (; unit < units.count && walk.place + unit * units.weight < end; unit++) {
      if (!run_unit(args, walk, units, unit)) return false;
    }
    if (walk.guessing) break;
    walk.place += units.size();
  }
  if (walk.guessing) await_inputs();
  return !walk.guessing;
}

KERNEL(attention_decode, THREADS, BLOCKS_PER_SM) {
  if (!GUESS) await_inputs();
  _Pragma("unroll 1") for (bool guessing = GUESS; !run_share(args, guessing); guessing = false) __syncwarp();
  if (args.query_offsets) write_padding(args);
}
