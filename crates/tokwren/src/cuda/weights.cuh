// A tile of weights, 16 rows by 64 columns: how a warp brings it to shared memory, and from there to four operands.
// Operand row g is tile row 2g, and operand row g + 8 is tile row 2g + 1, so one lane gets a gate and its up.
#pragma once
#include "epilogue.cuh"
#include "mma.cuh"

// The first of the two rows of a tile whose sums this lane gets.
INLINE int own_row(int row_tile) { return row_tile * TILE_ROWS + lane() / 4 * 2; }

#if PACKED

// MXFP4, as `pack.rs` leaves it: the codes of all tiles, row of tiles after row of tiles, and then their scales. Apart,
// both stay aligned to whole lines. A lane has a word of codes for each operand, and each g a word of four scales.
constexpr int WEIGHT_PARTS = 1;

template <int N>
struct WeightSlots {
  uint4 codes[N][32];
  u32 scales[N][8];
};

struct WeightCursor {
  const char *codes, *scales;

  INLINE WeightCursor(const Args& args, int expert, int row_tile, int column_tile) {
    i64 row_tiles = ceil_div(args.rows, TILE_ROWS), tile = (expert * row_tiles + row_tile) * COLUMN_TILES + column_tile;
    codes = args.weights.data + tile * 512 + 16 * lane();
    scales = args.weights.data + args.experts * row_tiles * COLUMN_TILES * 512 + tile * 32 + 16 * lane();
  }

  // Copies the next COUNT tiles, or the `left` that there are. They may run on into the next row of tiles.
  template <int COUNT = 1, int N>
  INLINE void copy_next(const Args&, WeightSlots<N>& to, int slot, int left = COUNT) {
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (i < left) copy_async<16, READ_ONCE>(reinterpret_cast<char*>(&to.codes[slot + i][lane()]), codes + 512 * i);
    }
    if (lane() < 2 * min(left, COUNT))
      copy_async<16, READ_ONCE>(reinterpret_cast<char*>(to.scales[slot]) + 16 * lane(), scales);
    codes += 512 * COUNT, scales += 32 * COUNT;
  }
};

struct WeightTile {
  uint4 words;
  u32 scales;

  INLINE WeightTile() {}
  template <int N>
  INLINE WeightTile(const WeightSlots<N>& from, int slot)
      : words(from.codes[slot][lane()]), scales(from.scales[slot][lane() / 4]) {}

  // A code whose bits sit at bf16's sign, lowest two exponent bits and highest mantissa bit is its value times 2^-126.
  // A word's bits are so arranged that nine instructions bring its four pairs of codes there.
  INLINE void operand(int step, u32 (&a)[WEIGHT_PARTS][4]) const {
    constexpr u32 FIELDS = 0x81c081c0, EXPONENTS = 0x7f807f80, EXPONENT_ONE = 0x00800080;
    u32 word = step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w;
    u32 codes[] = {word & FIELDS, word << 4 & FIELDS, __funnelshift_l(word, word, 10) & FIELDS,
                   (word << 6 & 0x80c080c0) | (word >> 2 & 0x01000100)};
    // The block's scales for both rows, as powers of two that also undo the 2^-126.
    u32 powers = (step < 2 ? scales : __funnelshift_r(scales, scales, 8)) & EXPONENTS, rest;
    if constexpr (WIDE_SCALES) {
      // Those overflow for scale bytes past 128, so the bytes are stored as they came, and it takes two products.
      rest = __vmaxu2(powers, 128 * EXPONENT_ONE) - EXPONENT_ONE;
      powers = __vminu2(powers, 128 * EXPONENT_ONE) + 126 * EXPONENT_ONE;
    }
    UNROLL for (int i = 0; i < 4; i++) {
      a[0][i] = scale_bf16_pair(codes[i], powers, i % 2);
      if constexpr (WIDE_SCALES) a[0][i] = scale_bf16_pair(a[0][i], rest, i % 2);
    }
  }
};

#else

// Row-major weights.
using WeightRows = SharedRows<TILE_COLUMNS * sizeof(Weight)>;
constexpr int WEIGHT_PARTS = same<Weight, Operand> ? 1 : 2;

template <int N>
struct WeightSlots {
  char tiles[N][TILE_ROWS * WeightRows::STRIDE];
};

struct WeightCursor {
  const char* matrix;
  int first_row, column_tile;

  INLINE WeightCursor(const Args& args, int expert, int row_tile, int column_tile)
      : matrix(args.weights.at(expert)), first_row(row_tile * TILE_ROWS), column_tile(column_tile) {}

  template <int COUNT = 1, int N>
  INLINE void copy_next(const Args& args, WeightSlots<N>& to, int slot, int left = COUNT) {
    static_assert(COUNT == 1);
    if (left <= 0) return;
    constexpr int PER_ROW = WeightRows::STRIDE / COPY_BYTES, STEPS = TILE_ROWS * PER_ROW / 32;
    _Pragma("unroll (COPY_BYTES == 16 ? STEPS : 1)") for (int step = 0; step < STEPS; step++) {
      int place = u32(32 * step + lane()) / PER_ROW, byte = u32(32 * step + lane()) % PER_ROW * COPY_BYTES;
      // Rows past the last repeat it, and are never written.
      int row = min(first_row + place % 8 * 2 + place / 8, args.rows - 1),
          along = column_tile * WeightRows::STRIDE + byte;
      int valid = COLUMNS == PADDED_COLUMNS ? COPY_BYTES : clamp(COLUMNS * int(sizeof(Weight)) - along, 0, COPY_BYTES);
      copy_async<COPY_BYTES, READ_ONCE>(to.tiles[slot] + WeightRows::offset(place, byte),
                                        matrix + row * args.weights.stride[1] + along, valid);
    }
    if (++column_tile == COLUMN_TILES) column_tile = 0, first_row += TILE_ROWS;
  }
};

struct WeightTile {
  const char* tile;

  INLINE WeightTile() {}
  template <int N>
  INLINE WeightTile(const WeightSlots<N>& from, int slot) : tile(from.tiles[slot]) {}

  INLINE void operand(int step, u32 (&a)[WEIGHT_PARTS][4]) const {
    if constexpr (WEIGHT_PARTS == 1) {
      load_matrices(a[0], tile + WeightRows::offset(lane() % 16, 32 * step + lane() / 16 * 16));
    } else {
      UNROLL for (int i = 0; i < 4; i++) {
        int row = lane() / 4 + i % 2 * 8, column = 16 * step + i / 2 * 8 + lane() % 4 * 2;
        auto pair =
            *reinterpret_cast<const Vector<Weight, 2>*>(tile + WeightRows::offset(row, column * sizeof(Weight)));
        u32 parts[WEIGHT_PARTS];
        split(pair[0], pair[1], parts);
        UNROLL for (int part = 0; part < WEIGHT_PARTS; part++) a[part][i] = parts[part];
      }
    }
  }
};

#endif
