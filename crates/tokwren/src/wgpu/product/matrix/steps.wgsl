// The steps in which a tile goes through its columns. A step's weights and inputs pass through workgroup memory as f16,
// while the next are on their way. To fill that, a team loads some quads of rows and some members, with eight columns
// to a thread. Then a subgroup sums some fragments of rows for some of members, over one part of the step's columns.
//
// Constants
//   TILE_ROWS          the rows of a tile
//   PARTS              the parts of a step
//   COLUMN_FRAGMENTS   the columns of a part
//   ROW_FRAGMENTS      the rows of a subgroup
//   MEMBER_FRAGMENTS   and its members
//   WEIGHT_LOADS       the quads of rows that a team loads
//   INPUT_LOADS        and the members
//   HELD_STEPS         the steps that are on their way at once
//   WHOLE_STEPS        whether a row ends with a step
#include product/call
#include runtime/matrices/fragments

const PART_COLUMNS = COLUMN_FRAGMENTS * FRAGMENT;
const STEP = PARTS * PART_COLUMNS;

// `operands` has a line for each member, and then one for each row of weights. A fragment of members may take in lines
// that are stale or are weights, but those sums are never written.
const LINE_STRIDE = STEP + OPERAND_GAP;
const FIRST_WEIGHT = GROUP * LINE_STRIDE;
const OPERANDS = FIRST_WEIGHT + TILE_ROWS * LINE_STRIDE;

// What a subgroup sums.
const SUBGROUP_ROWS = ROW_FRAGMENTS * FRAGMENT;
const SUBGROUP_MEMBERS = MEMBER_FRAGMENTS * FRAGMENT;
const ROW_SHARES = TILE_ROWS / SUBGROUP_ROWS;
const PART_SUBGROUPS = SUBGROUPS / PARTS;
fn first_row_of(subgroup: u32) -> u32 { return subgroup % ROW_SHARES * SUBGROUP_ROWS; }
fn first_member_of(subgroup: u32) -> u32 { return subgroup % PART_SUBGROUPS / ROW_SHARES * SUBGROUP_MEMBERS; }
fn first_column_of(subgroup: u32) -> u32 { return subgroup / PART_SUBGROUPS % PARTS * PART_COLUMNS; }
alias OwnSums = array<array<SumFragment, ROW_FRAGMENTS>, MEMBER_FRAGMENTS>;

// What a thread loads.
const LANES = STEP / VALUES;
const TEAMS = THREADS / LANES;
fn own_column() -> u32 { return thread % LANES * VALUES; }
fn own_team() -> u32 { return thread / LANES; }
fn loaded_member(load: u32) -> u32 { return TEAMS * load + own_team(); }
fn loaded_quad(load: u32) -> u32 { return WEIGHT_LOADS * own_team() + load; }
fn loaded_row(load: u32, row: u32) -> u32 { return QUAD * loaded_quad(load) + row; }

// A float for each of those rows, and the power of two that each is divided by.
alias OfOwnRows = array<vec4f, WEIGHT_LOADS>;
alias OwnExponents = array<vec4i, WEIGHT_LOADS>;

// Those of the whole tile, for the threads that write its sums.
var<workgroup> row_exponents: array<i32, TILE_ROWS>;

// Records a thread's exponents, and gives what to multiply its rows by.
fn factors_of(exponents: OwnExponents) -> OfOwnRows {
  var factors: OfOwnRows;
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD {
      if own_column() == 0u { row_exponents[loaded_row(load, row)] = exponents[load][row]; }
      factors[load][row] = power_of_two(-exponents[load][row]);
    }
  }
  return factors;
}

// Where a thread's loads come from.
struct Source {
  expert: u32,
  octet: u32,
  members: u32,
  // The index in `x` of each member's first input.
  inputs: array<u32, INPUT_LOADS>,
}

fn source_of(group: Group, first_row: u32) -> Source {
  var source: Source;
  source.expert = expert_in_piece(group);
  source.octet = readable_octet((first_row + loaded_row(0u, 0u)) / OCTET);
  source.members = group.count;
  @unroll for load in INPUT_LOADS { source.inputs[load] = inputs_of(group, loaded_member(load)); }
  return source;
}

struct Loaded {
  weights: array<Loads, WEIGHT_LOADS>,
  x: array<vec4u, INPUT_LOADS>,
}

// No load is under a condition, since a compiler would then copy what it loads, and wait for it to do so.
fn load_step(source: Source, first_column: u32) -> Loaded {
  let column = readable(first_column + own_column());
  var loaded: Loaded;
  @unroll for load in WEIGHT_LOADS {
    loaded.weights[load] = fetch_quad(source.expert, source.octet, loaded_quad(load) % OCTET_QUADS, column);
  }
  @unroll for load in INPUT_LOADS { loaded.x[load] = words_4(x_fetch(source.inputs[load] + column)); }
  return loaded;
}

// `count` is as `decode` takes it.
fn put_weights(loaded: Loaded, count: i32, factors: OfOwnRows, magnitudes: ptr<function, OfOwnRows>) {
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD {
      let weights = row_of(loaded.weights[load], loaded_quad(load) % OCTET_QUADS, row);
      magnitudes[load][row] = max(magnitudes[load][row], largest_magnitude(weights_of(weights, count)));
      let place = FIRST_WEIGHT + loaded_row(load, row) * LINE_STRIDE + own_column();
      put_packed(place, operands_of(weights, count, factors[load][row]));
    }
  }
}

// Most lines of a small group have no member.
const PUTS_ALL_MEMBERS = GROUP > FRAGMENT && GROUP % TEAMS == 0u;

fn put_inputs(loaded: Loaded, count: i32, members: u32) {
  @unroll for load in INPUT_LOADS {
    let member = loaded_member(load);
    let inputs = select(vec4u(), loaded.x[load], WHOLE_STEPS || count > 0);
    if PUTS_ALL_MEMBERS || member < members { put_packed(member * LINE_STRIDE + own_column(), inputs); }
  }
}

fn multiply_fragments(sums: ptr<function, OwnSums>) {
  let subgroup = own_subgroup();
  let own_inputs = first_member_of(subgroup) * LINE_STRIDE + first_column_of(subgroup);
  let own_weights = FIRST_WEIGHT + first_row_of(subgroup) * LINE_STRIDE + first_column_of(subgroup);
  @unroll for columns in COLUMN_FRAGMENTS {
    var weights: array<RightFragment, ROW_FRAGMENTS>;
    @unroll for rows in ROW_FRAGMENTS {
      weights[rows] = load_right_transposed(own_weights + FRAGMENT * (rows * LINE_STRIDE + columns), LINE_STRIDE);
    }
    @unroll for members in MEMBER_FRAGMENTS {
      let inputs = load_left(own_inputs + FRAGMENT * (members * LINE_STRIDE + columns), LINE_STRIDE);
      @unroll for rows in ROW_FRAGMENTS {
        sums[members][rows] = multiply_add(inputs, weights[rows], sums[members][rows]);
      }
    }
  }
}

fn multiply_step(sums: ptr<function, OwnSums>) {
  workgroupBarrier();
  if multiplies() { multiply_fragments(sums); }
  workgroupBarrier();
}

// Adds up all the columns. It gives the largest magnitude that this thread met in each row, which costs nothing unless
// that is used.
fn sum_columns(sums: ptr<function, OwnSums>, source: Source, exponents: OwnExponents) -> OfOwnRows {
  var held: array<Loaded, HELD_STEPS>;
  @unroll for step in HELD_STEPS { held[step] = load_step(source, step * STEP); }
  let factors = factors_of(exponents);
  var magnitudes: OfOwnRows;
  var first = 0u;
  loop {
    @unroll for step in HELD_STEPS {
      let count = columns_left(first + own_column());
      put_weights(held[step], count, factors, &magnitudes);
      put_inputs(held[step], count, source.members);
      if first + STEP >= args.columns { break; }
      held[step] = load_step(source, first + HELD_STEPS * STEP);
      multiply_step(sums);
      first += STEP;
    }
  }
  multiply_step(sums);
  return magnitudes;
}
