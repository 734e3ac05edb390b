// Rotation, and the places of a KV cache, for the kernels that write one.
#pragma once
#include "common.cuh"

// Heads are numbered through the queries, the keys and then the values.
struct Heads {
  Tensor<Cache, 4> halves[2];
  Tensor<const float> scales[2], cos, sin;
  Tensor<const int> positions, slots;
  int q_heads, kv_heads, pages, page_slots, pairs, table_positions;

  // The pairs of dimensions that are rotated in a head.
  INLINE int rotated_pairs(int head) const { return head < q_heads + kv_heads ? pairs : 0; }

  INLINE void prefetch_angles(u32 position, int pair) const {
    if (position < table_positions) prefetch(cos.at(position) + pair), prefetch(sin.at(position) + pair);
  }

  INLINE float2 rotated(u32 position, int pair, float2 x) const {
    if (position >= table_positions) return {NAN, NAN};
    float c = cos.at(position)[pair], s = sin.at(position)[pair];
    return {x.x * c - x.y * s, x.y * c + x.x * s};
  }
};

// Where one token's key or value head goes.
struct CachePlace {
  Cache* head = nullptr;  // if the slot is out of range
  i64 chunk_stride;
  float scale;

  INLINE CachePlace(const Heads& heads, int token, int index) {
    int half = index >= heads.q_heads + heads.kv_heads, kv_head = index - heads.q_heads - half * heads.kv_heads;
    int slot = heads.slots(token), page = u32(slot) / heads.page_slots;
    if (slot >= 0 && page < heads.pages) head = heads.halves[half].at(page, kv_head, u32(slot) % heads.page_slots);
    chunk_stride = half ? KEY_CHUNK : heads.halves[0].stride[3];
    scale = heads.scales[half] ? heads.scales[half](kv_head) : 1;
  }

  INLINE void store(u32 dimension, float x) const {
    i64 offset = KEY_CHUNK ? dimension / KEY_CHUNK * chunk_stride + dimension % KEY_CHUNK : dimension;
    if (head) head[offset] = narrow<Cache>(sizeof(Cache) == 1 ? x / scale : x);
  }
};
