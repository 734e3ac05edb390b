// Cache writes, norms of heads and rotation. The first blocks take queries, the next keys and the last values. A team
// of lanes takes one head of one token, and a lane takes pieces of it. A piece is two vectors that hold whole pairs of
// dimensions, so queries can be rotated in place.
#include "attention/heads.cuh"

using Q = launcher::Q;
using NewK = launcher::NewK;
using NewV = launcher::NewV;
using QueryGain = launcher::QueryGain;
using KeyGain = launcher::KeyGain;
using ValueGain = launcher::ValueGain;
constexpr bool NORMS_QUERIES = launcher::NORMS_QUERIES;
constexpr bool NORMS_KEYS = launcher::NORMS_KEYS;
constexpr bool NORMS_VALUES = launcher::NORMS_VALUES;
constexpr bool INTERLEAVED = launcher::INTERLEAVED;  // rotation pairs adjacent dimensions
constexpr int DIM = launcher::DIM;                   // of a query or a key
constexpr int V_DIM = launcher::V_DIM;
constexpr int ROTATED_PAIRS = launcher::ROTATED_PAIRS;
constexpr int WIDTH = launcher::WIDTH;              // the pairs in a piece
constexpr int QUERY_LANES = launcher::QUERY_LANES;  // in a team, as are the next two
constexpr int KEY_LANES = launcher::KEY_LANES;
constexpr int VALUE_LANES = launcher::VALUE_LANES;
constexpr int THREADS = launcher::THREADS;

struct Args {
  Tensor<Q, 2> queries;  // [tokens][heads], as are the next two
  Tensor<const NewK, 2> k_new;
  Tensor<const NewV, 2> v_new;
  const QueryGain* query_gain;  // [DIM], as is the next
  const KeyGain* key_gain;
  Heads heads;
  int tokens;
  float query_epsilon;
  float key_epsilon;
  const ValueGain* value_gain;  // [V_DIM]
  float value_epsilon;
  int query_blocks;
  int key_blocks;
};

using Floats = Vector<float, WIDTH>;

template <class T>
struct Piece {
  Vector<T, WIDTH> vectors[2];

  INLINE float operator[](int i) const { return vectors[i / WIDTH][i % WIDTH]; }

  template <class F>
  static INLINE Piece of(F value) {
    return {Vector<T, WIDTH>::of(value), Vector<T, WIDTH>::of([&](int i) { return value(WIDTH + i); })};
  }
};

INLINE Piece<float> rotated(Piece<float> x, Floats cosines, Floats sines) {
  return Piece<float>::of([&](int i) {
    int pair = INTERLEAVED ? i / 2 : i % WIDTH;
    int partner = INTERLEAVED ? i ^ 1 : i ^ WIDTH;
    return x[i] * cosines[pair] + (i < partner ? -x[partner] : x[partner]) * sines[pair];
  });
}

// The LANES that change the first PAIRS of a head's pairs, and rotate the first ROTATED.
template <class T, class Gain, int LANES, int PAIRS, int ROTATED, bool NORMS>
struct Team {
  static constexpr int TURNS = PAIRS > 0 ? ceil_div(PAIRS, LANES* WIDTH) : 1;

  int token;
  int head;
  bool is_spare;  // it is past the last head, which it reads again and does not write
  u32 position;
  Piece<T> stored[TURNS] = {};
  Piece<Gain> gains[TURNS];

  // `block` counts from the first that takes this kind of head.
  INLINE Team(const Args& args, u32 block, u32 heads) {
    u32 index = block * (THREADS / LANES) + threadIdx.x / LANES;
    is_spare = index / heads >= args.tokens;
    token = min(index / heads, args.tokens - 1);
    head = index % heads;
  }

  // The position is rarely the work of the kernel just before, so it is worth fetching its angles on a guess.
  INLINE void prefetch_tables(const Heads& heads, const Gain* gain) const {
    for_each_turn<PAIRS>([&](int, int pair) {
      if constexpr (NORMS) prefetch_line(gain + 2 * pair);
    });
    for_each_turn<ROTATED>([&](int, int pair) { heads.prefetch_angles(heads.positions(token), pair); });
  }

  // Nothing waits for these loads until `finish`.
  INLINE void load(const Heads& heads, const T* from, const Gain* gain) {
    if constexpr (ROTATED > 0) position = heads.positions(token);
    for_each_turn<PAIRS>([&](int turn, int pair) {
      stored[turn] = piece_of(from, pair);
      if constexpr (NORMS) gains[turn] = piece_of(gain, pair);
    });
  }

  // Calls store(dimension, floats) with each vector of the head as it should be. The whole warp calls this.
  template <class Store>
  INLINE void finish(const Heads& heads, float epsilon, Store store) const {
    Floats cosines[TURNS];
    Floats sines[TURNS];
    for_each_turn<ROTATED>([&](int turn, int pair) {
      bool is_known = position < heads.table_positions;
      cosines[turn] = is_known ? Floats::load(heads.cos.at(position) + pair) : Floats::filled(NAN);
      sines[turn] = is_known ? Floats::load(heads.sin.at(position) + pair) : Floats::filled(NAN);
    });

    float factor = NORMS ? inverse_rms(epsilon) : 1;
    if (is_spare) return;
    for_each_turn<PAIRS>([&](int turn, int pair) {
      auto x =
          Piece<float>::of([&](int i) { return NORMS ? stored[turn][i] * factor * gains[turn][i] : stored[turn][i]; });
      if (pair < ROTATED) x = rotated(x, cosines[turn], sines[turn]);
      UNROLL for (int vector = 0; vector < 2; vector++) store(dimension_of(pair, vector), x.vectors[vector]);
    });
  }

 private:
  // Calls visit(turn, pair) with the first pair of each of this lane's pieces that lie before END.
  template <int END, class F>
  static INLINE void for_each_turn(F visit) {
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
      int pair = (turn * LANES + threadIdx.x % LANES) * WIDTH;
      if (pair < END) visit(turn, pair);
    }
  }

  // Where each vector of a piece starts.
  static INLINE int dimension_of(int pair, int vector) {
    bool lies_apart = pair < ROTATED && !INTERLEAVED;
    return lies_apart ? pair + vector * ROTATED : 2 * pair + vector * WIDTH;
  }

  template <class U>
  static INLINE Piece<U> piece_of(const U* head, int pair) {
    return {Vector<U, WIDTH>::load(head + dimension_of(pair, 0)), Vector<U, WIDTH>::load(head + dimension_of(pair, 1))};
  }

  INLINE float inverse_rms(float epsilon) const {
    float squares = 0;
    UNROLL for (const Piece<T>& piece : stored) {
      UNROLL for (int i = 0; i < 2 * WIDTH; i++) squares += piece[i] * piece[i];
    }
    return rsqrtf(warp_sum<LANES>(squares) * (0.5f / max(PAIRS, 1)) + epsilon);
  }
};

INLINE void change_queries(const Args& args, int block) {
  constexpr int PAIRS = NORMS_QUERIES ? DIM / 2 : ROTATED_PAIRS;
  Team<Q, QueryGain, QUERY_LANES, PAIRS, ROTATED_PAIRS, NORMS_QUERIES> team(args, block, args.heads.q_heads);
  Q* query = args.queries.at(team.token, team.head);
  team.prefetch_tables(args.heads, args.query_gain);
  await_inputs();
  team.load(args.heads, query, args.query_gain);
  team.finish(args.heads, args.query_epsilon, [&](int dimension, Floats x) {
    Vector<Q, WIDTH>::of([&](int i) { return x[i]; }).store(query + dimension);
  });
}

// `first_head` is the number of the first key or value among a token's heads.
template <class OwnTeam, class T, class Gain>
INLINE void fill_half(const Args& args, int block, int first_head, const Tensor<const T, 2>& from, const Gain* gain,
                      float epsilon) {
  OwnTeam team(args, block, args.heads.kv_heads);
  const T* head = from.at(team.token, team.head);
  prefetch_line(args.heads.slots.at(team.token));
  team.prefetch_tables(args.heads, gain);
  await_inputs();
  team.load(args.heads, head, gain);
  CachePlace place(args.heads, team.token, first_head + team.head);
  team.finish(args.heads, epsilon, [&](int dimension, Floats x) { place.store(dimension, x); });
}

KERNEL(write_cache, THREADS) {
  const Heads& heads = args.heads;
  int key_block = blockIdx.x - args.query_blocks;
  int value_block = key_block - args.key_blocks;
  if (key_block < 0) {
    change_queries(args, blockIdx.x);
  } else if (value_block < 0) {
    using KeyTeam = Team<NewK, KeyGain, KEY_LANES, DIM / 2, ROTATED_PAIRS, NORMS_KEYS>;
    fill_half<KeyTeam>(args, key_block, heads.q_heads, args.k_new, args.key_gain, args.key_epsilon);
  } else if (args.key_blocks > 0) {
    using ValueTeam = Team<NewV, ValueGain, VALUE_LANES, V_DIM / 2, 0, NORMS_VALUES>;
    fill_half<ValueTeam>(args, value_block, heads.q_heads + heads.kv_heads, args.v_new, args.value_gain,
                         args.value_epsilon);
  } else {
    // There are no heads, but the next kernel counts on this one having waited.
    await_inputs();
  }
}
