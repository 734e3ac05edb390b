// What both attention kernels know of a call: what each query sees, and how a row is written.

// The keys from `begin` up to `end`.
struct Keys {
  begin: i32,
  end: i32,
}

struct Sequence {
  index: u32,
  first_token: u32,
  end_token: u32,
  start: i32,
  length: i32,
  overlong: bool,
}

// A padding token gets a sequence with no tokens and no keys.
fn sequence_of(token: u32) -> Sequence {
  var index = token / args.queries;
  var tokens = vec2(index, index + 1u) * args.queries;
  if offsets_GIVEN {
    index = 0u;
    for (var end = args.sequences; index + 1u < end;) {
      let middle = (index + end) / 2u;
      if offsets_int(at(args.offsets, middle)) <= i32(token) { index = middle; } else { end = middle; }
    }
    let offsets = vec2(offsets_int(at(args.offsets, index)), offsets_int(at(args.offsets, index + 1u)));
    tokens = vec2u(clamp(offsets, vec2(0), vec2(i32(args.tokens))));
    if token < tokens.x || token >= tokens.y { return Sequence(); }
  }
  let length = select(i32(args.capacity), max(lengths_int(at(args.lengths, index)), 0), lengths_GIVEN);
  let overlong = length > i32(args.capacity);
  let start = max(starts_int(at(args.starts, index)), 0);
  return Sequence(index, tokens.x, tokens.y, start, select(length, 0, overlong), overlong);
}

fn position_of(sequence: Sequence, token: u32) -> i32 {
  if positions_GIVEN { return positions_int(at(args.positions, token)); }
  return sequence.length - (i32(sequence.end_token) - i32(token));
}

fn seen_by(sequence: Sequence, token: u32) -> Keys {
  let position = position_of(sequence, token);
  let keys = Keys(max(sequence.start, max(position, 0) - i32(args.window) + 1), min(position, sequence.length - 1) + 1);
  if keys.end <= keys.begin { return Keys(); }
  return keys;
}

// ALiBi is measured from here, not from a position far past the keys, where f32 would lose its steps.
fn anchor_of(sequence: Sequence, token: u32) -> i32 { return clamp(position_of(sequence, token), 0, sequence.length); }

fn slope_of(head: u32) -> f32 { return slopes_get(at(args.slopes, head)) * LOG2_E; }

// Over some logits s, in base 2: their maximum, the sum of 2^(s - most), and four dimensions of that times the values.
struct State {
  most: f32,
  sum: f32,
  values: vec4f,
}

const EMPTY = State(-3e38, 0.0, vec4f());

fn merged(a: State, b: State) -> State {
  let most = max(a.most, b.most);
  let factors = exp2(vec2(a.most, b.most) - most);
  return State(most, a.sum * factors.x + b.sum * factors.y, a.values * factors.x + b.values * factors.y);
}

fn write_row(token: u32, head: u32, dimension: u32, keys: State) {
  var state = keys;
  if slopes_GIVEN {
    let sequence = sequence_of(token);
    state.most -= slope_of(head) * f32(position_of(sequence, token) - anchor_of(sequence, token));
  }
  if sinks_GIVEN { state = merged(state, State(sinks_get(at(args.sinks, head)) * LOG2_E, 1.0, vec4f())); }
  let scale = select(1.0, v_scale_get(at(args.v_scale, head / args.ratio)), v_scale_GIVEN);
  let values = select(state.values * (scale / state.sum), vec4f(), is_zero(state.sum));
  out_store(at2(args.out, token, head) + dimension, 4u, quad(values));
  if dimension == 0u { lse_set(at2(args.lse, token, head), log_sum(state.most * LN_2, state.sum)); }
}
