// Rotation, and the places of a KV cache, for the kernels that write one.
#pragma once
#include "primitives/common.cuh"

using Cache = launcher::Cache;
using CacheSlot = launcher::CacheSlot;          // i32 or u64
constexpr int KEY_CHUNK = launcher::KEY_CHUNK;  // the dimensions in a chunk of a key-packed key, or zero

// A half of the cache is found by its index, which takes one load where a choice between two fields would take both.
enum Half { KEYS, VALUES };

// A token's heads are numbered through the queries, the keys and then the values.
struct Heads {
  Tensor<Cache, 4> halves[2];     // [pages][kv_heads][page_slots][chunks]
  Tensor<const float> scales[2];  // [kv_heads]
  Tensor<const float> cos;        // [table_positions]
  Tensor<const float> sin;
  Tensor<const int> positions;    // [tokens]
  Tensor<const CacheSlot> slots;  // [tokens]
  int q_heads;
  int kv_heads;
  int pages;
  int page_slots;
  int pairs;  // of dimensions, that are rotated
  int table_positions;

  INLINE int rotated_pairs(int head) const { return head < q_heads + kv_heads ? pairs : 0; }

  INLINE void prefetch_angles(u32 position, int pair) const {
    if (position >= table_positions) return;
    prefetch_line(cos.at(position) + pair);
    prefetch_line(sin.at(position) + pair);
  }

  INLINE float2 rotated(u32 position, int pair, float2 x) const {
    if (position >= table_positions) return {NAN, NAN};
    float cosine = cos.at(position)[pair];
    float sine = sin.at(position)[pair];
    return {x.x * cosine - x.y * sine, x.y * cosine + x.x * sine};
  }
};

// A slot that needs more than an int becomes negative, and so is skipped.
INLINE int as_slot(int slot) { return slot; }
INLINE int as_slot(u64 slot) { return slot >> 31 ? -1 : int(slot); }

// Where one token's key or value head goes.
struct CachePlace {
  Cache* start = nullptr;  // stays null if the slot is out of range
  i64 chunk_stride;
  float scale;

  INLINE CachePlace(const Heads& heads, int token, int head) {
    constexpr int CHUNK_AXIS = 3;
    Half half = head >= heads.q_heads + heads.kv_heads ? VALUES : KEYS;
    int kv_head = head - heads.q_heads - half * heads.kv_heads;
    int slot = as_slot(heads.slots(token));
    int page = u32(slot) / heads.page_slots;
    if (slot >= 0 && page < heads.pages) start = heads.halves[half].at(page, kv_head, u32(slot) % heads.page_slots);
    // Values are never packed, so their chunks follow each other.
    chunk_stride = half == VALUES ? KEY_CHUNK : heads.halves[KEYS].stride[CHUNK_AXIS];
    scale = heads.scales[half] ? heads.scales[half](kv_head) : 1;
  }

  INLINE void store(u32 dimension, float x) const { store(dimension, Vector<float, 1>{x}); }

  // The vector must lie in one chunk, and be aligned there.
  template <int N>
  INLINE void store(u32 dimension, Vector<float, N> x) const {
    i64 offset = KEY_CHUNK ? dimension / KEY_CHUNK * chunk_stride + dimension % KEY_CHUNK : dimension;
    if (start)
      Vector<Cache, N>::of([&](int i) { return sizeof(Cache) == 1 ? x[i] / scale : x[i]; }).store(start + offset);
  }
};
