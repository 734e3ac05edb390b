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

  // Tries to add the keys whose bits are set in `pending`, and leaves set those that found no room.
  template <int N, class KeyAt>
  INLINE void push(u32& pending, KeyAt key_at) {
    if (!pending) return;
    int place = atomicAdd(&count, __popc(pending));
    UNROLL for (int i = 0; i < N; i++) {
      if (pending >> i & 1 && place < CAPACITY) keys[place++] = key_at(i), pending ^= 1u << i;
    }
  }

  // Adds those of each thread's N keys that are marked in `pending`. The whole block calls this.
  template <int N, class KeyAt>
  INLINE void offer(int k, Key& threshold, u32 pending, KeyAt key_at) {
    while (true) {
      push<N>(pending, key_at);
      if (!__syncthreads_or(pending)) return;
      keep_best(k);
      threshold = keys[k - 1];
      UNROLL for (int i = 0; i < N; i++) pending &= ~(u32(key_at(i) < threshold) << i);
    }
  }

  // Leaves the best k, or all if there are fewer, in order. The whole block calls this, after a barrier.
  __noinline__ void keep_best(int k) {
    int held = min(count, CAPACITY), me = warp();
    if (held == 0) return;
    k = min(k, held);
    Key own[OWN], high = 0, low = ~0ull;
    auto each = [&](auto use) {
      UNROLL for (int i = 0; i < OWN; i++) {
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
      for (int j = places[i], end = buckets[i] <= last ? starts[buckets[i] + 1] : 0; j < end; j++) places[i] += keys[j] > own[i];
    });
    __syncthreads();
    each([&](int i) {
      if (places[i] < k) keys[places[i]] = own[i];
    });
    if (threadIdx.x == 0) count = k;
    __syncthreads();
  }

 private:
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
