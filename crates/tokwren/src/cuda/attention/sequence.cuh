// A sequence, and the keys that each of its queries sees. What the device holds is clamped here, so that no value of it
// leads out of bounds.
#pragma once
#include "attention/call.cuh"

// The keys from `begin` up to `end`.
struct Keys {
  int begin;
  int end;

  bool operator==(const Keys&) const = default;
  INLINE bool empty() const { return end <= begin; }
  INLINE bool has(int key) const { return key >= begin && key < end; }
};

struct Sequence {
  int index;
  int first_token;
  int queries;
  int length;
  int start;      // the first key that may be seen
  bool overlong;  // its length is past its room, so it sees nothing and gives NaN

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

  // For each KV head.
  INLINE int rows() const { return queries * RATIO; }

  INLINE int position(const Args& args, int query) const {
    return args.query_positions ? args.query_positions(first_token + query) : length - queries + query;
  }

  // What is seen from the positions `first` to `last`.
  INLINE Keys seen_from(const Args& args, int first, int last) const {
    int begin = args.window ? max(start, max(first, 0) - args.window + 1) : start;
    return {begin, min(last, length - 1) + 1};
  }

  // From the first key that any of the queries in [from, to) sees to just past the last. With LANES = 32 the warp
  // shares the search.
  template <int LANES = 1>
  INLINE Keys visible(const Args& args, int from, int to) const {
    Keys hull{LARGEST_INT, 0};
    if (!args.query_positions) {
      hull = seen_from(args, position(args, from), position(args, to - 1));
    } else {
      ROLLED for (int query = from + lane() % LANES; query < to; query += LANES) {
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

// The first of the sequences, laid end to end by size_of(index), that reaches past `place`; `before` becomes the size
// of those before it. If there is none, it returns their number. The whole warp calls this.
template <class SizeOf>
INLINE int find_sequence(const Args& args, int place, int& before, SizeOf size_of) {
  before = 0;
  for (int first = 0; first < args.sequences; first += WARP_LANES) {
    int size = first + lane() < args.sequences ? size_of(first + lane()) : 0;
    int end = before + warp_scan(size);
    u32 reaching = __ballot_sync(ALL_LANES, end > place);
    if (reaching) {
      before = from_lane(__ffs(reaching) - 1, end - size);
      return first + __ffs(reaching) - 1;
    }
    before = from_lane(LAST_LANE, end);
  }
  return args.sequences;
}
