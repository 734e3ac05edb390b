// What all kernels of tiles have. A row is one query head of one token. A tile is some of a sequence's rows for one KV
// head, token by token, and a workgroup takes it over keys that its rows see.
//
// Those pass through workgroup memory, TILE_KEYS at a step. A line is one key or value there, and a team loads it.
//
// Constants
//   TILE_ROWS       the rows of a tile
//   TILE_KEYS       the keys of a step
//   TEAM_LINES      the lines that a team loads
//   KEY_LOADS       the eights of dimensions that a thread loads of a key
//   VALUE_LOADS     and of a value
#include attention/cache
#include attention/scores

struct Tile {
  sequence: Sequence,
  kv_head: u32,
  // Among the rows of its sequence. A tile that no sequence needs has none.
  first_row: u32,
  end_row: u32,
}

fn has_row(tile: Tile, row: u32) -> bool { return tile.first_row + row < tile.end_row; }

struct Row {
  token: u32,
  head: u32,
  seen: Keys,
  // Of ALiBi.
  anchor: i32,
  slope: f32,
}

// Rows past a tile's last repeat it.
fn row_of(tile: Tile, row: u32) -> Row {
  let index = min(tile.first_row + row, tile.end_row - 1u);
  let token = tile.sequence.first_token + index / args.ratio;
  let head = tile.kv_head * args.ratio + index % args.ratio;
  return Row(token, head, seen_by(tile.sequence, token), anchor_of(tile.sequence, token), slope_of(head));
}

// From the row's products with the four keys from `first_key` on.
fn scores_of(row: Row, products: vec4f, first_key: i32) -> vec4f {
  let positions = first_key + vec4i(QUAD_PLACES);
  return scores_from(products, row.slope, positions - row.anchor, are_among(positions, row.seen));
}

var<workgroup> has_stray_page: PaddedAtomic;

// Whether any thread has found one. The whole workgroup calls this.
fn any_finds_stray_page(finds: bool) -> bool {
  if thread == 0u { atomicStore(&has_stray_page[0], 0); }
  workgroupBarrier();
  if finds { atomicStore(&has_stray_page[0], 1); }
  workgroupBarrier();
  return atomicLoad(&has_stray_page[0]) != 0;
}

// What a thread loads.

const LINE_TEAMS = TILE_KEYS / TEAM_LINES;
const LINE_LANES = THREADS / LINE_TEAMS;
fn loaded_line(turn: u32) -> u32 { return LINE_TEAMS * turn + thread / LINE_LANES; }
fn loaded_dimension(load: u32) -> u32 { return VALUES * (LINE_LANES * load + thread % LINE_LANES); }

struct Loaded {
  key: array<Raw, KEY_LOADS>,
  value: array<Raw, VALUE_LOADS>,
}

// The last of `keys` stands in for any after it, whose slots may hold anything, and a head's last dimensions for those
// past its end.
fn load_line(tile: Tile, keys: Keys, position: i32) -> Loaded {
  var slot = u32(min(position, keys.end - 1));
  var page = tile.sequence.index;
  if page_table_GIVEN {
    page = page_at(tile.sequence, slot >> args.page_bits);
    slot &= (1u << args.page_bits) - 1u;
  }
  let key = index_in(args.k, page, tile.kv_head, slot);
  let value = index_in(args.v, page, tile.kv_head, slot);
  var loaded: Loaded;
  @unroll for load in KEY_LOADS { loaded.key[load] = fetch_key(key, min(loaded_dimension(load), KEY_DIM - VALUES)); }
  @unroll for load in VALUE_LOADS { loaded.value[load] = v_fetch(value + min(loaded_dimension(load), DIM - VALUES)); }
  return loaded;
}

alias LoadedStep = array<Loaded, TEAM_LINES>;

fn load_step(tile: Tile, keys: Keys, first_key: i32) -> LoadedStep {
  var step: LoadedStep;
  @unroll for turn in TEAM_LINES { step[turn] = load_line(tile, keys, first_key + i32(loaded_line(turn))); }
  return step;
}
