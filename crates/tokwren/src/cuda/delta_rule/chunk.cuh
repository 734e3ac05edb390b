// A chunk of 16 tokens in shared memory, with all that can be worked out before the state is known. One warp prepares
// it. Tokens past the end of the run change nothing. docs/kernels/delta-rule.md has the formulas.
#pragma once
#include "delta_rule/call.cuh"
#include "delta_rule/tiles.cuh"

constexpr int WIDTH = launcher::WIDTH;  // the values of a query or a key that can be read as one

constexpr int CHUNK = TILE;
constexpr int ROW_TILES = PADDED_ROWS / TILE;

// A chunk's queries or keys as they are stored. What scales them to their lengths is applied to their products.
using VectorMatrix = SplitMatrix<PADDED_ROWS, same<X, bf16>>;

// Some of a run's tokens.
struct Tokens {
  int first;
  int count;

  // Places past the end repeat the last token, so that loads need no branch. Their gates make them change nothing.
  INLINE u32 nearest(int index) const { return first + min(index, count - 1); }
};

// A chunk's queries or keys on their way in. A quad holds two tokens', and its lanes take octets of those in turn.
struct Vectors {
  static constexpr int LANE_OCTETS = PADDED_ROWS / (QUAD_LANES * OCTET);
  Vector<X, WIDTH> stored[2][LANE_OCTETS][OCTET / WIDTH];

  static INLINE int token_of(int half) { return half * OCTET + quad(); }
  static INLINE int row_of(int octet) { return (octet * QUAD_LANES + quad_lane()) * OCTET; }
  static INLINE bool is_padding(int octet) { return PADDED_ROWS > K_DIM && row_of(octet) >= K_DIM; }

  INLINE Vectors(const Tensor<const X, 2>& from, Tokens tokens, int head) {
    UNROLL for (int half = 0; half < 2; half++) {
      const X* vector = from.at(tokens.nearest(token_of(half)), head);
      UNROLL for (int octet = 0; octet < LANE_OCTETS; octet++) {
        const X* at = vector + (is_padding(octet) ? 0 : row_of(octet));
        UNROLL for (int i = 0; i < OCTET / WIDTH; i++) stored[half][octet][i] = Vector<X, WIDTH>::load(at + i * WIDTH);
      }
    }
  }

  // Also gives the factor that would scale each to this length.
  INLINE void write(float length, float epsilon, VectorMatrix& to, float (&factors)[CHUNK]) {
    UNROLL for (int half = 0; half < 2; half++) {
      float squares = 0;
      UNROLL for (int octet = 0; octet < LANE_OCTETS; octet++) {
        float values[OCTET];
        float of_octet = 0;
        UNROLL for (int i = 0; i < OCTET; i++) {
          values[i] = is_padding(octet) ? 0 : stored[half][octet][i / WIDTH][i % WIDTH];
          of_octet += values[i] * values[i];
        }
        squares += of_octet;
        to.set_octet(token_of(half), row_of(octet), values);
      }
      float factor = length * rsqrtf(warp_sum<QUAD_LANES>(squares) + epsilon);
      if (quad_lane() == 0) factors[token_of(half)] = factor;
    }
  }
};

// Starts a chunk's inputs on their way to L2. A pair of lanes takes each token.
INLINE void prefetch_chunk(const Args& args, Tokens tokens, int head, int first_column) {
  constexpr int LINE_VALUES = LINE_SECTORS * SECTOR_BYTES / sizeof(X);
  u32 token = tokens.nearest(lane() / 2);
  const X* vector = lane() % 2 ? args.q.at(token, key_head_of(head)) : args.k.at(token, key_head_of(head));
  UNROLL for (int row = 0; row < K_DIM; row += LINE_VALUES) prefetch_line(vector + row);
  prefetch_line(args.v.at(token, head) + first_column);
  prefetch_line(args.g.at(token, head));
  prefetch_line(args.beta.at(token, head));
}

// Squares are indexed by a token, and then by one that is no later.
struct alignas(128) Chunk {
  // Four more keep a tile's values in different banks.
  static constexpr int VALUE_STRIDE = BAND + 4;

  VectorMatrix queries;
  VectorMatrix keys;
  SplitMatrix<CHUNK> corrections;  // T: from what the old state gets wrong of each value, to what each token writes
  SplitMatrix<CHUNK> scores;       // P: from what each token writes, to the outputs
  float values[CHUNK][VALUE_STRIDE];
  float kept_of_state[CHUNK];         // how much of the old state is left after each token
  float kept_of_token[CHUNK][CHUNK];  // the same of what an earlier token wrote
  float query_factors[CHUNK];
  float key_factors[CHUNK];
  int copies[CHUNK];
  // Only for preparing.
  Gates gates[CHUNK];
  float key_dots[CHUNK][CHUNK];
  float query_dots[CHUNK][CHUNK];

  // The whole warp calls this.
  INLINE void prepare(const Args& args, Tokens tokens, int head, int first_column) {
    load(args, tokens, head, first_column);
    __syncwarp();
    take_dots();
    __syncwarp();
    solve();
  }

 private:
  // Every load is issued before any is used.
  INLINE void load(const Args& args, Tokens tokens, u32 head, int first_column) {
    Vectors new_queries(args.q, tokens, key_head_of(head));
    Vectors new_keys(args.k, tokens, key_head_of(head));
    int column = min(first_column + lane(), V_DIM - 1);
    X own_values[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; i++) own_values[i] = args.v.at(tokens.nearest(i), head)[column];
    StoredGates stored_gates;
    stored_gates.load(args, tokens.nearest(lane()), head);
    int copy = args.runs.copy_after(tokens.nearest(lane()));

    if (lane() < CHUNK) {
      bool is_token = lane() < tokens.count;
      gates[lane()] = is_token ? stored_gates.applied() : Gates{};
      copies[lane()] = is_token ? copy : NO_SLOT;
    }
    UNROLL for (int i = 0; i < CHUNK; i++) values[i][lane()] = widen(own_values[i]);
    new_queries.write(rsqrtf(K_DIM), args.epsilon, queries, query_factors);
    new_keys.write(1, args.epsilon, keys, key_factors);
  }

  INLINE void take_dots() {
    Tile of_keys;
    Tile of_queries;
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      auto earlier_keys = keys.transposed_on_right(tile);
      of_keys.add_product(keys.on_left(tile), earlier_keys);
      of_queries.add_product(queries.on_left(tile), earlier_keys);
    }
    of_keys.for_each([&](int token, int earlier, float& dot) { dot *= key_factors[token] * key_factors[earlier]; });
    of_queries.for_each(
        [&](int token, int earlier, float& dot) { dot *= query_factors[token] * key_factors[earlier]; });
    of_keys.for_each([&](int token, int earlier, float dot) { key_dots[token][earlier] = dot; });
    of_queries.for_each([&](int token, int earlier, float dot) { query_dots[token][earlier] = dot; });
  }

  // Lane j takes column j of the corrections, by forward substitution, and lane 16 + j that of the scores.
  INLINE void solve() {
    int own = lane() % CHUNK;
    bool takes_scores = lane() >= CHUNK;
    float inverse[CHUNK];
    float column[CHUNK];
    // Running products, since a difference of summed logarithms would lose small decays beside large ones.
    float of_state[CHUNK];
    float of_own[CHUNK];
    UNROLL for (int token = 0; token < CHUNK; token++) {
      auto [decay, beta] = gates[token];
      of_state[token] = token == 0 ? decay : of_state[token - 1] * decay;
      of_own[token] = token == own ? 1 : token == 0 ? 0 : of_own[token - 1] * decay;
      float overlap = 0;
      UNROLL for (int earlier = 0; earlier < token; earlier++) overlap += key_dots[token][earlier] * inverse[earlier];
      inverse[token] = beta * (float(token == own) - overlap);
      float query_dot = query_dots[token][own];
      column[token] = of_own[token] * (takes_scores ? query_dot : inverse[token]);
    }

    // No load above has to wait behind a store.
    SplitMatrix<CHUNK>& square = takes_scores ? scores : corrections;
    UNROLL for (int token = 0; token < CHUNK; token++) {
      square.set(token, own, column[token]);
      if (!takes_scores) kept_of_token[token][own] = of_own[token];
      if (lane() == 0) kept_of_state[token] = of_state[token];
    }
  }
};
