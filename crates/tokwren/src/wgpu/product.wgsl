// What both product kernels know of a call: which slots a workgroup has, their inputs, and what becomes of their sums.
//
// A norm costs no pass of its own. The gain goes onto the inputs, whose squares are summed on the way, and the root of
// their mean divides the sums.
#include weights

// Up to GROUP slots that share an expert.
struct Group {
  expert: u32,
  first: u32,
  count: u32,
}

fn group_of(index: u32) -> Group {
  if groups_GIVEN {
    let group = words_4(groups_fetch(at(args.groups, index)));
    return Group(group.x, group.y, group.z);
  }
  if ids_GIVEN { return Group(u32(ids_int(at2(args.ids, index / args.slots, index % args.slots))), index, 1u); }
  return Group(0u, index * GROUP, min(GROUP, args.tokens - index * GROUP));
}

fn is_known(group: Group) -> bool { return group.expert < args.all_experts; }

// Whether this piece of the weights has the group's expert. The first piece also writes the zeros of unknown ones.
fn is_here(group: Group) -> bool {
  if group.count == 0u { return false; }
  return select(args.first_expert == 0u, group.expert - args.first_expert < args.experts, is_known(group));
}

// A member's token and slot. Members past the last repeat it.
fn slot_of(group: Group, member: u32) -> vec2u {
  var index = group.first + min(member, group.count - 1u);
  if order_GIVEN { index = u32(order_int(at(args.order, index))); }
  return vec2(index / args.slots, index % args.slots);
}

fn inputs_of(group: Group, member: u32) -> u32 {
  let slot = slot_of(group, member);
  return at2(args.x, slot.x, slot.y);
}

// Where to load the eight columns from `column` on. Past the end, any will do.
fn readable(column: u32) -> u32 { return min(column, (args.columns - 1u) & ~7u); }
fn left_at(column: u32) -> i32 { return i32(args.columns) - i32(column); }
fn fetch_gain(column: u32) -> Raw { return gain_fetch(args.gain.offset + readable(column)); }

// The first `count` inputs times their gains, and zeros.
fn widen_inputs(x: Raw, gain: Raw, count: i32, squares: ptr<function, f32>) -> Values {
  let values = leading(x_widen(x), count);
  if !gain_GIVEN { return values; }
  @unroll for i in 8 { *squares = fma(values[i / 4][i % 4], values[i / 4][i % 4], *squares); }
  let gains = leading(gain_widen(gain), select(8, count, RAGGED));
  return Values(values[0] * gains[0], values[1] * gains[1]);
}

fn swiglu(sums: Values) -> vec4f {
  let gates = vec4(sums[0].xz, sums[1].xz);
  let ups = vec4(sums[0].yw, sums[1].yw);
  let gate = min(gates, vec4(args.high));
  let result = gate / (1.0 + exp(-args.alpha * gate)) * (min(max(ups, vec4(args.low)), vec4(args.high)) + args.offset);
  return select(result, vec4(args.nan), are_nan(gates) | are_nan(ups));
}

// What an octet's sums come to, before the scale.
fn results(group: Group, octet: u32, sums: Values, squares: f32) -> Values {
  if !is_known(group) { return Values(); }
  var values = sums;
  if gain_GIVEN { values *= inverseSqrt(squares / f32(args.columns) + args.epsilon); }
  if bias_GIVEN { values += bias_load(at(args.bias, group.expert) + 8u * octet); }
  if SWIGLU { values = quad(swiglu(values)); }
  return values;
}

fn write_octet(slot: vec2u, octet: u32, results: Values) {
  const HALVED = u32(SWIGLU);
  let first = (8u * octet) >> HALVED;
  var values = results * args.scale;
  if residual_GIVEN { values += residual_load(at2(args.residual, slot.x, slot.y) + first); }
  out_store(at2(args.out, slot.x, slot.y) + first, (args.rows >> HALVED) - first, values);
}

fn write_member(group: Group, member: u32, octet: u32, sums: Values, squares: f32) {
  if member < group.count && 8u * octet < args.rows {
    write_octet(slot_of(group, member), octet, results(group, octet, sums, squares));
  }
}
