// Reductions, for any subgroup size and for none. The whole workgroup must call them together.
//
// They combine the threads whose indices differ only in the bits from `first` up to `end`, both powers of two: from 1
// to 8 is each team of eight neighbours, and from 8 to THREADS is the same lane of every team. All get the same bits.

var<workgroup> exchanged: array<vec4u, THREADS>;

// The value of thread `thread ^ offset`.
fn exchange(own: vec4u, offset: u32) -> vec4u {
  if offset < shuffle_reach() { return shuffle(own, offset); }
  workgroupBarrier();
  exchanged[thread] = own;
  workgroupBarrier();
  return exchanged[thread ^ offset];
}

fn sums_over(own: vec4f, first: u32, end: u32) -> vec4f {
  var sums = own;
  @unroll for bit in THREAD_BITS {
    if first <= (1u << bit) && (1u << bit) < end { sums += bitcast<vec4f>(exchange(bitcast<vec4u>(sums), 1u << bit)); }
  }
  return sums;
}

fn maxima_over(own: vec4f, first: u32, end: u32) -> vec4f {
  var most = own;
  @unroll for bit in THREAD_BITS {
    if first <= (1u << bit) && (1u << bit) < end {
      most = max(most, bitcast<vec4f>(exchange(bitcast<vec4u>(most), 1u << bit)));
    }
  }
  return most;
}

fn sum_over(own: f32, first: u32, end: u32) -> f32 { return sums_over(vec4(own), first, end).x; }
fn max_over(own: f32, first: u32, end: u32) -> f32 { return maxima_over(vec4(own), first, end).x; }

struct Scan {
  before: vec4u,
  sums: vec4u,
}

// The sums over the threads before this one, and over all of the first `end`.
fn scan(own: vec4u, end: u32) -> Scan {
  var result = Scan(vec4u(), own);
  for (var offset = 1u; offset < end; offset *= 2u) {
    let other = exchange(result.sums, offset);
    result = Scan(result.before + select(vec4u(), other, (thread & offset) != 0u), result.sums + other);
  }
  return result;
}
