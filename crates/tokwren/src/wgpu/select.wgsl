// The k best logits of a row, by a workgroup, in two passes.
//
// The first finds the softmax, and each thread's largest logits. The k-th largest of those is a threshold that at least
// k logits reach. In the second, a thread reads again only those of its SEGMENTS that reach it, and gathers candidates
// to be sorted. If there are too many, the k-th best of those that found room is the threshold for another try.
#include rank
#include reduce

const WIDTH = 4u * QUADS;
const ROUND = HELD * THREADS;
const CAPACITY = min(2048u, 8u * THREADS);

var<workgroup> candidates: array<Key, CAPACITY>;
var<workgroup> offered: atomic<u32>;

// A row is read in aligned vectors, so the first and last may reach outside it.
struct Row {
  start: u32,
  vectors: u32,
  // The vectors in a segment, of all threads together.
  segment: u32,
}

fn row_at(index: u32) -> Row {
  let start = at(args.logits, index);
  let vectors = (start % WIDTH + args.columns + WIDTH - 1u) / WIDTH;
  return Row(start, vectors, ((vectors - 1u) / (SEGMENTS * ROUND) + 1u) * ROUND);
}

fn first_id(row: Row, vector: u32) -> u32 { return vector * WIDTH - row.start % WIDTH; }

// What lies outside the row is -inf.
fn load_vector(row: Row, vector: u32) -> Values {
  var logits = logits_load(row.start + first_id(row, min(vector, row.vectors - 1u)));
  @unroll for i in QUADS {
    let ids = first_id(row, vector) + 4u * i + QUAD;
    logits[i] = select(vec4(args.negative_infinity), logits[i], ids < vec4(args.columns));
  }
  return logits;
}

// A bitonic sort of the first `count` candidates, best first.
fn sort(count: u32) {
  let size = 1u << (32u - countLeadingZeros(count - 1u));
  for (var unused = count + thread; unused < size; unused += THREADS) { candidates[unused] = Key(); }
  workgroupBarrier();
  for (var span = 2u; span <= size; span *= 2u) {
    for (var gap = span / 2u; gap > 0u; gap /= 2u) {
      for (var pair = thread; pair < size / 2u; pair += THREADS) {
        let low = 2u * pair - (pair & (gap - 1u));
        let a = candidates[low];
        let b = candidates[low + gap];
        if precedes(b, a) == ((low & span) == 0u) {
          candidates[low] = b;
          candidates[low + gap] = a;
        }
      }
      workgroupBarrier();
    }
  }
}

// From each thread's four maxima, which are pooled down to about 4k.
fn first_threshold(maxima: vec4f, k: u32) -> Key {
  let pools = min(4u << (32u - countLeadingZeros(k - 1u)), 4u * THREADS);
  let lanes = max(THREADS / pools, 1u);
  let pooled = max_over(largest(maxima), 1u, lanes);
  if pools > THREADS {
    @unroll for i in 4 { candidates[i * THREADS + thread] = Key(order_of(maxima[i]), 0u); }
  } else if thread % lanes == 0u {
    candidates[thread / lanes] = Key(order_of(pooled), 0u);
  }
  sort(select(pools, 4u * THREADS, pools > THREADS));
  let order = candidates[k - 1u].x;
  // A maximum of -inf may be of no logit, and one of zero may be a subnormal that was flushed.
  if order <= NEGATIVE_INFINITY_ORDER { return Key(); }
  return Key(select(order, order_of(-0x1p-126f), order == order_of(0.0)), 0u);
}

// Offers those of this thread's logits in one round that reach the threshold.
fn offer(row: Row, first: u32, threshold: Key) {
  var hits = 0u;
  @unroll for vector in HELD {
    let logits = load_vector(row, first + vector * THREADS);
    @unroll for i in QUADS {
      hits |= dot(vec4u(logits[i] >= vec4(logit_of(threshold.x))), vec4u(1, 2, 4, 8)) << (vector * WIDTH + 4u * i);
    }
  }
  if threshold.x <= NEGATIVE_INFINITY_ORDER { hits = ~0u >> (32u - HELD * WIDTH); }
  for (; hits != 0u; hits &= hits - 1u) {
    let hit = firstTrailingBit(hits);
    let id = first_id(row, first + hit / WIDTH * THREADS) + hit % WIDTH;
    let key = key_of(logit_get(row.start + id), id);
    if id < args.columns && !precedes(threshold, key) {
      let place = atomicAdd(&offered, 1u);
      if place < CAPACITY { candidates[place] = key; }
    }
  }
}

// `maxima` are of this thread's segments, the last first.
fn gather(row: Row, threshold: Key, maxima: array<f32, SEGMENTS>) {
  var reaching = 0u;
  @unroll for i in SEGMENTS {
    reaching |= u32(is_nan(maxima[i]) || maxima[i] >= logit_of(threshold.x)) << (SEGMENTS - 1u - i);
  }
  if threshold.x <= NEGATIVE_INFINITY_ORDER { reaching = ~0u >> (32u - SEGMENTS); }
  reaching >>= SEGMENTS - 1u - (row.vectors - 1u) / row.segment;
  for (; reaching != 0u; reaching &= reaching - 1u) {
    let begin = firstTrailingBit(reaching) * row.segment;
    for (var first = begin + thread; first < min(begin + row.segment, row.vectors); first += ROUND) {
      offer(row, first, threshold);
    }
  }
}

// Leaves the k best at the start of `candidates`, in order.
fn select_best(row: Row, k: u32, inverse_temperature: f32) -> Softmax {
  var maxima = vec4(args.negative_infinity);
  var segment_maxima: array<f32, SEGMENTS>;
  var own = Softmax(LOWEST, inverse_temperature, 0.0);
  for (var begin = 0u; begin < row.vectors; begin += row.segment) {
    var in_segment = vec4(args.negative_infinity);
    for (var first = begin + thread; first < min(begin + row.segment, row.vectors); first += ROUND) {
      var held: array<Values, HELD>;
      @unroll for vector in HELD { held[vector] = load_vector(row, first + vector * THREADS); }
      @unroll for vector in HELD { @unroll for i in QUADS { in_segment = max(in_segment, held[vector][i]); } }
      let before = own;
      own.most = max(own.most, largest(in_segment));
      var sums = vec4f();
      @unroll for vector in HELD { @unroll for i in QUADS { sums += weights_in(own, held[vector][i]); } }
      own.sum = before.sum * weight_in(own, before.most) + total(sums);
    }
    maxima = max(maxima, in_segment);
    // Shifting keeps these in registers.
    let earlier = segment_maxima;
    @unroll for i in SEGMENTS { segment_maxima[(i + 1u) % SEGMENTS] = earlier[i]; }
    segment_maxima[0] = largest(in_segment);
  }
  var softmax = Softmax(max_over(own.most, 1u, THREADS), inverse_temperature, 0.0);
  softmax.sum = sum_over(own.sum * weight_in(softmax, own.most), 1u, THREADS);

  var threshold = first_threshold(maxima, k);
  loop {
    if thread == 0u { atomicStore(&offered, 0u); }
    workgroupBarrier();
    gather(row, threshold, segment_maxima);
    workgroupBarrier();
    let count = atomicLoad(&offered);
    sort(clamp(count, 1u, CAPACITY));
    if count <= CAPACITY { break; }
    threshold = candidates[k - 1u];
  }
  return softmax;
}
