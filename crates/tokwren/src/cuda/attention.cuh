// What both attention kernels know of a call: its arguments, what each query sees, and how a row is written.
//
// A row is one query head of one token. The rows of a sequence that share a KV head are numbered by token and then by
// head, so that one pass over the keys serves them all.
#pragma once
#include "common.cuh"

struct Args {
  Tensor<const int> lengths, query_offsets, starts, query_positions;
  Tensor<const int, 2> page_table;
  Tensor<const Q, 2> q;
  Tensor<const Cache, 4> k, v;
  Tensor<Out, 2> out;
  Tensor<float, 2> lse;
  Tensor<const Sink> sinks;
  Tensor<const Slope> slopes;
  Tensor<const float> k_scale, v_scale;
  float* partials;
  u32* arrivals;
  int tokens, sequences, kv_heads, pages, capacity, window;
  int queries;       // of each sequence, if there are no offsets
  int most_queries;  // that a sequence may have to be decoded; the prefill kernel takes the others
  int splits;        // blocks per KV head of a sequence, were all sequences alike
  int unsplit;       // the most tiles that a block takes whole, however work is shared
  int unit_cost;     // of starting and finishing some rows, in tiles
  float scale, soft_cap;
};

// The keys from `begin` up to `end`.
struct Keys {
  int begin, end;

  bool operator==(const Keys&) const = default;
  INLINE bool empty() const { return end <= begin; }
  INLINE bool has(int key) const { return key >= begin && key < end; }
};

struct Sequence {
  int index, first_token, queries, length, start;
  bool overlong;

  INLINE Sequence(const Args& args, int index)
      : index(index), first_token(index * args.queries), queries(args.queries) {
    length = args.lengths ? args.lengths(index) : args.capacity;
    start = args.starts ? max(args.starts(index), 0) : 0;
    if (args.query_offsets) {
      first_token = clamp(args.query_offsets(index), 0, args.tokens);
      queries = clamp(args.query_offsets(index + 1), first_token, args.tokens) - first_token;
    }
    overlong = length > args.capacity;
    length = overlong ? 0 : max(length, 0);
  }

  bool operator==(const Sequence&) const = default;

  INLINE int position(const Args& args, int query) const {
    return args.query_positions ? args.query_positions(first_token + query) : length - queries + query;
  }

  // What is seen from the positions `first` to `last`.
  INLINE Keys seen_from(const Args& args, int first, int last) const {
    return {args.window ? max(start, max(first, 0) - args.window + 1) : start, min(last, length - 1) + 1};
  }

  // From the first key that any of the queries in [from, to) sees to just past the last. With LANES = 32 the warp
  // shares the search.
  template <int LANES = 1>
  INLINE Keys visible(const Args& args, int from, int to) const {
    Keys hull{0x7fffffff, 0};
    if (!args.query_positions) {
      hull = seen_from(args, position(args, from), position(args, to - 1));
    } else {
      _Pragma("unroll 1") for (int query = from + lane() % LANES; query < to; query += LANES) {
        Keys keys = seen_from(args, position(args, query), position(args, query));
        if (!keys.empty()) hull = {min(hull.begin, keys.begin), max(hull.end, keys.end)};
      }
      if (LANES > 1) hull = {__reduce_min_sync(ALL_LANES, hull.begin), __reduce_max_sync(ALL_LANES, hull.end)};
    }
    return hull.empty() ? Keys{0, 0} : hull;
  }

  // ALiBi is measured from here, not from a position far past the keys, where f32 would lose its steps.
  INLINE int anchor(const Args& args, int query) const { return clamp(position(args, query), 0, length); }
};

// The first of the sequences, laid end to end by their sizes, that reaches past `place`; `before` becomes the size of
// those before it. The whole warp calls this. If there is none, it returns their number.
template <class Size>
INLINE int find_sequence(const Args& args, int place, int& before, Size size_of) {
  before = 0;
  for (int first = 0; first < args.sequences; first += 32) {
    int size = first + lane() < args.sequences ? size_of(first + lane()) : 0, end = before + warp_scan(size);
    if (u32 reaching = __ballot_sync(ALL_LANES, end > place)) {
      before = __shfl_sync(ALL_LANES, end - size, __ffs(reaching) - 1);
      return first + __ffs(reaching) - 1;
    }
    before = __shfl_sync(ALL_LANES, end, 31);
  }
  return args.sequences;
}

// Where a row goes, and what joins it on the way. Logits are in base 2.
struct Destination {
  int token, head;
  float sink, v_scale, shift = 0;

  INLINE Destination(const Args& args, int token, int head)
      : token(token),
        head(head),
        sink(args.sinks ? widen(args.sinks(head)) * LOG2_E : -INFINITY),
        v_scale(args.v_scale ? args.v_scale(head / RATIO) : 1) {}

  INLINE Destination(const Args& args, const Sequence& sequence, int kv_head, int row)
      : Destination(args, sequence.first_token + row / RATIO, kv_head * RATIO + row % RATIO) {
    if constexpr (ALIBI) {
      i64 beyond = i64(sequence.position(args, row / RATIO)) - sequence.anchor(args, row / RATIO);
      shift = -widen(args.slopes(head)) * LOG2_E * beyond;
    }
  }

  // What the row's weighted values are multiplied by. One caller per row also writes its log-sum-exp.
  INLINE float factor(const Args& args, float max, float sum, bool write_lse) const {
    float most = fmaxf(max + shift, sink), own = fast_exp2(max + shift - most),
          total = sum * own + fast_exp2(sink - most);
    if (write_lse && args.lse) args.lse(token, head) = (most + __log2f(total)) * LN_2;
    return total == 0 ? 0 : __fdividef(own * v_scale, total);
  }

  // Writes N adjacent values, from `dimension` on.
  template <int N, class F>
  INLINE void write(const Args& args, int dimension, F value) const {
    Out* at = args.out.at(token, head) + dimension;
    if constexpr (ROWS_ALIGNED) {
      Vector<Out, N>::of(value).store(at);
    } else {
      UNROLL for (int i = 0; i < N; i++) at[i] = narrow<Out>(value(i));
    }
  }
};
