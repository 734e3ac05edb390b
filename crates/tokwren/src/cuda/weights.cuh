// A tile of weights, 16 rows by 64 columns: how a warp brings it to shared memory, and from there to four operands.
// Operand row g is tile row 2g, and operand row g + 8 is tile row 2g + 1, so one lane gets a gate and its up.
#pragma once
#include "mma.cuh"
#include "product.cuh"

#if PACKED

// MXFP4. Tiles follow each other along a row of tiles. Each has 16 bytes for each lane, one word to an operand, and then
// four scales for each g: its two rows' first blocks, and their second blocks. `pack.rs` makes them.
constexpr int WEIGHT_TILE_BYTES = 544, WEIGHT_PARTS = 1;

struct WeightCursor {
  const char* at;

  INLINE WeightCursor(const Args& args, int expert, int row_tile, int column_tile) {
    i64 tile = (i64(expert) * ceil_div(args.rows, TILE_ROWS) + row_tile) * COLUMN_TILES + column_tile;
    at = args.weights.data + tile * WEIGHT_TILE_BYTES + 16 * lane();
  }

  // Copies a tile and moves on to the next, which may begin the next row of tiles.
  INLINE void copy_next(const Args&, char* to) {
    copy_async<16>(to + 16 * lane(), at);
    if (lane() < 2) copy_async<16>(to + 512 + 16 * lane(), at + 512);
    at += WEIGHT_TILE_BYTES;
  }
};

struct WeightTile {
  uint4 words;
  u32 scales;

  INLINE WeightTile() {}
  INLINE explicit WeightTile(const char* tile)
      : words(reinterpret_cast<const uint4*>(tile)[lane()]), scales(reinterpret_cast<const u32*>(tile + 512)[lane() / 4]) {}

  // A code whose bits sit at bf16's sign, lowest two exponent bits and highest mantissa bit is its value times 2^-126.
  // Three codes of each 16 bits get there with one shift, and the fourth is gathered from the bits left over.
  INLINE void operand(int step, u32 (&a)[WEIGHT_PARTS][4]) const {
    constexpr u32 FIELDS = 0x81c081c0, EXPONENT_ONE = 0x00800080;
    u32 word = step == 0 ? words.x : step == 1 ? words.y : step == 2 ? words.z : words.w;
    u32 fourth = (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040);
    u32 codes[] = {word & FIELDS, word << 3 & FIELDS, word << 6 & FIELDS, fourth};
    UNROLL for (int i = 0; i < 4; i++) {
      u32 e = __byte_perm(scales, 0, 0x4440 + step / 2 * 2 + i % 2);
      // 2^(e - 1) undoes the 2^-126 as well, but fits bf16 only up to e = 128.
      a[0][i] = multiply_bf16_pairs(codes[i], (WIDE_SCALES ? min(e, 128u) : e) * EXPONENT_ONE + 126 * EXPONENT_ONE);
      if constexpr (WIDE_SCALES) a[0][i] = multiply_bf16_pairs(a[0][i], (max(e, 128u) - 1) * EXPONENT_ONE);
    }
  }
};

#else

// Row-major weights.
using WeightRows = SharedRows<TILE_COLUMNS * sizeof(Weight)>;
constexpr int WEIGHT_TILE_BYTES = TILE_ROWS * WeightRows::STRIDE, WEIGHT_PARTS = same<Weight, Operand> ? 1 : 2;

struct WeightCursor {
  const char* matrix;
  int first_row, column_tile;

  INLINE WeightCursor(const Args& args, int expert, int row_tile, int column_tile)
      : matrix(args.weights.at(expert)), first_row(row_tile * TILE_ROWS), column_tile(column_tile) {}

  INLINE void copy_next(const Args& args, char* to) {
    constexpr int PER_ROW = WeightRows::STRIDE / COPY_BYTES, STEPS = TILE_ROWS * PER_ROW / 32;
    _Pragma("unroll (COPY_BYTES == 16 ? STEPS : 1)") for (int step = 0; step < STEPS; step++) {
      int place = u32(32 * step + lane()) / PER_ROW, byte = u32(32 * step + lane()) % PER_ROW * COPY_BYTES;
      // Rows past the last repeat it, and are never written.
      int row = min(first_row + place % 8 * 2 + place / 8, args.rows - 1), along = column_tile * WeightRows::STRIDE + byte;
      int valid = COLUMNS == PADDED_COLUMNS ? COPY_BYTES : clamp(COLUMNS * int(sizeof(Weight)) - along, 0, COPY_BYTES);
      copy_async<COPY_BYTES>(to + WeightRows::offset(place, byte), matrix + row * args.weights.stride[1] + along, valid);
    }
    if (++column_tile == COLUMN_TILES) column_tile = 0, first_row += TILE_ROWS;
  }
};

struct WeightTile {
  const char* tile;

  INLINE WeightTile() {}
  INLINE explicit WeightTile(const char* tile) : tile(tile) {}

  INLINE void operand(int step, u32 (&a)[WEIGHT_PARTS][4]) const {
    if constexpr (WEIGHT_PARTS == 1) {
      load_matrices(a[0], tile + WeightRows::offset(lane() % 16, 32 * step + lane() / 16 * 16));
    } else {
      UNROLL for (int i = 0; i < 4; i++) {
        int row = lane() / 4 + i % 2 * 8, column = 16 * step + i / 2 * 8 + lane() % 4 * 2;
        auto pair = *reinterpret_cast<const Vector<Weight, 2>*>(tile + WeightRows::offset(row, column * sizeof(Weight)));
        u32 parts[WEIGHT_PARTS];
        split(pair[0], pair[1], parts);
        UNROLL for (int part = 0; part < WEIGHT_PARTS; part++) a[part][i] = parts[part];
      }
    }
  }
};

#endif
