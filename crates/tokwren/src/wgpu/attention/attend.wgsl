// Attention. A workgroup takes ROWS query heads of one token, over one chunk of its keys or over all of them.
//
// A team of LANES threads takes four adjacent keys at a step, with eight dimensions to a thread, and keeps a softmax of
// its own for each row. The teams merge at the end, and write the rows, or a part for join.wgsl. In latent attention
// a value is fetched once for both its uses. Sequences with many queries are left to the kernels of tiles.
//
// Constants
//   ROWS                      the query heads of a workgroup, which share a KV head
//   LANES                     the threads of a team
#include attention/call
#include attention/chunks
#include attention/keys
#include attention/parts
#include attention/scores
#include runtime/reduce

const TEAMS = THREADS / LANES;
// The keys that the whole workgroup takes at a step.
const STEP = TEAM_KEYS * TEAMS;
// So that a team's keys share a page.
const KEY_ALIGNMENT = TEAM_KEYS;

fn own_team() -> u32 { return thread / LANES; }
fn own_lane() -> u32 { return thread % LANES; }

// The heads of a workgroup.
struct Heads {
  kv: u32,
  // The query head of row zero.
  first: u32,
  // The last query head of the KV head. Rows past it repeat it, and are not written.
  last: u32,
}

fn heads_of(group: u32) -> Heads {
  let kv = group / args.groups_per_kv_head;
  let first = kv * args.ratio + group % args.groups_per_kv_head * ROWS;
  let last = (kv + 1u) * args.ratio - 1u;
  return Heads(kv, first, last);
}

// What a thread holds for one query head.
struct Row {
  // Its dimensions of the query, scaled.
  query: Values,
  latent_query: Values,
  slope: f32,
  // Over the keys that its team has taken so far.
  softmax: Softmax,
  values: Values,
}

alias Rows = array<Row, ROWS>;

fn load_rows(token: u32, heads: Heads) -> Rows {
  let scale = query_scale(heads.kv);
  var rows: Rows;
  @unroll for row in ROWS {
    let head = min(heads.first + row, heads.last);
    rows[row].query = load_query(token, head, VALUES * own_lane()) * scale;
    if latent_queries_GIVEN { rows[row].latent_query = load_latent_query(token, head, VALUES * own_lane()) * scale; }
    rows[row].slope = slope_of(head);
    rows[row].softmax = NO_SCORES;
  }
  return rows;
}

// A row's scores for a team's keys, which lie `distances` past the anchor of ALiBi.
fn scores_of(row: Row, keys: FourRows, latents: FourRows, distances: vec4i, visible: vec4<bool>) -> vec4f {
  var own_share = dots(keys, row.query);
  if latent_queries_GIVEN { own_share += dots(latents, row.latent_query); }
  return scores_from(sums_over(own_share, within_team(LANES)), row.slope, distances, visible);
}

// Takes the rows over a chunk's keys, and tells whether this thread met a stray page.
// Keys and values are fetched a step ahead, and their pages two.
fn attend(rows: ptr<function, Rows>, reader: Reader, chunk: Keys, anchor: i32) -> bool {
  let team_offset = i32(TEAM_KEYS * own_team());
  var stray = false;
  var next_keys: Fetched;
  var next_values: Fetched;
  var places = places_of(reader, chunk.begin + team_offset);
  if chunk.begin < chunk.end {
    stray |= has_stray_page(places);
    next_keys = fetch_keys(reader, places);
    next_values = fetch_values(reader, places);
  }
  places = places_of(reader, chunk.begin + team_offset + i32(STEP));

  for (var first = chunk.begin; first < chunk.end; first += i32(STEP)) {
    let positions = first + team_offset + vec4i(QUAD_PLACES);
    let visible = are_among(positions, reader.sight);

    let keys = widen_keys(next_keys);
    stray |= has_stray_page(places);
    next_keys = fetch_keys(reader, places);
    // Values are widened as late as they can be, since that waits for their fetch.
    var values: FourRows;
    if latent_queries_GIVEN { values = widen_values(next_values, visible); }
    var weighed: array<Weighed, ROWS>;
    @unroll for row in ROWS {
      weighed[row] = weigh(rows[row].softmax, scores_of(rows[row], keys, values, positions - anchor, visible));
      rows[row].softmax = weighed[row].softmax;
    }

    if !latent_queries_GIVEN { values = widen_values(next_values, visible); }
    next_values = fetch_values(reader, places);
    places = places_of(reader, first + team_offset + 2 * i32(STEP));
    @unroll for row in ROWS { rows[row].values = add_values(rows[row].values, weighed[row], values); }
  }
  return stray;
}

// By row: each team's packed Softmax, and each thread's quads of values.
var<workgroup> team_statistics: array<array<vec2f, TEAMS>, ROWS>;
var<workgroup> team_values: array<array<vec4f, VALUE_QUADS * THREADS>, ROWS>;

// Puts every team's rows into workgroup memory. If any thread is `faulty`, they will come out as NaN.
fn share_rows(rows: Rows, faulty: bool) {
  @unroll for row in ROWS {
    @unroll for quad in VALUE_QUADS { team_values[row][VALUE_QUADS * thread + quad] = rows[row].values[quad]; }
    if own_lane() == 0u { team_statistics[row][own_team()] = pack_softmax(rows[row].softmax); }
  }
  workgroupBarrier();
  if faulty {
    @unroll for row in ROWS { team_statistics[row][0] = pack_softmax(Softmax(0.0, args.nan)); }
  }
  workgroupBarrier();
}

fn merge_teams(row: u32, quad: u32) -> Partial {
  var partial = NO_KEYS;
  for (var team = 0u; team < TEAMS; team++) {
    let softmax = unpack_softmax(team_statistics[row][team]);
    let values = team_values[row][VALUE_QUADS * LANES * team + quad];
    partial = merged(partial, Partial(softmax, values));
  }
  return partial;
}

// Merges the teams and writes the result, with a thread to each quad of a row.
fn write_rows(part: u32, chunk: Chunk, heads: Heads) {
  const ROW_QUADS = DIM / QUAD;
  let rows = min(ROWS, heads.last + 1u - heads.first);
  for (var place = thread; place < rows * ROW_QUADS; place += THREADS) {
    let row = place / ROW_QUADS;
    let quad = place % ROW_QUADS;
    write_part(part, chunk, heads.first + row, QUAD * quad, merge_teams(row, quad));
  }
}

fn run(workgroup: u32) {
  let share = take_share(workgroup);
  if !share.exists { return; }
  let chunk = share.chunk;
  let sequence = share.sequence;

  let heads = heads_of(share.group);
  let own_first = VALUES * own_lane();
  let dimensions = Dimensions(min(own_first, KEY_DIM - VALUES), min(own_first, DIM - VALUES));
  let seen = seen_by(sequence, chunk.token);
  let keys = keys_in(chunk, seen);
  let anchor = anchor_of(sequence, chunk.token);

  // A stray page spoils all the queries of its sequence, even those that do not see it.
  var faulty = sequence.overlong;
  let has_other_queries = sequence.end_token - sequence.first_token > 1u;
  if page_table_GIVEN && chunk.index == 0u && has_other_queries { faulty |= finds_stray_page(sequence); }

  var rows = load_rows(chunk.token, heads);
  let reader = Reader(sequence, Keys(seen.begin, keys.end), heads.kv, dimensions);
  faulty |= attend(&rows, reader, keys, anchor);

  share_rows(rows, faulty);
  write_rows(share.part, chunk, heads);
}
