// Softmax over [outer, axis, inner], with every element held in a register between its one read and its one write.
//
// A team takes ACROSS vectors along the inner axis and the whole of the softmax axis: DOWN threads in each of `parts`
// blocks, ITEMS vectors a thread. If the axis is the contiguous one, vectors run ALONG it instead, as they do through a
// few interleaved slices, whose values then recur with a PERIOD. A team is part of a warp, a block or a cluster; small
// teams take REPEAT turns at once, to keep enough loads in flight. A team too large for a cluster runs twice: once to
// leave its blocks' statistics in memory, and once to finish. If they are many, a few blocks merge them in between.
#include "cluster.cuh"

struct Args {
  Tensor<const T, 2> x;
  Tensor<T, 2> out;
  const float2* recalled;  // [team][part][column], of the pass before
  float2* statistics;
  i64 inner, teams, teams_per_outer;
  int length, padded, parts, recalled_parts;
};

enum Pass { WHOLE, MEASURE, MERGE, FINISH };
constexpr bool STORES = PASS == WHOLE || PASS == FINISH;
using Item = Vector<T, WIDTH>;
// The slices that one thread has a share of, and that one team takes.
constexpr int SLICES = ALONG ? PERIOD : WIDTH, COLUMNS = ACROSS * SLICES;
constexpr int TEAM = ACROSS * DOWN, TEAM_LANES = TEAM < 32 ? TEAM : 32;

// The largest of some values, and the sum of their exponentials beside it.
struct Stats {
  float max, sum;

  INLINE Stats(float2 pair = {LOWEST, 0}) : max(pair.x), sum(pair.y) {}
  INLINE operator float2() const { return {max, sum}; }

  template <int N, class F>
  static INLINE Stats merge(F part) {
    Stats parts[N], all;
    UNROLL for (int i = 0; i < N; i++) parts[i] = part(i), all.max = fmaxf(all.max, parts[i].max);
    UNROLL for (int i = 0; i < N; i++) all.sum += parts[i].sum * fast_exp(parts[i].max - all.max);
    return all;
  }
};

// value((i + by) % PERIOD), without indexing registers.
template <class F>
INLINE float turned(int i, u32 by, F value) {
  float chosen = value(i);
  UNROLL for (int step = 1; step < PERIOD; step++) chosen = by == step ? value((i + step) % PERIOD) : chosen;
  return chosen;
}

// One thread's share of its team's slices. It counts them from that of its first value, which is the team's `phase`.
struct Share {
  Item items[ITEMS];
  // An unaligned contiguous slice has fewer than WIDTH values before its first vector and after its last.
  float edges[2] = {-INFINITY, -INFINITY};
  const T* x;
  T* out;
  int first, count = 0, edge_places[2] = {-1, -1};
  bool active;

  INLINE void locate(const Args& args, i64 team, int part) {
    i64 outer = ALONG || args.teams_per_outer == 1 ? team : team / args.teams_per_outer;
    i64 column = ALONG ? 0 : ((team - outer * args.teams_per_outer) * ACROSS + threadIdx.x % ACROSS) * WIDTH;
    int down = threadIdx.x % TEAM / ACROSS;
    x = args.x.at(outer) + column, out = args.out.at(outer) + column;
    first = part * DOWN * ITEMS + down, active = team < args.teams && column < args.inner;
    if (active) count = args.length / (ALONG ? WIDTH : 1);
    if (RAGGED && active) {
      int head = min(int(-(u64(x) / sizeof(T)) % WIDTH), args.length);
      count = (args.length - head) / WIDTH;
      if (first < head) edge_places[0] = first;
      if (int place = head + count * WIDTH + first; place < args.length) edge_places[1] = place;
      skipped = head;
    }
    phase = u32(skipped + first * WIDTH) % PERIOD;
  }

  INLINE i64 offset(int i, i64 stride) const {
    return ALONG ? skipped + (first + i * DOWN) * WIDTH : (first + i * DOWN) * stride;
  }

  INLINE void load(const Args& args) {
    UNROLL for (int i = 0; i < ITEMS; i++) {
      items[i] = Item::of([](int) { return -INFINITY; });
      if (first + i * DOWN < count) items[i] = Item::load(x + offset(i, args.x.stride[1]));
    }
    UNROLL for (int i = 0; i < 2 * RAGGED; i++) {
      if (edge_places[i] >= 0) edges[i] = widen(x[edge_places[i]]);
    }
  }

  // Calls use(slice, value) for everything that this thread holds.
  template <class Use>
  INLINE void each(Use use) const {
    UNROLL for (int i = 0; i < ITEMS * WIDTH; i++) use(slice_of(i / WIDTH, i % WIDTH), items[i / WIDTH][i % WIDTH]);
    UNROLL for (int i = 0; i < 2 * RAGGED; i++) {
      UNROLL for (int slice = 0; slice < SLICES; slice++) use(slice, edge_slice(i) == slice ? edges[i] : -INFINITY);
    }
  }

  // Keeps the compiler from holding on to widened values between passes, which would double the registers. It cannot
  // know that blockIdx.y is zero.
  INLINE void forget() {
    if constexpr (Item::PAIRED && ITEMS > 4) {
      UNROLL for (int i = 0; i < ITEMS * WIDTH / 2; i++) {
        asm volatile("add.u32 %0, %0, %1;" : "+r"(reinterpret_cast<u32*>(items)[i]) : "r"(blockIdx.y));
      }
    }
  }

  // The statistics of this warp's part of the team.
  INLINE void measure(Stats (&stats)[SLICES]) {
    Stats own[SLICES];
    u32 back = (PERIOD - phase) % PERIOD;
    each([&](int slice, float x) { own[slice].max = fmaxf(own[slice].max, x); });
    UNROLL for (int i = 0; i < SLICES; i++) {
      stats[i].max = warp_max<TEAM_LANES, ACROSS>(turned(i, back, [&](int j) { return own[j].max; }));
    }
    UNROLL for (int i = 0; i < SLICES; i++) own[i].max = turned(i, phase, [&](int j) { return stats[j].max; });
    forget();
    each([&](int slice, float x) { own[slice].sum += fast_exp(x - own[slice].max); });
    UNROLL for (int i = 0; i < SLICES; i++) {
      stats[i].sum = warp_sum<TEAM_LANES, ACROSS>(turned(i, back, [&](int j) { return own[j].sum; }));
    }
    forget();
  }

  INLINE void store(const Args& args, const Stats (&stats)[SLICES]) const {
    float maxima[SLICES], norms[SLICES];
    UNROLL for (int i = 0; i < SLICES; i++) {
      maxima[i] = turned(i, phase, [&](int j) { return stats[j].max; });
      norms[i] = softmax_norm<LOG>(turned(i, phase, [&](int j) { return stats[j].sum; }));
    }
    auto result = [&](int slice, float x) {
      return LOG ? x - maxima[slice] - norms[slice] : fast_exp(x - maxima[slice]) * norms[slice];
    };
    UNROLL for (int i = 0; i < ITEMS; i++) {
      Item item = Item::of([&](int j) { return result(slice_of(i, j), items[i][j]); });
      if (first + i * DOWN < count) item.store(out + offset(i, args.out.stride[1]));
    }
    UNROLL for (int i = 0; i < 2 * RAGGED; i++) {
      float value = turned(0, edge_slice(i), [&](int slice) { return result(slice, edges[i]); });
      if (edge_places[i] >= 0) out[edge_places[i]] = narrow<T>(value);
    }
  }

  INLINE void pad(const Args& args, int part) const {
    for (int place = args.length + part * DOWN + threadIdx.x % TEAM / ACROSS; active && place < args.padded;
         place += args.parts * DOWN) {
      Vector<T, (ALONG ? 1 : WIDTH)>::of([](int) {
        return LOG ? -INFINITY : 0;
      }).store(out + place * args.out.stride[1]);
    }
  }

 private:
  int skipped = 0;
  u32 phase;

  static constexpr int slice_of(int item, int i) { return (item * DOWN * WIDTH + i) % SLICES; }
  INLINE u32 edge_slice(int i) const { return (edge_places[i] + PERIOD - phase) % PERIOD; }
};

// The statistics that an earlier pass left, merged over this warp's part of the team. The blocks of a MERGE share them
// out.
INLINE void recall(const Args& args, i64 team, int own_part, Stats (&stats)[SLICES]) {
  int first = threadIdx.x / ACROSS + (PASS == MERGE ? own_part * DOWN : 0),
      step = PASS == MERGE ? args.parts * DOWN : DOWN;
  for (int part = first; part < args.recalled_parts; part += step) {
    const float2* left = args.recalled + (team * args.recalled_parts + part) * COLUMNS + threadIdx.x % ACROSS * SLICES;
    UNROLL for (int i = 0; i < SLICES; i++) stats[i] =
        Stats::merge<2>([&](int j) { return j ? Stats(left[i]) : stats[i]; });
  }
  UNROLL for (int i = 0; i < SLICES; i++) {
    float most = warp_max<TEAM_LANES, ACROSS>(stats[i].max);
    stats[i] = float2{most, warp_sum<TEAM_LANES, ACROSS>(stats[i].sum * fast_exp(stats[i].max - most))};
  }
}

// Merges the warps of a block and then the blocks of a cluster, a thread to a column.
INLINE void share_stats(const Args& args, Stats (&stats)[SLICES]) {
  __shared__ float2 of_warp[THREADS / 32][COLUMNS], of_block[COLUMNS];
  int own = threadIdx.x % ACROSS * SLICES;
  UNROLL for (int i = 0; i < SLICES && lane() < ACROSS; i++) of_warp[threadIdx.x / 32][own + i] = stats[i];
  __syncthreads();
  for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
    of_block[column] = Stats::merge<THREADS / 32>([&](int i) { return of_warp[i][column]; });
    if (!STORES) args.statistics[i64(blockIdx.x) * COLUMNS + column] = of_block[column];
  }
  cluster_sync();
  if constexpr (CLUSTER > 1) {
    for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
      of_warp[0][column] = Stats::merge<CLUSTER>([&](int rank) { return in_block(rank, of_block[column]); });
    }
    __syncthreads();
    cluster_arrive();
  }
  UNROLL for (int i = 0; i < SLICES; i++) stats[i] = (CLUSTER > 1 ? of_warp[0] : of_block)[own + i];
}

KERNEL(softmax, THREADS, BLOCKS_PER_SM) {
  static_assert(TEAM <= 32 || (TEAM == THREADS && REPEAT == 1));
  // The last pass goes backwards, to find the end of the first still in L2.
  u32 block = PASS == FINISH ? gridDim.x - 1 - blockIdx.x : blockIdx.x, parts = PASS == WHOLE ? CLUSTER : args.parts;
  int part = block % parts;
  i64 first_team = i64(block / parts) * REPEAT * (THREADS / TEAM) + threadIdx.x / TEAM;
  Share shares[REPEAT];
  UNROLL for (int i = 0; i < REPEAT; i++) shares[i].locate(args, first_team + i * (THREADS / TEAM), part);
  await_inputs();
  UNROLL for (int i = 0; i < REPEAT && PASS != MERGE; i++) shares[i].load(args);
  UNROLL for (Share& share : shares) {
    Stats stats[SLICES];
    PASS >= MERGE ? recall(args, first_team, part, stats) : share.measure(stats);
    if constexpr (TEAM > 32) share_stats(args, stats);
    if constexpr (STORES) share.store(args, stats);
  }
  if (STORES && args.padded > args.length) {
    UNROLL for (Share& share : shares) share.pad(args, part);
  }
  cluster_wait();
}
