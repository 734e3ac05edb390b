// What every product kernel knows of a call: its piece of the weights, its inputs, and what becomes of its sums.
//
// A norm costs no pass of its own. The gain goes onto the inputs, whose squares are summed on the way, and the root of
// their mean divides the sums.
//
// Constants
//   RAGGED                            whether a row ends within eight columns
//   SWIGLU                            whether each pair of rows, a gate and its up, makes one output
//   CAPPED                            whether the results have a soft cap
// Arguments
//   args.all_experts                  the experts of the whole weights. Any other id is unknown, and gives zeros
//   args.first_expert, args.experts   those that are in this piece
//   args.rows, args.columns           the size of each there. The tensors below have only those rows
//   args.epsilon                      what the norm adds to the mean of the squares
//   args.scale                        what the results are multiplied by
//   args.soft_cap                     what bounds them after that
// Tensors
//   x                                 [tokens, slots, columns]       x_fetch, x_widen
//   gain                              [columns], for a norm          gain_fetch, gain_widen
//   bias                              [all_experts, rows], optional  bias_load
//   out                               [tokens, slots, outputs]       out_store
//   residual                          `out`, if it is added to       residual_load
#include product/decoders/decoder
#include product/groups
#include rows/swiglu

// The piece of the weights

fn is_known(group: Group) -> bool { return group.expert < args.all_experts; }

// Whether this dispatch takes the group. The first piece also writes the zeros of unknown experts.
fn is_here(group: Group) -> bool {
  if group.count == 0u { return false; }
  let is_in_piece = group.expert - args.first_expert < args.experts;
  let is_first_piece = args.first_expert == 0u;
  return select(is_first_piece, is_in_piece, is_known(group));
}

// Of a group that is here, the expert to fetch and how many of its columns to sum.
fn expert_in_piece(group: Group) -> u32 { return select(0u, group.expert - args.first_expert, is_known(group)); }
fn columns_to_sum(group: Group) -> u32 { return select(0u, args.columns, is_known(group)); }

// What to fetch for an octet, or for the eight columns from `column` on. Past the end, the last will do.
fn readable_octet(octet: u32) -> u32 { return min(octet, (args.rows - 1u) / OCTET); }
fn readable(column: u32) -> u32 { return min(column, (args.columns - 1u) & ~(VALUES - 1u)); }

fn columns_left(column: u32) -> i32 { return i32(args.columns) - i32(column); }

// The first `count` values, and zeros. Unless rows are RAGGED, that is all or none.
fn leading(values: Values, count: i32) -> Values {
  var kept: Values;
  @unroll for quad in VALUE_QUADS {
    var places = vec4i();
    if RAGGED { places = vec4i(QUAD * quad + QUAD_PLACES); }
    kept[quad] = select(vec4f(), values[quad], places < vec4(count));
  }
  return kept;
}

// The inputs

// The index in `x` of a member's first input.
fn inputs_of(group: Group, member: u32) -> u32 { return at_slot(args.x, slot_of(group, member)); }

fn fetch_gain(column: u32) -> Raw { return gain_fetch(args.gain.offset + readable(column)); }

struct Inputs {
  // Times their gains.
  values: Values,
  // The sum of the squares of all inputs so far, for a norm.
  squares: f32,
}

// The first `count` of eight inputs, and zeros.
fn widen_inputs(x: Raw, gain: Raw, count: i32, earlier_squares: f32) -> Inputs {
  var inputs = Inputs(leading(x_widen(x), count), earlier_squares);
  if !gain_GIVEN { return inputs; }
  @unroll for i in VALUES {
    let value = inputs.values[i / QUAD][i % QUAD];
    inputs.squares = fma(value, value, inputs.squares);
  }
  var gains = gain_widen(gain);
  if RAGGED { gains = leading(gains, count); }
  @unroll for quad in VALUE_QUADS { inputs.values[quad] *= gains[quad]; }
  return inputs;
}

// The results

// Of one member, over all the columns.
struct Sums {
  // The dot product of its inputs with each row of an octet.
  rows: Values,
  // Of its inputs, for a norm.
  squares: f32,
}

// Each gate's row is beside that of its up.
fn activate_pairs(rows: Values) -> vec4f { return swiglu(vec4(rows[0].xz, rows[1].xz), vec4(rows[0].yw, rows[1].yw)); }

// What an octet's sums come to, before the scale.
fn results_of(group: Group, octet: u32, sums: Sums) -> Values {
  if !is_known(group) { return Values(); }
  var values = sums.rows;
  if gain_GIVEN { values *= inverseSqrt(sums.squares / f32(args.columns) + args.epsilon); }
  if bias_GIVEN { values += bias_load(at(args.bias, group.expert) + OCTET * octet); }
  if SWIGLU { values = from_quad(activate_pairs(values)); }
  return values;
}

fn outputs_in(rows: u32) -> u32 {
  if SWIGLU { return rows / 2u; }
  return rows;
}

// WGSL's own tanh may overflow, and is not exact enough near zero.
fn capped(values: vec4f) -> vec4f {
  const NEAR_ZERO = vec4(0.03);
  let x = values / args.soft_cap;
  let small = exp(-2.0 * abs(x));
  let far = sign(x) * (1.0 - small) / (1.0 + small);
  let near = x * (1.0 - x * x / 3.0);
  return args.soft_cap * select(far, near, (abs(x) < NEAR_ZERO) | are_nan(x));
}

// After the scale and any soft cap.
fn scaled(results: Values) -> Values {
  let values = results * args.scale;
  if CAPPED { return Values(capped(values[0]), capped(values[1])); }
  return values;
}

fn write_octet(slot: Slot, octet: u32, results: Values) {
  let first = outputs_in(OCTET * octet);
  var values = scaled(results);
  if residual_GIVEN { values += residual_load(at_slot(args.residual, slot) + first); }
  out_store(at_slot(args.out, slot) + first, outputs_in(args.rows) - first, values);
}

// Writes nothing for a member or an octet past the last.
fn write_member(group: Group, member: u32, octet: u32, sums: Sums) {
  if member < group.count && OCTET * octet < args.rows {
    write_octet(slot_of(group, member), octet, results_of(group, octet, sums));
  }
}
