// Cache writes, norms of heads and rotation. A thread takes a quad of one head of one token. A token's heads are its
// queries, then its keys, then its values. No head spans workgroups, so one barrier lets queries be rotated in place.
//
// Constants
//   INTERLEAVED                   whether a rotation pairs 2i with 2i + 1, or i with i + args.pairs
// Arguments
//   args.per_token                the workgroups that a token takes
//   args.lanes                    the threads that a head takes
//   args.q_heads, args.kv_heads   how many there are. Either may be zero
//   args.dim                      the size of a query or a key
//   args.v_dim                    the size of a value
//   args.key_run                  the dimensions in a run of a key
//   args.pairs                    how many pairs of dimensions are rotated
//   args.table_positions          the positions that have angles
//   args.query_epsilon            what the norm of a query adds to the mean of the squares
//   args.key_epsilon              the same for a key
//   args.value_epsilon            the same for a value
// Tensors, all optional
//   queries, rotated              [tokens, q_heads, dim], one memory   queries_get, rotated_store_quad
//   k_new, v_new                  [tokens, kv_heads, dim or v_dim]     k_new_get, v_new_load_quad
//   k_scale, v_scale              [kv_heads]                           k_scale_get, v_scale_get
//   query_gain, key_gain          [dim], for norms                     query_gain_get, key_gain_get
//   value_gain                    [v_dim], for a norm                  value_gain_load_quad
//   k, v                          as layout.wgsl has them              k_store_quad, v_store_quad
//   cosines, sines                [table_positions, pairs]             cosines_get, sines_get
//   positions                     [tokens]                             positions_int
#include attention/layout
#include attention/slots
#include runtime/reduce

// What a thread takes.
struct Work {
  token: u32,
  // If it is neither of these, it is a value.
  is_query: bool,
  is_key: bool,
  // Among the heads of its kind.
  head: u32,
  // The first of its dimensions.
  first: u32,
  // False for a thread past the last dimension or the last head.
  exists: bool,
}

fn work_of(workgroup: u32) -> Work {
  let place = workgroup % args.per_token * THREADS + thread;
  let head = place / args.lanes;
  let first_key = args.q_heads;
  let first_value = first_key + args.kv_heads;

  var work: Work;
  work.token = workgroup / args.per_token;
  work.is_query = head < first_key;
  work.is_key = !work.is_query && head < first_value;
  work.head = head - first_value;
  if work.is_query { work.head = head; }
  if work.is_key { work.head = head - first_key; }
  work.first = place % args.lanes * QUAD;
  let dim = select(args.v_dim, args.dim, work.is_query || work.is_key);
  work.exists = work.first < dim && (work.is_query || work.head < args.kv_heads);
  return work;
}

// A dimension's part in a rotation.
struct Pair {
  index: u32,
  // The pair's other dimension.
  partner: u32,
  is_second: bool,
}

fn pair_of(dimension: u32) -> Pair {
  if INTERLEAVED { return Pair(dimension / 2u, dimension ^ 1u, dimension % 2u == 1u); }
  let is_second = dimension >= args.pairs;
  let index = dimension - select(0u, args.pairs, is_second);
  let partner = index + select(args.pairs, 0u, is_second);
  return Pair(index, partner, is_second);
}

// One dimension of a query or a key, as it is stored.
fn stored_value(work: Work, dimension: u32) -> f32 {
  if work.is_query { return queries_get(at2(args.queries, work.token, work.head) + dimension); }
  return k_new_get(at2(args.k_new, work.token, work.head) + dimension);
}

// This thread's quad of a value, as it is stored.
fn new_values(work: Work) -> vec4f { return v_new_load_quad(at2(args.v_new, work.token, work.head) + work.first); }

// This thread's share of the sum of the squares of its head.
fn own_squares(work: Work) -> f32 {
  if !work.exists { return 0.0; }
  var values: vec4f;
  if work.is_query || work.is_key {
    @unroll for i in QUAD { values[i] = stored_value(work, work.first + i); }
  } else if value_gain_GIVEN {
    values = new_values(work);
  }
  return dot(values, values);
}

// This thread's quad of a value, after any norm. `squares` is the sum over its head.
fn normed_values(work: Work, squares: f32) -> vec4f {
  if !value_gain_GIVEN { return new_values(work); }
  let inverse_rms = inverseSqrt(squares / f32(args.v_dim) + args.value_epsilon);
  return new_values(work) * inverse_rms * value_gain_load_quad(args.value_gain.offset + work.first);
}

// One dimension of a query or a key, after any norm. `squares` is the sum over its head.
fn normed(work: Work, dimension: u32, squares: f32) -> f32 {
  let value = stored_value(work, dimension);
  let mean = squares / f32(args.dim);
  if query_gain_GIVEN && work.is_query {
    return value * inverseSqrt(mean + args.query_epsilon) * query_gain_get(args.query_gain.offset + dimension);
  }
  if key_gain_GIVEN && work.is_key {
    return value * inverseSqrt(mean + args.key_epsilon) * key_gain_get(args.key_gain.offset + dimension);
  }
  return value;
}

// The same, after any rotation. Its loads are unconditional, so that they all go out at once.
fn rotate(work: Work, dimension: u32, squares: f32, position: u32) -> f32 {
  let own = normed(work, dimension, squares);
  if !positions_GIVEN { return own; }
  let pair = pair_of(dimension);
  let partner = normed(work, pair.partner, squares);
  let sine = sines_get(at(args.sines, position) + pair.index);
  let cosine = cosines_get(at(args.cosines, position) + pair.index);
  let turned = own * cosine + partner * select(-sine, sine, pair.is_second);
  let checked = select(args.nan, turned, position < args.table_positions);
  return select(own, checked, dimension < 2u * args.pairs);
}

fn load_rotated(work: Work, squares: f32) -> vec4f {
  let position = u32(positions_int(at(args.positions, work.token)));
  var values: vec4f;
  @unroll for i in QUAD { values[i] = rotate(work, work.first + i, squares, position); }
  return values;
}

fn write_to_cache(work: Work, place: CachePlace, values: vec4f) {
  if !place.exists { return; }
  var stored = values;
  if work.is_key {
    if k_scale_GIVEN { stored /= k_scale_get(at(args.k_scale, work.head)); }
    let key = at3(args.k, place.page, work.head, place.slot);
    k_store_quad(key + key_offset(args.k, work.first, args.key_run), QUAD, stored);
  } else {
    if v_scale_GIVEN { stored /= v_scale_get(at(args.v_scale, work.head)); }
    v_store_quad(at3(args.v, place.page, work.head, place.slot) + work.first, QUAD, stored);
  }
}

fn run(workgroup: u32) {
  let work = work_of(workgroup);
  let slot = fetch_cache_slot(work.token);
  var squares = 0.0;
  let has_norms = query_gain_GIVEN || key_gain_GIVEN || value_gain_GIVEN;
  if has_norms { squares = sum_over(own_squares(work), within_team(args.lanes)); }
  var values: vec4f;
  if work.exists && (work.is_query || work.is_key) {
    values = load_rotated(work, squares);
  } else if work.exists {
    values = normed_values(work, squares);
  }
  storageBarrier();
  if !work.exists { return; }
  if work.is_query {
    rotated_store_quad(at2(args.rotated, work.token, work.head) + work.first, args.dim - work.first, values);
  } else {
    write_to_cache(work, place_in_cache(slot), values);
  }
}
