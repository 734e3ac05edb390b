// Attention for a tile of rows, in f32 and without matrices. A team takes a row, and each of its threads some eights of
// its dimensions. All teams go through a step's keys in workgroup memory together, four at a time.
//
// Constants
//   KEY_EIGHTS     the eights of dimensions that a thread has of a query
//   VALUE_EIGHTS   and of a row's values
#include attention/tiles/prompts
#include runtime/reduce

const LANES = THREADS / TILE_ROWS;
fn own_row() -> u32 { return thread / LANES; }
fn own_dimension(eight: u32) -> u32 { return VALUES * (LANES * eight + thread % LANES); }

var<workgroup> key_tile: array<array<Values, KEY_DIM / VALUES>, TILE_KEYS>;
var<workgroup> value_tile: array<array<Values, DIM / VALUES>, TILE_KEYS>;

fn fill_tiles(loaded: Loaded) {
  @unroll for load in KEY_LOADS {
    let dimension = loaded_dimension(load);
    if dimension < KEY_DIM { key_tile[loaded_line(0u)][dimension / VALUES] = k_widen(loaded.key[load]); }
  }
  @unroll for load in VALUE_LOADS {
    let dimension = loaded_dimension(load);
    if dimension < DIM { value_tile[loaded_line(0u)][dimension / VALUES] = v_widen(loaded.value[load]); }
  }
}

// One of a thread's eights of the four lines from `line` on. Past the end of a head, its last will do.

fn keys_at(line: u32, eight: u32) -> FourRows {
  let place = min(own_dimension(eight), KEY_DIM - VALUES) / VALUES;
  var keys: FourRows;
  @unroll for key in QUAD { keys[key] = key_tile[line + key][place]; }
  return keys;
}

fn values_at(line: u32, eight: u32) -> FourRows {
  let place = min(own_dimension(eight), DIM - VALUES) / VALUES;
  var values: FourRows;
  @unroll for key in QUAD { values[key] = value_tile[line + key][place]; }
  return values;
}

// What a thread holds of its row.
struct Held {
  // Scaled.
  query: array<Values, KEY_EIGHTS>,
  latent_query: array<Values, VALUE_EIGHTS>,
  // Over the keys so far.
  softmax: Softmax,
  values: array<Values, VALUE_EIGHTS>,
}

fn hold(row: Row, kv_head: u32) -> Held {
  let scale = query_scale(kv_head);
  var held: Held;
  @unroll for eight in KEY_EIGHTS { held.query[eight] = load_query(row.token, row.head, own_dimension(eight)) * scale; }
  @unroll for eight in VALUE_EIGHTS {
    held.latent_query[eight] = load_latent_query(row.token, row.head, own_dimension(eight)) * scale;
  }
  held.softmax = NO_SCORES;
  return held;
}

fn take_four_keys(held: ptr<function, Held>, row: Row, line: u32, first_key: i32) {
  var own_share = vec4f();
  @unroll for eight in KEY_EIGHTS { own_share += dots(keys_at(line, eight), held.query[eight]); }
  if latent_queries_GIVEN {
    @unroll for eight in VALUE_EIGHTS { own_share += dots(values_at(line, eight), held.latent_query[eight]); }
  }
  let products = sums_over(own_share, within_team(LANES));
  let weighed = weigh(held.softmax, scores_of(row, products, first_key));
  held.softmax = weighed.softmax;
  @unroll for eight in VALUE_EIGHTS {
    held.values[eight] = add_values(held.values[eight], weighed, values_at(line, eight));
  }
}

fn write_own(row: Row, softmax: Softmax, values: array<Values, VALUE_EIGHTS>) {
  // A loop over a copy keeps the sums in registers until now, with one copy of the code that writes.
  var quads: array<vec4f, VALUE_QUADS * VALUE_EIGHTS>;
  @unroll for eight in VALUE_EIGHTS {
    @unroll for quad in VALUE_QUADS { quads[VALUE_QUADS * eight + quad] = values[eight][quad]; }
  }
  for (var quad = 0u; quad < VALUE_QUADS * VALUE_EIGHTS; quad++) {
    let dimension = own_dimension(quad / VALUE_QUADS) + quad % VALUE_QUADS * QUAD;
    if dimension < DIM { write_row(row.token, row.head, dimension, Partial(softmax, quads[quad])); }
  }
}

fn run(workgroup: u32) {
  let tile = tile_of(workgroup);
  if !has_row(tile, 0u) { return; }
  let faulty = is_faulty(tile.sequence);
  let keys = keys_of(tile);
  let row = row_of(tile, own_row());
  var held = hold(row, tile.kv_head);

  var loaded: Loaded;
  if keys.begin < keys.end { loaded = load_step(tile, keys, keys.begin)[0]; }
  for (var first = keys.begin; first < keys.end; first += i32(TILE_KEYS)) {
    fill_tiles(loaded);
    workgroupBarrier();
    loaded = load_step(tile, keys, first + i32(TILE_KEYS))[0];
    for (var line = 0u; line < TILE_KEYS; line += QUAD) { take_four_keys(&held, row, line, first + i32(line)); }
    workgroupBarrier();
  }

  if faulty { held.softmax = Softmax(0.0, args.nan); }
  if has_row(tile, own_row()) { write_own(row, held.softmax, held.values); }
}
