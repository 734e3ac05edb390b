// Makes a product's inputs ready for matrices: normed, scaled to fit f16, and rounded to it. A workgroup takes a row,
// and reads it twice: for its statistics, and to write it.
//
// Arguments
//   args.slots     the rows of each token
//   args.columns   the size of one
//   args.epsilon   what the norm adds to the mean of the squares
// Tensors
//   x              [tokens, slots, columns]         x_load
//   gain           [columns], for a norm            gain_load
//   narrowed       f16, as `x`, in whole eights     narrowed_store
//   exponents      i32 [tokens, slots]              exponents_set_int   the power of two that a row was divided by
#include product/group
#include runtime/reduce
#include runtime/scaling

// Eight values from `column` on, with zeros past the end of the row.
fn within_row(values: Values, column: u32) -> Values {
  var kept: Values;
  @unroll for quad in VALUE_QUADS {
    kept[quad] = select(vec4f(), values[quad], column + QUAD * quad + QUAD_PLACES < vec4(args.columns));
  }
  return kept;
}

fn inputs_at(slot: Slot, column: u32) -> Values { return within_row(x_load(at_slot(args.x, slot) + column), column); }

fn with_gains(inputs: Values, column: u32) -> Values {
  if !gain_GIVEN { return inputs; }
  let gains = within_row(gain_load(args.gain.offset + column), column);
  return Values(inputs[0] * gains[0], inputs[1] * gains[1]);
}

fn run(workgroup: u32) {
  let slot = slot_at(workgroup, args.slots);
  var squares = 0.0;
  var magnitude = 0.0;
  for (var column = VALUES * thread; column < args.columns; column += VALUES * THREADS) {
    let inputs = inputs_at(slot, column);
    squares += dot(inputs[0], inputs[0]) + dot(inputs[1], inputs[1]);
    magnitude = max(magnitude, largest_magnitude(with_gains(inputs, column)));
  }

  var norm = 1.0;
  if gain_GIVEN { norm = inverseSqrt(sum_over(squares, WHOLE_WORKGROUP) / f32(args.columns) + args.epsilon); }
  let exponent = fitting_exponent(max_over(magnitude, WHOLE_WORKGROUP) * norm);
  if thread == 0u { exponents_set_int(at_slot(args.exponents, slot), bitcast<u32>(exponent)); }

  for (var column = VALUES * thread; column < args.columns; column += VALUES * THREADS) {
    let normed = with_gains(inputs_at(slot, column), column) * norm;
    narrowed_store(at_slot(args.narrowed, slot) + column, VALUES, normed * power_of_two(-exponent));
  }
}
