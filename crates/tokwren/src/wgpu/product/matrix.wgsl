// Products of many slots, on cooperative matrices. A workgroup takes TILE_ROWS rows for one group, and a subgroup sums
// some fragments of rows for some of members. A step's columns pass through workgroup memory as f16, while the next are
// on their way. To fill that, a team loads a quad of rows and some members, with eight columns to a thread.
//
// narrow.wgsl has fitted the inputs to f16. Weights are first taken at a scale that suits those of real models, and
// each row's largest is noted on the way. If any row did not fit, the workgroup starts again, with a scale for each
// row.
//
// Constants
//   TILE_ROWS          the rows of a workgroup
//   COLUMN_FRAGMENTS   the columns of a step
//   ROW_FRAGMENTS      the rows of a subgroup
//   MEMBER_FRAGMENTS   and its members
//   INPUT_LOADS        the members that a team loads
//   WHOLE_STEPS        whether a row ends with a step
// Arguments
//   args.row_tiles     the workgroups that a group takes
// Tensors
//   exponents          i32 [tokens, slots]   exponents_int   the power of two that each row of `x` was divided by
#include product/call
#include runtime/matrices/fragments

const TILE_COLUMNS = COLUMN_FRAGMENTS * FRAGMENT;

// `operands` has a line for each row of weights, and then one for each member.
const LINE_STRIDE = TILE_COLUMNS + OPERAND_GAP;
const FIRST_INPUT = TILE_ROWS * LINE_STRIDE;
const OPERANDS = FIRST_INPUT + GROUP * LINE_STRIDE;

// `stored_sums` has one fragment of each subgroup's at a time, with a row for each member.
const FRAGMENT_SUMS = FRAGMENT * FRAGMENT;
const STORED_SUMS = SUBGROUPS * FRAGMENT_SUMS;

// Weights are first divided by two to this power. Then a row fits if its largest is from 2^-12 to 4,094.
const USUAL_EXPONENT = -4;
// Below this, f16's subnormals would leave a row's weights fewer than 16 bits of its largest.
const LEAST_FITTING = 0x1p-8f;

struct Member {
  slot: Slot,
  // Of its inputs.
  exponent: i32,
}

var<workgroup> row_exponents: array<i32, TILE_ROWS>;
var<workgroup> members: array<Member, GROUP>;
var<workgroup> has_misfit: PaddedAtomic;

// What a subgroup sums.
const SUBGROUP_ROWS = ROW_FRAGMENTS * FRAGMENT;
const SUBGROUPS_ACROSS = TILE_ROWS / SUBGROUP_ROWS;
fn first_row_of(subgroup: u32) -> u32 { return subgroup % SUBGROUPS_ACROSS * SUBGROUP_ROWS; }
fn first_member_of(subgroup: u32) -> u32 { return subgroup / SUBGROUPS_ACROSS * MEMBER_FRAGMENTS * FRAGMENT; }
alias OwnSums = array<array<SumFragment, ROW_FRAGMENTS>, MEMBER_FRAGMENTS>;

// What a thread loads. There may be more teams than lines for them.
const LANES = TILE_COLUMNS / VALUES;
const TEAMS = THREADS / LANES;
const TILE_QUADS = TILE_ROWS / QUAD;
fn own_column() -> u32 { return thread % LANES * VALUES; }
fn own_team() -> u32 { return thread / LANES; }
fn loaded_member(load: u32) -> u32 { return TEAMS * load + own_team(); }
fn team_loads(count: u32) -> bool { return TEAMS <= count || own_team() < count; }

// Where that comes from.
struct Source {
  expert: u32,
  first_octet: u32,
  // The index in `x` of each member's first input.
  inputs: array<u32, INPUT_LOADS>,
}

struct Loaded {
  weights: Loads,
  x: array<vec4u, INPUT_LOADS>,
}

fn load_step(source: Source, first_column: u32) -> Loaded {
  let column = readable(first_column + own_column());
  var loaded: Loaded;
  let quad = own_team() % TILE_QUADS;
  let octet = readable_octet(source.first_octet + quad / OCTET_QUADS);
  loaded.weights = fetch_quad(source.expert, octet, quad % OCTET_QUADS, column);
  @unroll for load in INPUT_LOADS { loaded.x[load] = words_4(x_fetch(source.inputs[load] + column)); }
  return loaded;
}

// Gives a bound on the magnitudes of each row's weights, times its scale.
fn put_weights(loaded: Loaded, count: i32, scales: vec4f) -> vec4f {
  var bounds: vec4f;
  @unroll for row in QUAD {
    let weights = row_of(loaded.weights, own_team() % OCTET_QUADS, row);
    bounds[row] = bound_of(weights, count, scales[row]);
    put_packed((QUAD * own_team() + row) * LINE_STRIDE + own_column(), operands_of(weights, count, scales[row]));
  }
  return bounds;
}

fn put_inputs(loaded: Loaded, count: i32) {
  @unroll for load in INPUT_LOADS {
    let place = FIRST_INPUT + loaded_member(load) * LINE_STRIDE + own_column();
    put_packed(place, select(vec4u(), loaded.x[load], WHOLE_STEPS || count > 0));
  }
}

fn multiply_tiles(sums: ptr<function, OwnSums>) {
  let own_weights = first_row_of(own_subgroup()) * LINE_STRIDE;
  let own_inputs = FIRST_INPUT + first_member_of(own_subgroup()) * LINE_STRIDE;
  @unroll for columns in COLUMN_FRAGMENTS {
    var weights: array<RightFragment, ROW_FRAGMENTS>;
    @unroll for rows in ROW_FRAGMENTS {
      weights[rows] = load_right_transposed(own_weights + FRAGMENT * (rows * LINE_STRIDE + columns), LINE_STRIDE);
    }
    @unroll for fragment in MEMBER_FRAGMENTS {
      let inputs = load_left(own_inputs + FRAGMENT * (fragment * LINE_STRIDE + columns), LINE_STRIDE);
      @unroll for rows in ROW_FRAGMENTS {
        sums[fragment][rows] = multiply_add(inputs, weights[rows], sums[fragment][rows]);
      }
    }
  }
}

// Adds up all the columns, and gives the largest magnitude that this thread met in each row.
fn sum_columns(sums: ptr<function, OwnSums>, group: Group, source: Source, scales: vec4f) -> vec4f {
  var magnitudes: vec4f;
  var next = load_step(source, 0u);
  for (var first = 0u; first < columns_to_sum(group); first += TILE_COLUMNS) {
    let loaded = next;
    // Without the condition, a compiler may move these loads down to where they are needed.
    if first + TILE_COLUMNS < args.columns { next = load_step(source, first + TILE_COLUMNS); }
    let count = columns_left(first + own_column());
    if team_loads(TILE_QUADS) { magnitudes = max(magnitudes, put_weights(loaded, count, scales)); }
    if team_loads(GROUP) { put_inputs(loaded, count); }
    workgroupBarrier();
    if multiplies() { multiply_tiles(sums); }
    workgroupBarrier();
  }
  return magnitudes;
}

fn fits_usually(magnitude: f32) -> bool {
  return is_zero(magnitude) || (LEAST_FITTING <= magnitude && magnitude <= LARGEST_F16);
}

// Notes each row's exponent, and whether any is not the usual one. It gives what to multiply their weights by.
fn fit_rows(first_row: u32, magnitudes: vec4f) -> vec4f {
  var scales: vec4f;
  @unroll for row in QUAD {
    let line = QUAD * own_team() + row;
    let magnitude = team_max(magnitudes[row], LANES);
    var exponent = USUAL_EXPONENT;
    if first_row + line < args.rows && !fits_usually(magnitude) {
      exponent = fitting_exponent(magnitude * power_of_two(USUAL_EXPONENT));
      atomicStore(&has_misfit[0], 1);
    }
    if team_loads(TILE_QUADS) && own_column() == 0u { row_exponents[line] = exponent; }
    scales[row] = power_of_two(-exponent);
  }
  return scales;
}

// Puts each subgroup's fragment of this number into workgroup memory. No index is a variable, so all stay in registers.
fn store_fragment(sums: ptr<function, OwnSums>, number: u32) {
  @unroll for fragment in MEMBER_FRAGMENTS {
    @unroll for rows in ROW_FRAGMENTS {
      if number == fragment * ROW_FRAGMENTS + rows {
        store_sums(sums[fragment][rows], own_subgroup() * FRAGMENT_SUMS, FRAGMENT);
      }
    }
  }
}

// Writes those fragments, with a thread to each octet of a member.
fn write_fragment(group: Group, first_row: u32, number: u32) {
  let place = OCTET * thread;
  let subgroup = place / FRAGMENT_SUMS;
  if subgroup >= SUBGROUPS { return; }
  let member = first_member_of(subgroup) + number / ROW_FRAGMENTS * FRAGMENT + place % FRAGMENT_SUMS / FRAGMENT;
  let row = first_row_of(subgroup) + number % ROW_FRAGMENTS * FRAGMENT + place % FRAGMENT;
  let octet = (first_row + row) / OCTET;
  if member >= group.count || OCTET * octet >= args.rows { return; }

  let input_exponent = members[member].exponent;
  var sums: Values;
  @unroll for i in OCTET {
    sums[i / QUAD][i % QUAD] = times_power_of_two(stored_sums[place + i], input_exponent + row_exponents[row + i]);
  }
  write_octet(members[member].slot, octet, results_of(group, octet, Sums(sums, 0.0)));
}

fn run(workgroup: u32) {
  let group = group_of(workgroup / args.row_tiles);
  if !is_here(group) { return; }
  let first_row = workgroup % args.row_tiles * TILE_ROWS;
  var source: Source;
  source.expert = expert_in_piece(group);
  source.first_octet = first_row / OCTET;
  @unroll for load in INPUT_LOADS { source.inputs[load] = inputs_of(group, loaded_member(load)); }
  if thread < GROUP {
    let slot = slot_of(group, thread);
    members[thread] = Member(slot, exponents_int(at_slot(args.exponents, slot)));
  }
  if thread == 0u { atomicStore(&has_misfit[0], 0); }
  workgroupBarrier();
  prepare_decoder();

  var sums: OwnSums;
  var scales = vec4f(power_of_two(-USUAL_EXPONENT));
  for (var attempt = 0u; attempt < 2u; attempt++) {
    sums = OwnSums();
    let magnitudes = sum_columns(&sums, group, source, scales);
    if attempt == 0u { scales = fit_rows(first_row, magnitudes); }
    workgroupBarrier();
    if atomicLoad(&has_misfit[0]) == 0 { break; }
  }

  for (var number = 0u; number < MEMBER_FRAGMENTS * ROW_FRAGMENTS; number++) {
    if multiplies() { store_fragment(&sums, number); }
    workgroupBarrier();
    write_fragment(group, first_row, number);
    workgroupBarrier();
  }
}
