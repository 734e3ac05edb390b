// One read of a row of logits by a cluster, which yields its best k keys, its maximum and its sum. Each block takes an
// equal part of the row, in chunks that it holds in registers, and keeps its own candidates until the end.
#pragma once
#include "candidates.cuh"
#include "cluster.cuh"

constexpr int WIDTH = 16 / sizeof(Logit), CHUNK_VECTORS = 4, CHUNK_ITEMS = CHUNK_VECTORS * WIDTH;

// This block's part of a row, as aligned vectors. The first and last of a row may reach outside it.
struct Part {
  const Logit* row;
  int columns, lead, begin, end;

  INLINE Part(const Logit* row, int columns) : row(row), columns(columns), lead(u64(row) % 16 / sizeof(Logit)) {
    int vectors = ceil_div(lead + columns, WIDTH), share = ceil_div(vectors, CLUSTER);
    begin = min(cluster_rank() * share, vectors), end = min(begin + share, vectors);
  }

  INLINE int chunks() const { return ceil_div(end - begin, CHUNK_VECTORS * THREADS); }
};

// One thread's share of a chunk. Outside the part, its logits are -inf.
struct Chunk {
  Vector<Logit, WIDTH> vectors[CHUNK_VECTORS];
  int first_id;

  INLINE Chunk(const Part& part, int index) {
    int first = part.begin + index * CHUNK_VECTORS * THREADS + threadIdx.x;
    first_id = first * WIDTH - part.lead;
    UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) {
      int at = id(v * WIDTH);
      vectors[v] = Vector<Logit, WIDTH>::of([](int) { return -INFINITY; });
      if (first + v * THREADS >= part.end) continue;
      if (at >= 0 && at + WIDTH <= part.columns) {
        vectors[v] = Vector<Logit, WIDTH>::load(part.row + at);
      } else {
        vectors[v] = Vector<Logit, WIDTH>::of([&](int i) { return u32(at + i) < part.columns ? widen(part.row[at + i]) : -INFINITY; });
      }
    }
  }

  INLINE int id(int i) const { return first_id + i / WIDTH * WIDTH * THREADS + i % WIDTH; }
  INLINE float operator[](int i) const { return vectors[i / WIDTH][i % WIDTH]; }
  INLINE Key key(int i) const { return key_of(order_of((*this)[i]), id(i)); }
};

struct Selection {
  Candidates candidates;
  // What the other blocks of the cluster read.
  Key best[CLUSTER > 1 ? MOST_K : 1];
  float2 warp_stats[WARPS], stats;
  u32 warp_orders[WARPS];

  // The weight of a logit in a row whose largest is `max`.
  static INLINE float weight(float logit, float max, float inverse_temperature) {
    return fast_exp2((logit - max) * (inverse_temperature * LOG2_E));
  }

  // Reads this block's part. Afterwards every block must call `release` before it ends.
  INLINE void read(const Part& part, int k, float inverse_temperature) {
    float most = LOWEST, sum = 0;
    Key threshold = 0;
    int end_id = min(part.end * WIDTH - part.lead, part.columns), chunks = part.chunks();
    Chunk next(part, 0);
    if (threadIdx.x == 0) candidates.count = 0;
    // The first chunk, and then backwards from the last: a sorted row shows its best keys early, either way round.
    _Pragma("unroll 1") for (int turn = 0; turn < max(chunks, 1); turn++) {
      Chunk chunk = next;
      if (turn + 1 < chunks) next = Chunk(part, chunks - 1 - turn);
      float largest = -INFINITY, added = 0;
      UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) largest = fmaxf(largest, chunk[i]);
      if (largest > most) sum *= weight(most, largest, inverse_temperature), most = largest;
      UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) added += weight(chunk[i], most, inverse_temperature);
      sum += added;
      if (turn == 0) threshold = estimate(largest, k);

      // One comparison settles all but ties with the threshold, and rows so short of logits that NaN or -inf may win.
      float least = logit_of(threshold);
      u32 pending = 0;
      UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) pending |= u32(chunk[i] >= least) << i;
      if (!(least > -INFINITY)) {
        pending = 0;
        UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) pending |= u32(u32(chunk.id(i)) < end_id && chunk.key(i) >= threshold) << i;
      } else if (largest == least && chunk.first_id > id_of(threshold) && u32(threshold)) {
        pending = 0;
      }
      candidates.offer<CHUNK_ITEMS>(k, threshold, pending, [&](int i) { return chunk.key(i); });
    }

    float2 own = merge_stats({most, sum}, inverse_temperature);
    if (lane() == 0) warp_stats[threadIdx.x / 32] = own;
    __syncthreads();
    own = merge_stats(lane() < WARPS ? warp_stats[lane()] : float2{LOWEST, 0}, inverse_temperature);
    if (threadIdx.x == 0) stats = own;
    candidates.keep_best(k);
    for (int i = threadIdx.x; CLUSTER > 1 && i < k; i += THREADS) best[i] = i < candidates.count ? candidates.keys[i] : 0;
    cluster_sync();
  }

  // Leaves the best k of the whole row in `candidates.keys`, in order, and returns the row's maximum and sum.
  INLINE float2 merge(int k, float inverse_temperature) {
    float2 row = lane() < CLUSTER ? in_block(lane(), stats) : float2{LOWEST, 0};
    if constexpr (CLUSTER > 1) {
      constexpr int OWN = ceil_div(CLUSTER * MOST_K, THREADS);
      // Each block has its share of k at or above this.
      Key threshold = ~warp_max_key(~in_block(lane() % CLUSTER, best[ceil_div(k, CLUSTER) - 1])), keys[OWN];
      UNROLL for (int i = 0; i < OWN; i++) {
        int place = (i * THREADS + threadIdx.x) / CLUSTER, rank = threadIdx.x % CLUSTER;
        keys[i] = place < k && rank != cluster_rank() ? in_block(rank, best[place]) : 0;
      }
      u32 pending = 0;
      UNROLL for (int i = 0; i < OWN; i++) pending |= u32(keys[i] >= max(threshold, 1ull)) << i;
      candidates.offer<OWN>(k, threshold, pending, [&](int i) { return keys[i]; });
      candidates.keep_best(k);
    }
    return merge_stats(row, inverse_temperature);
  }

  // Keeps this block's shared memory alive until the others have read it.
  static INLINE void release() { cluster_arrive_relaxed(), cluster_wait(); }

 private:
  static INLINE float2 merge_stats(float2 own, float inverse_temperature) {
    float most = warp_max(own.x);
    return {most, warp_sum(own.y * weight(own.x, most, inverse_temperature))};
  }

  // A first threshold from each thread's largest logit: every warp has its share of k at or above it.
  INLINE Key estimate(float largest, int k) {
    u32 order = order_of(largest), reached = 0;
    for (int wanted = k <= THREADS ? ceil_div(k, WARPS) : 0; wanted > 0;) {
      reached = __reduce_max_sync(ALL_LANES, order);
      wanted -= __popc(__ballot_sync(ALL_LANES, order == reached));
      order = order == reached ? 0 : order;
    }
    if (lane() == 0) warp_orders[threadIdx.x / 32] = reached;
    __syncthreads();
    reached = __reduce_min_sync(ALL_LANES, warp_orders[lane() % WARPS]);
    return reached > order_of(-INFINITY) ? Key(reached) << 32 : 0;
  }
};

extern __shared__ Selection selections[];
static_assert(sizeof(Selection) <= SHARED_BYTES);

// The sum of `x` over the threads before this one, and over all of them.
INLINE float2 block_scan(float x) {
  __shared__ float warp_totals[WARPS];
  float through = x;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    float earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane() >= step) through += earlier;
  }
  float before = __shfl_up_sync(ALL_LANES, through, 1);
  if (lane() == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  float total = lane() < WARPS ? warp_totals[lane()] : 0;
  return {warp_sum(lane() < threadIdx.x / 32 ? total : 0) + (lane() ? before : 0), warp_sum(total)};
}
