// The order in which top-k ranks logits, as integers, and the probabilities that it gives them.

const NEGATIVE_INFINITY_ORDER = 0x007fffffu;

// -0 is +0, and NaN is 1, below -inf. Zero is below every logit.
fn order_of(logit: f32) -> u32 {
  let bits = select(bitcast<u32>(logit), 0u, is_zero(logit));
  return select(bits ^ (u32(i32(bits) >> 31u) | 0x80000000u), 1u, is_nan(logit));
}

fn logit_of(order: u32) -> f32 { return bitcast<f32>(order ^ (u32(i32(~order) >> 31u) | 0x80000000u)); }

// A logit's order and its inverted id. A greater key comes first, no two are equal, and zero is below them all.
alias Key = vec2u;

fn key_of(logit: f32, id: u32) -> Key { return Key(order_of(logit), ~id); }
fn id_of(key: Key) -> u32 { return ~key.y; }
fn precedes(a: Key, b: Key) -> bool { return (a.x > b.x) | ((a.x == b.x) & (a.y > b.y)); }

// The softmax of a row.
struct Softmax {
  most: f32,
  inverse_temperature: f32,
  sum: f32,
}

fn weights_in(softmax: Softmax, logits: vec4f) -> vec4f {
  return exp2((logits - softmax.most) * (softmax.inverse_temperature * LOG2_E));
}

fn weight_in(softmax: Softmax, logit: f32) -> f32 { return weights_in(softmax, vec4(logit)).x; }

// A weight's share of the row, or of the `chosen` weights. A NaN anywhere in the row shows either way.
fn probability(softmax: Softmax, weight: f32, renormalize: bool, chosen: f32) -> f32 {
  let sum = select(softmax.sum, chosen, renormalize && !is_nan(softmax.sum));
  return select(weight / sum, 0.0, is_zero(sum));
}
