// A block's best k keys so far. Keys that pass a threshold gather in shared memory. When that fills, a bucket sort cuts
// them back to k and raises the threshold, and the keys that found no room are offered again. None is ever dropped
// unless k better ones exist.
#pragma once
#include "rank.cuh"

constexpr int WARPS = THREADS / 32;

INLINE Key warp_max_key(Key key) {
  u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
  return Key(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? u32(key) : 0);
}

struct Candidates {
  static constexpr int OWN = CAPACITY / THREADS, BUCKETS = 2 * THREADS;
  // Keys in one bucket are ranked against each other, so a crowded bucket is first divided again.
  static constexpr int CROWDED = 96;

  Key keys[CAPACITY];
  Key extremes[2][WARPS];
  int starts[BUCKETS + 2], warp_totals[WARPS];
  int count, last_bucket;

  // Adds key_at(i) for each bit i that is set in a thread's `pending`. The whole block calls this.
  template <class KeyAt>
  INLINE void offer(int k, Key& threshold, u32 pending, KeyAt key_at) {
    while (true) {
      int place = pending ? atomicAdd(&count, __popc(pending)) : 0;
      for (; pending && place < CAPACITY; pending &= pending - 1) keys[place++] = key_at(__ffs(pending) - 1);
      if (!__syncthreads_or(pending)) return;
      keep_best(k);
      threshold = keys[k - 1];
      for (u32 rest = pending; rest; rest &= rest - 1) {
        if (key_at(__ffs(rest) - 1) < threshold) pending ^= rest & -rest;
      }
    }
  }

  // Leaves the best k, or all if there are fewer, in order. The whole block calls this, after a barrier.
  __noinline__ void keep_best(int k) {
    int held = min(count, CAPACITY);
    k = min(k, held);
    held <= THREADS / 4 ? rank_all(k, held) : sort_by_buckets(k, held);
    if (threadIdx.x == 0) count = k;
    __syncthreads();
  }

 private:
  // Four threads count the keys that come before one key.
  INLINE void rank_all(int k, int held) {
    Key own = keys[threadIdx.x / 4];
    int place = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x % 4; i < held && threadIdx.x / 4 < held; i += 4) place +=
        keys[i] > own;
    place += __shfl_xor_sync(ALL_LANES, place, 1), place += __shfl_xor_sync(ALL_LANES, place, 2);
    __syncthreads();
    if (threadIdx.x % 4 == 0 && threadIdx.x / 4 < held && place < k) keys[place] = own;
  }

  INLINE void sort_by_buckets(int k, int held) {
    int me = warp();
    Key own[OWN], high = 0, low = ~0ull;
    auto each = [&](auto use) {
      UNROLL for (int i = 0; i < OWN && i * THREADS < held; i++) {
        if (i * THREADS + threadIdx.x < held) use(i);
      }
    };
    each([&](int i) { own[i] = keys[i * THREADS + threadIdx.x], high = max(high, own[i]), low = min(low, own[i]); });
    high = warp_max_key(high), low = warp_max_key(~low);
    if (lane() == 0) extremes[0][me] = high, extremes[1][me] = low;
    clear();
    high = warp_max_key(extremes[0][lane() % WARPS]), low = ~warp_max_key(extremes[1][lane() % WARPS]);

    // Buckets divide [low, high] evenly, best first, after a first one for the keys above it.
    int buckets[OWN], places[OWN];
    while (true) {
      int shift = max(64 - __clzll(high - low) - (30 - __clz(BUCKETS)), 0);
      each([&](int i) {
        buckets[i] = own[i] > high ? 0 : own[i] < low ? BUCKETS : 1 + int((high - own[i]) >> shift);
        if (buckets[i] < BUCKETS) places[i] = atomicAdd(&starts[buckets[i]], 1);
      });
      scan(k, me);
      int last = last_bucket;
      if (starts[last + 1] - starts[last] <= CROWDED) break;
      high -= Key(last - 1) << shift, low = high - min(high - low, (1ull << shift) - 1);
      __syncthreads();
      clear();
    }
    int last = last_bucket;
    each([&](int i) {
      if (buckets[i] <= last) keys[starts[buckets[i]] + places[i]] = own[i];
    });
    __syncthreads();
    each([&](int i) {
      places[i] = buckets[i] <= last ? starts[buckets[i]] : k;
      for (int j = places[i], end = buckets[i] <= last ? starts[buckets[i] + 1] : 0; j < end; j++)
        places[i] += keys[j] > own[i];
    });
    __syncthreads();
    each([&](int i) {
      if (places[i] < k) keys[places[i]] = own[i];
    });
  }

  INLINE void clear() {
    starts[2 * threadIdx.x] = starts[2 * threadIdx.x + 1] = 0;
    __syncthreads();
  }

  // Turns the buckets' sizes into their starts, and finds the bucket of the k-th key.
  INLINE void scan(int k, int me) {
    __syncthreads();
    int bucket = 2 * threadIdx.x, even = starts[bucket], both = even + starts[bucket + 1], end = warp_scan(both);
    if (lane() == 31) warp_totals[me] = end;
    __syncthreads();
    end += __reduce_add_sync(ALL_LANES, lane() < me ? warp_totals[lane()] : 0);
    int start = end - both;
    starts[bucket] = start, starts[bucket + 1] = start + even;
    if (start < k && k <= end) last_bucket = bucket + (k > start + even);
    __syncthreads();
  }
};
