// A tile of 16 keys with their values: how a warp brings it from any cache layout to shared memory, and from there to
// tensor-core operands.
#pragma once
#include "attention.cuh"
#include "mma.cuh"

constexpr int TILE_KEYS = 16;
constexpr bool EIGHT_BIT = sizeof(Cache) == 1;
// Heads are padded with zeros to whole operands.
constexpr int PADDED_DIM = round_up(DIM, EIGHT_BIT ? 32 : 16), KEY_BYTES = PADDED_DIM * sizeof(Cache);
using KeyRows = SharedRows<KEY_BYTES>;
constexpr int HALF_TILE_BYTES = TILE_KEYS * KeyRows::STRIDE, TILE_BYTES = 2 * HALF_TILE_BYTES;

// Where a byte of a key lies in half a tile. Keys that come in chunks stay in chunks, so that copies run straight.
template <int CHUNK>
INLINE int place_of(int key, int byte) {
  return CHUNK < DIM ? (u32(byte) / 16 * TILE_KEYS + key) * 16 + u32(byte) % 16 : KeyRows::offset(key, byte);
}

// One KV head of one sequence. Tiles start at multiples of 16 keys; keys outside `keys` become zeros, whatever the
// cache and the page table hold there.
struct TileSource {
  int sequence, kv_head;
  Keys keys;
  bool met_bad_page = false;

  INLINE int first_key() const { return keys.begin / TILE_KEYS * TILE_KEYS; }
  INLINE int tiles() const { return ceil_div(keys.end - first_key(), TILE_KEYS); }

  // The page of the tile, or with small pages that of its key lane % 16. Callers ask a tile ahead, to hide the load.
  INLINE int page(const Args& args, int tile) const {
    if constexpr (PAGE == 0) {
      return sequence;
    } else {
      int key = first_key() + tile * TILE_KEYS + (PAGE < TILE_KEYS ? lane() % TILE_KEYS : 0);
      return key < keys.end ? args.page_table(sequence, u32(key) / PAGE) : 0;
    }
  }

  INLINE void copy(const Args& args, char* to, int tile, int page) {
    copy_half<KEY_CHUNK>(args, args.k, to, first_key() + tile * TILE_KEYS, page);
    copy_half<DIM>(args, args.v, to + HALF_TILE_BYTES, first_key() + tile * TILE_KEYS, page);
  }

 private:
  // Lanes follow each other in memory: along a key, or across keys if those are packed in chunks.
  template <int CHUNK>
  INLINE void copy_half(const Args& args, const Tensor<const Cache, 4>& cache, char* to, int first, int pages) {
    constexpr int PER_KEY = KEY_BYTES / COPY_BYTES, VALUES = COPY_BYTES / sizeof(Cache),
                  STEPS = TILE_KEYS * PER_KEY / 32;
    constexpr bool SMALL_PAGES = PAGE > 0 && PAGE < TILE_KEYS;
    i64 slot_stride = SLOTS_ADJACENT ? CHUNK : cache.stride[2];
    const Cache* base = cache.at(SMALL_PAGES ? 0 : pages, kv_head) + (PAGE ? first & (PAGE - 1) : first) * slot_stride;
    // Where a step covers whole keys, or whole chunks of all keys, each lane moves on by a constant.
    constexpr bool REGULAR = CHUNK < DIM || 32 % PER_KEY == 0;
    u32 own = lane();
    _Pragma("unroll (COPY_BYTES >= 8 ? STEPS : 1)") for (int step = 0; step < STEPS; step++) {
      u32 flat = 32 * step + own;
      int key = CHUNK < DIM ? own % TILE_KEYS : REGULAR ? own / PER_KEY + step * (32 / PER_KEY) : flat / PER_KEY;
      int piece = CHUNK < DIM ? own / TILE_KEYS + 2 * step : (REGULAR ? own : flat) % PER_KEY,
          dimension = piece * VALUES;
      int page = SMALL_PAGES ? __shfl_sync(ALL_LANES, pages, key) : pages;
      const Cache* from = base;
      if constexpr (SLOTS_ADJACENT && !SMALL_PAGES && CHUNK == PADDED_DIM) {
        from = base + own * VALUES + step * 32 * VALUES;
      } else {
        from += SMALL_PAGES ? page * cache.stride[0] + (key & (PAGE - 1)) * slot_stride : key * slot_stride;
        from += CHUNK < DIM ? dimension / CHUNK * cache.stride[3] + dimension % CHUNK : dimension;
      }
      bool wanted = keys.has(first + key) && (PADDED_DIM == DIM || dimension < DIM), found = u32(page) < args.pages;
      met_bad_page |= (wanted || !SMALL_PAGES) && !found;
      copy_async<COPY_BYTES, READ_ONCE>(to + place_of<CHUNK>(key, piece * COPY_BYTES), from,
                                        wanted && found ? COPY_BYTES : 0);
    }
  }
};

// Two 8-bit floats, bytes FIRST and SECOND of `word`, as a pair of Q. Every value is exact in either type.
template <int FIRST, int SECOND>
INLINE u32 widen_pair(u32 word) {
  u32 halves = __byte_perm(word, 0, 0x0404 | FIRST << 4 | SECOND << 12);
  if constexpr (same<Cache, e4m3>) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(__byte_perm(word, 0, FIRST | SECOND << 4))));
#else
    // Moved into f16's fields, a value is 2^8 too small. Only NaN's code carries into the top bit of the exponent.
    u32 fields = (halves & 0x7f007f00) >> 1, nan = (fields + 0x00800080) & 0x40004000;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(fields | nan | (halves & 0x80008000)), "r"(0x5c005c00));
#endif
  }
  if constexpr (same<Q, f16>) return halves;
  float2 wide = unpack<f16>(halves);
  return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

// A step is the 32 bytes of a query that one product consumes.
constexpr int STEP_DIMS = 32 / sizeof(Q), QUERY_STEPS = PADDED_DIM / STEP_DIMS, VALUE_BLOCKS = PADDED_DIM / 8;

// The first dimension in this lane's register `half` of a step of a query, to match how its keys arrive.
INLINE int query_dimension(int step, int half) {
  int t = lane() % 4;
  return step * STEP_DIMS + (EIGHT_BIT ? 4 * t + 2 * half : (4 * half + t) * (STEP_DIMS / 8));
}

// Calls use(step, eighth, b0, b1) with the operand for each step of the keys 8 * eighth and on.
template <class Use>
INLINE void for_each_key_operand(const char* tile, Use use) {
  UNROLL for (int span = 0; span < KEY_BYTES / 32; span++) {
    u32 m[4];
    load_matrices(m, tile + place_of<KEY_CHUNK>(lane() / 16 * 8 + lane() % 8, 32 * span + lane() / 8 % 2 * 16));
    UNROLL for (int eighth = 0; eighth < 2; eighth++) {
      if constexpr (EIGHT_BIT) {
        UNROLL for (int i = 0; i < 2; i++) {
          use(2 * span + i, eighth, widen_pair<0, 1>(m[2 * eighth + i]), widen_pair<2, 3>(m[2 * eighth + i]));
        }
      } else {
        use(span, eighth, m[2 * eighth], m[2 * eighth + 1]);
      }
    }
  }
}

// Calls use(block, step, b0, b1) with the operand for each block of 8 dimensions of the values. A step covers all 16
// keys, or 8 of them in f32. With 8-bit values, a pair of blocks holds the even and the odd of 16 dimensions.
template <class Use>
INLINE void for_each_value_operand(const char* tile, Use use) {
  const char* values = tile + HALF_TILE_BYTES;
  UNROLL for (int span = 0; span < KEY_BYTES / 32; span++) {
    if constexpr (same<Cache, f32>) {
      auto value = [&](int key) {
        return *reinterpret_cast<const u32*>(values + KeyRows::offset(key, 32 * span + lane() / 4 * 4));
      };
      UNROLL for (int step = 0; step < 2; step++)
          use(span, step, value(8 * step + lane() % 4 * 2), value(8 * step + lane() % 4 * 2 + 1));
    } else {
      u32 m[4];
      load_matrices_transposed(m, values + KeyRows::offset(lane() % 16, 32 * span + lane() / 16 * 16));
      UNROLL for (int i = 0; i < 2; i++) {
        if constexpr (EIGHT_BIT) {
          use(4 * span + 2 * i, 0, widen_pair<0, 2>(m[2 * i]), widen_pair<0, 2>(m[2 * i + 1]));
          use(4 * span + 2 * i + 1, 0, widen_pair<1, 3>(m[2 * i]), widen_pair<1, 3>(m[2 * i + 1]));
        } else {
          use(2 * span + i, 0, m[2 * i], m[2 * i + 1]);
        }
      }
    }
  }
}
