// One read of a row of logits by a cluster, which yields its best k keys, its maximum and its sum. Each block takes an
// equal part of the row, in chunks that it streams through shared memory, and keeps its own candidates until the end.
#pragma once
#include "async.cuh"
#include "candidates.cuh"
#include "cluster.cuh"

constexpr int WIDTH = 16 / sizeof(Logit), CHUNK_VECTORS = 4, CHUNK_ITEMS = CHUNK_VECTORS * WIDTH;
using Logits = Vector<Logit, WIDTH>;

// One thread's share of a chunk, in shared memory that no other thread touches. Outside the part, its logits are -inf.
struct Chunk {
  Logits* vectors;  // THREADS apart
  int first_id;

  INLINE int id(int i) const { return first_id + u32(i) / WIDTH * WIDTH * THREADS + u32(i) % WIDTH; }
  INLINE float logit(int i) const {
    return widen(reinterpret_cast<const Logit*>(vectors + u32(i) / WIDTH * THREADS)[u32(i) % WIDTH]);
  }
  INLINE Key key(int i) const { return key_of(order_of(logit(i)), id(i)); }
};

// This block's part of a row, as aligned vectors. The first and last of a row may reach outside it.
struct Part {
  using Ring = Logits[STAGES][CHUNK_VECTORS][THREADS];

  const Logit* row;
  int columns, lead, begin, end, chunks;

  INLINE Part(const Logit* row, int columns) : row(row), columns(columns), lead(u64(row) % 16 / sizeof(Logit)) {
    int vectors = ceil_div(lead + columns, WIDTH), share = ceil_div(vectors, CLUSTER);
    begin = min(cluster_rank() * share, vectors), end = min(begin + share, vectors);
    chunks = max(ceil_div(end - begin, CHUNK_VECTORS * THREADS), 1);
  }

  INLINE int end_id() const { return min(end * WIDTH - lead, columns); }

  // Calls use(chunk, turn) for each chunk. On a pass that comes `again`, a part that fits the ring is there already.
  template <class Use>
  INLINE void for_each_chunk(Ring& ring, bool again, Use use) const {
    bool resident = again && chunks <= STAGES;
    _Pragma("unroll 1") for (int turn = 1 - STAGES; turn < chunks; turn++) {
      if (turn + STAGES - 1 < chunks && !resident) copy(chunk(ring, turn + STAGES - 1));
      commit_copies();
      await_copies<STAGES - 1>();
      if (turn >= 0) use(chunk(ring, turn), turn);
    }
  }

 private:
  // The first chunk, and then backwards from the last: a sorted row shows its best keys early, either way round.
  INLINE Chunk chunk(Ring& ring, u32 turn) const {
    int vector = begin + (turn ? chunks - turn : 0) * CHUNK_VECTORS * THREADS + threadIdx.x;
    return {&ring[turn % STAGES][0][threadIdx.x], vector * WIDTH - lead};
  }

  INLINE void copy(const Chunk& chunk) const {
    UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) {
      int id = chunk.id(v * WIDTH);
      Logits* to = chunk.vectors + v * THREADS;
      if (id >= 0 && id + WIDTH <= end_id()) {
        copy_async<16>(reinterpret_cast<char*>(to), row + id);
      } else {
        *to = id < end_id() ? edge(row, id, columns) : Logits::of([](int) { return -INFINITY; });
      }
    }
  }

  static __noinline__ Logits edge(const Logit* row, int id, int columns) {
    return Logits::of([&](int i) { return u32(id + i) < columns ? widen(row[id + i]) : -INFINITY; });
  }
};

// The n-th greatest of the warp's orders.
INLINE u32 warp_nth(u32 order, int n) {
  if (n == 32) return __reduce_min_sync(ALL_LANES, order);
  u32 reached;
  do {
    reached = __reduce_max_sync(ALL_LANES, order);
    n -= __popc(__ballot_sync(ALL_LANES, order == reached));
    order = order == reached ? 0 : order;
  } while (n > 0);
  return reached;
}

// What the first warp computes, for the whole block. Reads of other blocks are too slow to repeat in every warp.
template <class T, class Compute>
INLINE T once(T& shared, Compute compute) {
  if (threadIdx.x < 32) {
    T value = compute();
    if (threadIdx.x == 0) shared = value;
  }
  __syncthreads();
  return shared;
}

struct Selection {
  // A block with more keys than this cuts them back before the first block takes them.
  static constexpr int QUOTA = 32 * THREADS / CLUSTER < CAPACITY / 4 ? 32 * THREADS / CLUSTER : CAPACITY / 4;

  Part::Ring ring;
  Candidates candidates;
  Key first_key, last_kept, row_floor;
  float2 warp_stats[WARPS], stats, row_stats;
  alignas(16) u32 warp_orders[32], block_order, row_order;

  // The weight of a logit in a row whose largest is `max`.
  static INLINE float weight(float logit, float max, float inverse_temperature) {
    return fast_exp2((logit - max) * (inverse_temperature * LOG2_E));
  }

  // Reads this block's part, and returns the whole row's maximum and sum. No block may end before the others have
  // read from it.
  INLINE float2 read(const Part& part, int k, float inverse_temperature) {
    float most = LOWEST, sum = 0;
    Key threshold = 0;
    if (threadIdx.x == 0) candidates.count = 0;
    part.for_each_chunk(ring, false, [&](const Chunk& chunk, int turn) {
      Logits vectors[CHUNK_VECTORS];
      UNROLL for (int v = 0; v < CHUNK_VECTORS; v++) vectors[v] = chunk.vectors[v * THREADS];
      auto logit = [&](int i) { return vectors[i / WIDTH][i % WIDTH]; };
      float largest = -INFINITY, added = 0;
      UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) largest = fmaxf(largest, logit(i));
      if (largest > most) sum *= weight(most, largest, inverse_temperature), most = largest;
      UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) added += weight(logit(i), most, inverse_temperature);
      sum += added;
      if (turn == 0) threshold = estimate(largest, k);

      // One comparison settles all but ties with the threshold, and rows so short of logits that NaN or -inf may win.
      float least = logit_of(threshold);
      u32 pending = 0;
      if (!(least > -INFINITY)) {
        _Pragma("unroll 1") for (int i = 0; i < CHUNK_ITEMS; i++) {
          pending |= u32(u32(chunk.id(i)) < part.end_id() && chunk.key(i) >= threshold) << i;
        }
      } else if (largest > least || (largest == least && u32(threshold) <= ~u32(max(chunk.first_id, 0)))) {
        UNROLL for (int i = 0; i < CHUNK_ITEMS; i++) pending |= u32(logit(i) >= least) << i;
      }
      candidates.offer(k, threshold, pending, [&](int i) { return chunk.key(i); });
    });

    float2 own = merge_stats({most, sum}, inverse_temperature);
    if (lane() == 0) warp_stats[threadIdx.x / 32] = own;
    __syncthreads();
    own = merge_stats(lane() < WARPS ? warp_stats[lane()] : float2{LOWEST, 0}, inverse_temperature);
    bool crowded = candidates.count > QUOTA;
    if (CLUSTER == 1 || k == 1 || crowded) candidates.keep_best(k);
    if constexpr (CLUSTER == 1) return own;
    if (threadIdx.x == 0) stats = own, last_kept = crowded && candidates.count == k ? candidates.keys[k - 1] : 0;
    cluster_sync();
    return once(row_stats, [&] {
      Key theirs = in_block(lane() % CLUSTER, last_kept);
      float2 all = merge_stats(lane() < CLUSTER ? in_block(lane(), stats) : float2{LOWEST, 0}, inverse_temperature);
      theirs = warp_max_key(theirs);
      if (lane() == 0) row_floor = theirs;
      return all;
    });
  }

  // After a read with k = 1, the row's first key.
  INLINE Key first() {
    return once(first_key, [&] {
      Candidates& theirs = in_block(lane() % CLUSTER, candidates);
      Key key = theirs.keys[0];
      return warp_max_key(theirs.count ? key : 0);
    });
  }

  // In the first block alone: takes in the other blocks' candidates.
  INLINE void gather(int k) {
    if constexpr (CLUSTER > 1) {
      constexpr int TEAM = THREADS / CLUSTER;
      static_assert(32 * TEAM >= MOST_K);
      const Candidates& theirs = in_block(threadIdx.x / TEAM, candidates);
      auto key = [&](int i) { return theirs.keys[i * TEAM + threadIdx.x % TEAM]; };
      int own = threadIdx.x < TEAM ? 0 : ceil_div(max(theirs.count - int(threadIdx.x % TEAM), 0), TEAM);
      u32 pending = (1ull << own) - 1;
      // In a sorted row every block is crowded, and one block's k-th key rules out nearly all of the others'.
      Key threshold = row_floor;
      _Pragma("unroll 4") for (int i = 0; threshold && i < own; i++) pending ^= u32(key(i) < threshold) << i;
      candidates.offer(k, threshold, pending, key);
    }
  }

  // After that, the best k of the whole row, in order.
  INLINE const Key* best(int k) {
    if constexpr (CLUSTER > 1) candidates.keep_best(k);
    return candidates.keys;
  }

 private:
  static INLINE float2 merge_stats(float2 own, float inverse_temperature) {
    float most = warp_max(own.x);
    return {most, warp_sum(own.y * weight(own.x, most, inverse_temperature))};
  }

  // A first threshold, from each thread's largest logit: every block has its share of k at or above it.
  INLINE Key estimate(float largest, int k) {
    constexpr int SHOWN = 32 / WARPS;
    int of_block = ceil_div(k, CLUSTER), step = ceil_div(of_block, WARPS);
    // Each warp shows its step-th largest, and the next such if they are cheap. Every one vouches for `step` logits.
    u32 reached = 0;
    UNROLL for (int i = 1; i <= SHOWN; i++) {
      reached = i * step <= (i == 1 ? 32 : 4) ? warp_nth(order_of(largest), i * step) : 0;
      if (lane() == 0) warp_orders[threadIdx.x / 32 * SHOWN + i - 1] = reached;
    }
    __syncthreads();
    u32 shown = warp_orders[lane()];
    int ahead = 0;
    UNROLL for (u32 other : warp_orders) ahead += other >= shown;
    reached = __reduce_max_sync(ALL_LANES, ahead * step >= of_block ? shown : 0);
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) block_order = reached;
      cluster_sync();
      reached = once(row_order, [&] { return __reduce_min_sync(ALL_LANES, in_block(lane() % CLUSTER, block_order)); });
    }
    return reached > order_of(-INFINITY) ? Key(reached) << 32 : 0;
  }
};

static_assert(sizeof(Selection) <= SHARED_BYTES);
INLINE Selection& selection() { return *reinterpret_cast<Selection*>(shared_memory); }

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
