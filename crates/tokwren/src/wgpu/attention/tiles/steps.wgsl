// Attention for a tile of rows, on cooperative matrices. A subgroup holds the queries of sixteen rows, and some of
// their sums of values. A step has three turns:
//
// 1. The subgroups multiply queries by keys.
// 2. A team of threads takes each row's products to weights.
// 3. The subgroups multiply weights by values, which have taken the keys' place in workgroup memory.
//
// Threads see sums only through the panel, which is TILE_ROWS by TILE_KEYS. It has a step's products, or as many
// dimensions of the sums of values.
//
// Constants
//   QUERY_FRAGMENTS   those that span a query
//   STEP_FRAGMENTS    those that span a step's keys
//   OWN_FRAGMENTS     those that a subgroup has of a panel
//   VALUE_PANELS      those that span a value
#include attention/tiles/lines
#include attention/tiles/tile
#include attention/tiles/weights
#include runtime/matrices/fragments

// `operands` has TILE_KEYS lines, and then each row's weights. `stored_sums` is the panel.
const FIRST_WEIGHT = TILE_KEYS * LINE_STRIDE;
const WEIGHT_STRIDE = TILE_KEYS + OPERAND_GAP;
const OPERANDS = FIRST_WEIGHT + TILE_ROWS * WEIGHT_STRIDE;
const PANEL_STRIDE = TILE_KEYS + SUM_GAP;
const STORED_SUMS = TILE_ROWS * PANEL_STRIDE;

// What each was divided by.
var<workgroup> query_factors: array<f32, TILE_ROWS>;
var<workgroup> key_factors: array<f32, TILE_KEYS>;
// The same, as a logarithm.
var<workgroup> value_exponents: array<f32, TILE_KEYS>;
// The first key of the last step at which some row took a new unit.
var<workgroup> new_unit_at: PaddedAtomic;

// What a subgroup has of a panel.
const SUBGROUPS_DOWN = TILE_ROWS / FRAGMENT;
fn subgroup_row() -> u32 { return own_subgroup() % SUBGROUPS_DOWN * FRAGMENT; }
fn subgroup_column(own: u32) -> u32 { return (own_subgroup() / SUBGROUPS_DOWN * OWN_FRAGMENTS + own) * FRAGMENT; }
fn subgroup_place(own: u32) -> u32 { return subgroup_row() * PANEL_STRIDE + subgroup_column(own); }

alias Queries = array<LeftFragment, QUERY_FRAGMENTS>;
alias OwnPanel = array<SumFragment, OWN_FRAGMENTS>;
alias OwnSums = array<OwnPanel, VALUE_PANELS>;

fn store_panel(panel: OwnPanel) {
  @unroll for own in OWN_FRAGMENTS { store_sums(panel[own], subgroup_place(own), PANEL_STRIDE); }
}

// What a thread has of a panel: eight columns of a row.
fn own_row() -> u32 { return thread / ROW_LANES; }
fn own_column() -> u32 { return thread % ROW_LANES * VALUES; }
fn own_place() -> u32 { return own_row() * PANEL_STRIDE + own_column(); }

fn put_query(tile: Tile, first_row: u32, turn: u32) {
  let row = first_row + loaded_line(turn);
  let line = query_line(row_of(tile, row));
  let exponent = exponent_of(line);
  put_line(turn, line, exponent);
  if leads_line() && row < TILE_ROWS { query_factors[row] = power_of_two(exponent); }
}

// The queries pass through the lines on their way to the subgroups, TILE_KEYS at a time.
fn load_queries(tile: Tile) -> Queries {
  var queries: Queries;
  for (var first = 0u; first < TILE_ROWS; first += TILE_KEYS) {
    @unroll for turn in TEAM_LINES {
      if LINE_TEAMS * turn < TILE_ROWS { put_query(tile, first, turn); }
    }
    workgroupBarrier();

    let first_line = subgroup_row() - first;
    if multiplies() && first_line < TILE_KEYS {
      @unroll for part in QUERY_FRAGMENTS {
        queries[part] = load_left(first_line * LINE_STRIDE + FRAGMENT * part, LINE_STRIDE);
      }
    }
    workgroupBarrier();
  }
  return queries;
}

alias LineExponents = array<i32, TEAM_LINES>;

// It also finds the exponents of the values, and gives them.
fn put_keys(loaded: LoadedStep) -> LineExponents {
  var of_values: LineExponents;
  @unroll for turn in TEAM_LINES {
    let line = key_line(loaded[turn]);
    let exponent = exponent_of(line);
    put_line(turn, line, exponent);
    of_values[turn] = exponent_of(value_line(loaded[turn]));
    if leads_line() {
      key_factors[loaded_line(turn)] = power_of_two(exponent);
      value_exponents[loaded_line(turn)] = f32(of_values[turn]);
    }
  }
  return of_values;
}

fn multiply_keys(queries: Queries) {
  var products: OwnPanel;
  @unroll for part in QUERY_FRAGMENTS {
    @unroll for own in OWN_FRAGMENTS {
      let keys = load_right_transposed(subgroup_column(own) * LINE_STRIDE + FRAGMENT * part, LINE_STRIDE);
      products[own] = multiply_add(queries[part], keys, products[own]);
    }
  }
  store_panel(products);
}

fn weigh_products(running: Running, row: Row, query_factor: f32, first_key: i32) -> Step {
  var factors: Values;
  var exponents: Values;
  @unroll for i in VALUES {
    factors[i / QUAD][i % QUAD] = query_factor * key_factors[own_column() + i];
    exponents[i / QUAD][i % QUAD] = value_exponents[own_column() + i];
  }
  var scores: Values;
  @unroll for quad in VALUE_QUADS {
    let products = stored_quad(own_place() + QUAD * quad) * factors[quad];
    scores[quad] = scores_of(row, products, first_key + i32(own_column() + QUAD * quad));
  }
  return weigh_step(running, scores, exponents);
}

// Multiplies each row's sums by what its team gives. The whole workgroup calls this.
fn rescale(sums: ptr<function, OwnSums>, kept: f32) {
  @unroll for panel in VALUE_PANELS {
    if multiplies() { store_panel(sums[panel]); }
    workgroupBarrier();
    @unroll for i in VALUES { stored_sums[own_place() + i] *= kept; }
    workgroupBarrier();
    if multiplies() {
      @unroll for own in OWN_FRAGMENTS { sums[panel][own] = load_sums(subgroup_place(own), PANEL_STRIDE); }
    }
    workgroupBarrier();
  }
}

fn multiply_values(sums: ptr<function, OwnSums>) {
  @unroll for part in STEP_FRAGMENTS {
    let weights = load_left(FIRST_WEIGHT + subgroup_row() * WEIGHT_STRIDE + FRAGMENT * part, WEIGHT_STRIDE);
    @unroll for panel in VALUE_PANELS {
      @unroll for own in OWN_FRAGMENTS {
        let dimension = TILE_KEYS * panel + subgroup_column(own);
        let values = load_right(FRAGMENT * part * LINE_STRIDE + dimension, LINE_STRIDE);
        sums[panel][own] = multiply_add(weights, values, sums[panel][own]);
      }
    }
  }
}

// Takes the tile over all its keys, which are fetched a step ahead.
fn attend(sums: ptr<function, OwnSums>, tile: Tile, keys: Keys, row: Row) -> Running {
  var running = NOT_STARTED;
  if keys.begin >= keys.end { return running; }
  var next = load_step(tile, keys, keys.begin);
  // The first step's units need no rescaling, since there are no sums yet.
  if thread == 0u { atomicStore(&new_unit_at[0], -1); }
  let queries = load_queries(tile);
  let query_factor = query_scale(tile.kv_head) * query_factors[own_row()];

  for (var first = keys.begin; first < keys.end; first += i32(TILE_KEYS)) {
    let loaded = next;
    let exponents = put_keys(loaded);
    workgroupBarrier();

    // Without the condition, a compiler may move these loads down to where they are needed.
    if first + i32(TILE_KEYS) < keys.end { next = load_step(tile, keys, first + i32(TILE_KEYS)); }
    if multiplies() { multiply_keys(queries); }
    workgroupBarrier();

    @unroll for turn in TEAM_LINES { put_line(turn, value_line(loaded[turn]), exponents[turn]); }
    let step = weigh_products(running, row, query_factor, first);
    running = step.running;
    put_operands(FIRST_WEIGHT + own_row() * WEIGHT_STRIDE + own_column(), step.weights);
    if step.has_new_unit && first > keys.begin { atomicStore(&new_unit_at[0], first); }
    workgroupBarrier();

    if atomicLoad(&new_unit_at[0]) == first { rescale(sums, step.kept); }
    if multiplies() { multiply_values(sums); }
    workgroupBarrier();
  }
  return running;
}

// No index is a variable, so the sums stay in registers.
fn store_panel_of(sums: ptr<function, OwnSums>, wanted: u32) {
  @unroll for panel in VALUE_PANELS {
    if panel == wanted { store_panel(sums[panel]); }
  }
}

// Takes a tile over some keys, and gives its rows to `write_quad`. The kernel defines that, and the Destination that it
// needs. If the tile is `faulty`, its rows are NaN.
fn attend_and_write(tile: Tile, keys: Keys, faulty: bool, destination: Destination) {
  let row = row_of(tile, own_row());
  var sums: OwnSums;
  let running = attend(&sums, tile, keys, row);
  var softmax = whole_softmax(running);
  if faulty { softmax = Softmax(0.0, args.nan); }

  for (var panel = 0u; panel < VALUE_PANELS; panel++) {
    if multiplies() { store_panel_of(&sums, panel); }
    workgroupBarrier();
    for (var column = 0u; column < VALUES; column += QUAD) {
      let dimension = TILE_KEYS * panel + own_column() + column;
      let partial = Partial(softmax, without_unit(stored_quad(own_place() + column), running));
      if has_row(tile, own_row()) && dimension < DIM { write_quad(destination, row, dimension, partial); }
    }
    workgroupBarrier();
  }
}
