// Softmax. A team has LANES threads along the axis, and a thread holds HELD vectors a round. If slices are contiguous,
// vectors lie ALONG the axis. If not, a vector is four slices side by side, and the team is also COLUMNS threads wide.
//
// A slice of ONE_ROUND is read once. A longer one is read twice: by one team, or in chunks, with a dispatch that writes
// each chunk's `statistics` and another that has them as `measured`.
#include reduce

const WIDTH = 4u * QUADS;
const TEAM = LANES * COLUMNS;

struct Slice {
  x: u32,
  out: u32,
  // The place on the axis of this thread's first vector, which may start before an unaligned slice.
  first: i32,
  // The columns that are left, or zero for a thread with none.
  columns: u32,
}

struct Statistics {
  most: vec4f,
  sum: vec4f,
}

alias Held = array<Values, HELD>;

fn place_of(slice: Slice, round: u32, vector: u32) -> i32 {
  return slice.first + i32((round * HELD + vector) * LANES * select(1u, WIDTH, ALONG));
}

fn are_inputs(place: i32, half: u32) -> vec4<bool> {
  return select(vec4(u32(place) + 4u * half) + QUAD, vec4(u32(place)), WHOLE_VECTORS) < vec4(args.length);
}

// What lies outside the slice is -inf.
fn load_round(slice: Slice, round: u32) -> Held {
  var held: Held;
  @unroll for vector in HELD {
    let place = place_of(slice, round, vector);
    let offset = select(u32(place) * args.x.strides.y, u32(place), ALONG);
    held[vector] = x_load(select(0u, slice.x + offset, place < i32(args.length)));
    @unroll for i in QUADS {
      held[vector][i] = select(vec4(args.negative_infinity), held[vector][i], are_inputs(place, i));
    }
  }
  return held;
}

fn maxima(held: Held) -> vec4f {
  var most = vec4(LOWEST);
  @unroll for vector in HELD { @unroll for i in QUADS { most = max(most, held[vector][i]); } }
  return select(most, vec4(largest(most)), ALONG);
}

fn weight(x: vec4f, most: vec4f) -> vec4f { return exp2((x - most) * LOG2_E); }

fn weights(held: Held, most: vec4f) -> vec4f {
  var sum = vec4f();
  @unroll for vector in HELD { @unroll for i in QUADS { sum += weight(held[vector][i], most); } }
  return select(sum, vec4(total(sum)), ALONG);
}

fn write_round(slice: Slice, round: u32, held: Held, statistics: Statistics) {
  var scaling: vec4f;
  @unroll for i in 4 {
    let sum = statistics.sum[i];
    scaling[i] = select(select(1.0 / sum, log_sum(0.0, sum), LOG), 0.0, is_zero(sum));
  }
  @unroll for vector in HELD {
    let place = place_of(slice, round, vector);
    var values: Values;
    @unroll for i in QUADS {
      let x = held[vector][i];
      let result = select(weight(x, statistics.most) * scaling, x - statistics.most - scaling, LOG);
      values[i] = select(vec4(select(0.0, args.negative_infinity, LOG)), result, are_inputs(place, i));
    }
    if ALONG && slice.columns > 0u {
      out_store_between(slice.out + u32(place), -place, i32(args.padded) - place, values);
    } else if !ALONG && place < i32(args.padded) {
      out_store(slice.out + u32(place) * args.out.strides.y, slice.columns, values);
    }
  }
}

fn across_team(own: Statistics) -> Statistics {
  let most = maxima_over(own.most, COLUMNS, TEAM);
  return Statistics(most, sums_over(own.sum * weight(own.most, most), COLUMNS, TEAM));
}

fn run(workgroup: u32) {
  // A second dispatch goes backwards, to meet what the first left in the cache.
  let wanted = select(workgroup, args.workgroups - 1u - workgroup, measured_GIVEN) * (THREADS / TEAM) + thread / TEAM;
  let team = min(wanted, args.teams - 1u);
  let lane = thread % TEAM / COLUMNS;
  let chunk = team % args.chunks;
  let outer = team / args.chunks / args.strips;
  let column = 4u * (team / args.chunks % args.strips * COLUMNS + thread % COLUMNS);
  let present = wanted == team && column < args.inner;
  let skipped = select(0u, column, present);
  let out = at(args.out, outer) + skipped;
  let first = select(i32(lane), i32(lane * WIDTH) - i32(out % WIDTH), ALONG);
  let slice = Slice(at(args.x, outer) + skipped, out, first, select(0u, args.inner - column, present));

  if ONE_ROUND {
    let held = load_round(slice, 0u);
    let most = maxima_over(maxima(held), COLUMNS, TEAM);
    write_round(slice, 0u, held, Statistics(most, sums_over(weights(held, most), COLUMNS, TEAM)));
    return;
  }

  let rounds = vec2(chunk, chunk + 1u) * args.rounds;
  var own = Statistics(vec4(LOWEST), vec4f());
  if measured_GIVEN {
    for (var other = lane; other < args.chunks; other += LANES) {
      let measured = measured_load(at2(args.measured, team - chunk + other, thread % COLUMNS));
      let most = max(own.most, measured[0]);
      own = Statistics(most, own.sum * weight(own.most, most) + measured[1] * weight(measured[0], most));
    }
  } else {
    for (var round = rounds.x; round < rounds.y; round++) {
      let held = load_round(slice, round);
      let most = max(own.most, maxima(held));
      own = Statistics(most, own.sum * weight(own.most, most) + weights(held, most));
    }
  }
  let whole = across_team(own);
  if statistics_GIVEN {
    if lane == 0u { statistics_store(at2(args.statistics, team, thread % COLUMNS), 8u, Values(whole.most, whole.sum)); }
    return;
  }
  for (var round = rounds.y; round > rounds.x; round--) {
    write_round(slice, round - 1u, load_round(slice, round - 1u), whole);
  }
}
