// The softmax of steps.wgsl. A team takes a row, and a thread eight of a step's keys.
//
// Sums in matrices are slow to rescale, so they do not follow the row's maximum. They count in a unit, which changes
// only when a weight would pass f16's range. A weight also carries the power of two that its value was divided by.
#include attention/parts
#include runtime/matrices/fragments

const ROW_LANES = TILE_KEYS / VALUES;

// Logarithms of weights: the most that one may have, and what the largest is given when the unit changes.
const HIGHEST_WEIGHT = 15.0;
const FRESH_WEIGHT = 7.0;
// So low that sums in it come to nothing in any other.
const LOWEST_UNIT = -1000.0;

// A row, over the keys so far.
struct Running {
  // Its sum is over this thread's keys alone.
  softmax: Softmax,
  // Times 2^unit, the sums in matrices are those of a Partial.
  unit: f32,
}

const NOT_STARTED = Running(NO_SCORES, LOWEST_UNIT);

struct Step {
  running: Running,
  weights: Values,
  has_new_unit: bool,
  // What the earlier sums must then be multiplied by.
  kept: f32,
}

fn row_max(values: Values) -> f32 { return team_max(largest(max(values[0], values[1])), ROW_LANES); }
fn less(values: Values, amount: f32) -> Values { return Values(values[0] - amount, values[1] - amount); }
fn powers_of_two(exponents: Values) -> Values { return Values(exp2(exponents[0]), exp2(exponents[1])); }

fn weigh_step(before: Running, scores: Values, value_exponents: Values) -> Step {
  let most = max(before.softmax.most, row_max(scores));
  let fall = before.softmax.most - most;
  let below_most = less(scores, most);
  let terms = powers_of_two(below_most);
  let sum = before.softmax.sum * exp2(fall) + total(terms[0] + terms[1]);

  let logarithms = below_most + value_exponents;
  let highest = row_max(logarithms);
  let earlier_unit = max(before.unit + fall, LOWEST_UNIT);
  let has_new_unit = highest - earlier_unit > HIGHEST_WEIGHT;
  let unit = select(earlier_unit, highest - FRESH_WEIGHT, has_new_unit);

  let weights = powers_of_two(less(logarithms, unit));
  return Step(Running(Softmax(most, sum), unit), weights, has_new_unit, exp2(earlier_unit - unit));
}

// Over all the team's keys.
fn whole_softmax(running: Running) -> Softmax {
  return Softmax(running.softmax.most, team_sum(running.softmax.sum, ROW_LANES));
}

// In two factors, since the unit itself may be past f32's range.
fn without_unit(sums: vec4f, running: Running) -> vec4f {
  let root = exp2(running.unit / 2.0);
  return sums * root * root;
}
