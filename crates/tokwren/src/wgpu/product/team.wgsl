// Streams the weights past a group of up to four slots, reading each once. A team of LANES threads takes an octet of
// rows, and its lanes take eight columns each, in turn.
//
// Constants
//   LANES   the threads of a team
#include product/call
#include runtime/reduce

const TEAMS = THREADS / LANES;
// The columns that a team takes at a step.
const STEP = VALUES * LANES;

fn own_team() -> u32 { return thread / LANES; }
fn own_lane() -> u32 { return thread % LANES; }

alias FetchedOctet = array<Fetched, OCTET>;
// Eight values for each member of the group.
alias MemberValues = array<Values, GROUP>;

// Eight columns of a row have one minimum, so it meets only the sum of their inputs.
fn subtract_mins(earlier: MemberValues, weights: FetchedOctet, inputs: MemberValues) -> MemberValues {
  var mins: Values;
  @unroll for row in OCTET { mins[row / QUAD][row % QUAD] = min_of(weights[row]); }
  var sums = earlier;
  @unroll for member in GROUP {
    let summed = vec4(total(inputs[member][0] + inputs[member][1]));
    @unroll for quad in OCTET_QUADS { sums[member][quad] = fma(-mins[quad], summed, sums[member][quad]); }
  }
  return sums;
}

// Adds the dot products of each member's inputs with eight columns of an octet. A quad of rows is decoded at a time.
fn add_columns(earlier: MemberValues, weights: FetchedOctet, inputs: MemberValues, count: i32) -> MemberValues {
  var sums = earlier;
  @unroll for quad in OCTET_QUADS {
    var rows: FourRows;
    var scales: vec4f;
    @unroll for row in QUAD {
      rows[row] = decode(weights[QUAD * quad + row], count);
      scales[row] = scale_of(weights[QUAD * quad + row]);
    }
    @unroll for member in GROUP { sums[member][quad] = fma(dots(rows, inputs[member]), scales, sums[member][quad]); }
  }
  if HAS_MINS { sums = subtract_mins(sums, weights, inputs); }
  return sums;
}

// Adds up the sums of a team's lanes. `squares` has a place for each member. Lane m gets the totals of member m.
fn sum_lanes(sums: MemberValues, squares: vec4f) -> Sums {
  var team_squares = squares;
  if gain_GIVEN { team_squares = sums_over(squares, within_team(LANES)); }
  var own: Sums;
  @unroll for member in GROUP {
    let rows = value_sums_over(sums[member], within_team(LANES));
    if own_lane() % GROUP == member { own = Sums(rows, team_squares[member]); }
  }
  return own;
}

// Where a team's weights and inputs are.
struct Source {
  expert: u32,
  octet: u32,
  // The index in `x` of each member's first input.
  inputs: array<u32, GROUP>,
}

// What a thread loads for a step.
struct Held {
  weights: array<Loads, OCTET_QUADS>,
  x: array<Raw, GROUP>,
  gain: Raw,
}

// A load that has the whole octet is the same for both quads, and compilers keep only one.
fn fetch_step(source: Source, column: u32) -> Held {
  var held: Held;
  @unroll for quad in OCTET_QUADS { held.weights[quad] = fetch_quad(source.expert, source.octet, quad, column); }
  @unroll for member in GROUP { held.x[member] = x_fetch(source.inputs[member] + column); }
  held.gain = fetch_gain(column);
  return held;
}

// A thread's sums over its columns so far. `squares` has a place for each member.
struct LaneSums {
  rows: MemberValues,
  squares: vec4f,
}

fn add_step(sums: ptr<function, LaneSums>, held: Held, column: u32) {
  var count = i32(VALUES);
  if RAGGED { count = columns_left(column); }
  var inputs: MemberValues;
  @unroll for member in GROUP {
    let widened = widen_inputs(held.x[member], held.gain, count, sums.squares[member]);
    inputs[member] = widened.values;
    sums.squares[member] = widened.squares;
  }
  var weights: FetchedOctet;
  @unroll for row in OCTET { weights[row] = row_of(held.weights[row / QUAD], row / QUAD, row % QUAD); }
  sums.rows = add_columns(sums.rows, weights, inputs, count);
}

// The sums of an octet, of which lane m gets member m's. The whole workgroup calls this, after `prepare_decoder`.
fn stream(group: Group, wanted_octet: u32) -> Sums {
  var source: Source;
  source.expert = expert_in_piece(group);
  source.octet = readable_octet(wanted_octet);
  @unroll for member in GROUP { source.inputs[member] = inputs_of(group, member); }

  let first_column = VALUES * own_lane();
  var held = fetch_step(source, readable(first_column));
  var sums: LaneSums;
  for (var column = first_column; column < columns_to_sum(group); column += STEP) {
    add_step(&sums, held, column);
    // Fetching further ahead costs more in registers than it gains.
    if column + STEP < args.columns { held = fetch_step(source, column + STEP); }
  }
  return sum_lanes(sums.rows, sums.squares);
}
