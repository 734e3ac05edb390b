// Attention. A workgroup takes ROWS query heads of one token over one chunk of its keys, or over all of them. A team of
// LANES threads takes four adjacent keys a step, with eight dimensions to a thread, and keeps a softmax of its own. The
// teams merge at the end, and write the rows, or a part for `attention_merge.wgsl`.
#include attention_rows
#include reduce

const TEAMS = THREADS / LANES;
const STEP = 4u * TEAMS;

// Chunk `index` of the `count` that a token's keys are cut into.
struct Part {
  token: u32,
  index: u32,
  count: u32,
  size: u32,
}

var<workgroup> found: Part;
var<workgroup> team_statistics: array<array<vec2f, TEAMS>, ROWS>;
var<workgroup> team_values: array<array<vec4f, 2 * THREADS>, ROWS>;

// All chunks have one size, from the lengths on the device, so a long context gets more of them than a short one. Each
// thread counts the chunks of one token. A part that no token needs has a count of zero.
fn find_part(part: u32) -> Part {
  if !spans_GIVEN { return Part(part, 0u, 1u, 1u << 30u); }
  let keys = seen_by(sequence_of(min(thread, args.tokens - 1u)), min(thread, args.tokens - 1u));
  let size = select(0u, u32(keys.end - (keys.begin & ~3)), thread < args.tokens);
  let end = 1u << (32u - countLeadingZeros(args.tokens - 1u));
  let share = min(sum_over(f32(size), 1u, end) / f32(args.chunks), 0x1p30);
  let chunk = max(args.least_chunk, (u32(share) / STEP + 1u) * STEP);
  let count = select(0u, max((size + chunk - 1u) / chunk, 1u), thread < args.tokens);
  let counted = scan(vec4(count), end);
  let index = part - counted.before.x;
  if index < count { found = Part(thread, index, count, chunk); }
  if thread == 0u && part >= counted.sums.x { found = Part(); }
  return workgroupUniformLoad(&found);
}

// The pages of four adjacent keys.
fn pages_of(sequence: Sequence, keys: vec4i) -> vec4u {
  if !page_table_GIVEN { return vec4(sequence.index); }
  var pages: vec4u;
  @unroll for i in 4 {
    if i == 0u || SHORT_PAGES {
      pages[i] = u32(page_table_int(at2(args.page_table, sequence.index, u32(keys[i]) >> args.page_bits)));
    }
  }
  return select(pages.xxxx, pages, SHORT_PAGES);
}

// Whether this thread finds a page out of range among those that any query of the sequence reaches.
fn finds_stray_page(sequence: Sequence) -> bool {
  var own = vec2(0x7fffffffu, 0u);
  for (var token = sequence.first_token + thread; token < sequence.end_token; token += THREADS) {
    let keys = seen_by(sequence, token);
    if keys.end > 0 { own = vec2(min(own.x, u32(keys.begin)), max(own.y, u32(keys.end))); }
  }
  for (var offset = 1u; offset < THREADS; offset *= 2u) {
    let other = exchange(own.xyxy, offset);
    own = vec2(min(own.x, other.x), max(own.y, other.y));
  }
  var stray = false;
  for (var entry = (own.x >> args.page_bits) + thread; entry << args.page_bits < own.y; entry += THREADS) {
    stray |= u32(page_table_int(at2(args.page_table, sequence.index, entry))) >= args.pages;
  }
  return stray;
}

// Where the four keys from `first` on lie. Those out of sight are replaced by the nearest in sight.
struct Places {
  pages: vec4u,
  slots: vec4u,
}

fn places_of(sequence: Sequence, first: i32, sight: Keys) -> Places {
  let keys = min(max(first + vec4i(QUAD), vec4(sight.begin)), vec4(sight.end - 1));
  let in_page = select(~0u, (1u << args.page_bits) - 1u, page_table_GIVEN);
  return Places(pages_of(sequence, keys), vec4u(keys) & vec4(in_page));
}

fn row_in(cache: Layout, places: Places, key: u32, head: u32) -> u32 {
  return at3(cache, min(places.pages[key], args.pages - 1u), head, places.slots[key]);
}

fn fetch_keys(places: Places, head: u32, dimension: u32) -> array<Raw, 4> {
  var keys: array<Raw, 4>;
  @unroll for i in 4 {
    let index = row_in(args.k, places, i, head) + dimension / KEY_CHUNK * args.k.strides.w + dimension % KEY_CHUNK;
    keys[i] = k_fetch(index);
    // Only f32 comes in chunks of four.
    if KEY_CHUNK < 8u { keys[i][1] = k_fetch(index + args.k.strides.w)[0]; }
  }
  return keys;
}

fn fetch_values(places: Places, head: u32, dimension: u32) -> array<Raw, 4> {
  var values: array<Raw, 4>;
  @unroll for i in 4 { values[i] = v_fetch(row_in(args.v, places, i, head) + dimension); }
  return values;
}

fn run(workgroup: u32) {
  let part_index = workgroup / args.groups;
  let part = find_part(part_index);
  if part.count == 0u { return; }
  let group = workgroup % args.groups;
  let kv_head = group / args.groups_per_kv_head;
  let first_head = kv_head * args.ratio + group % args.groups_per_kv_head * ROWS;
  let last_head = (kv_head + 1u) * args.ratio - 1u;
  let team = thread / LANES;
  let lane = thread % LANES;
  let dimension = min(8u * lane, DIM - 8u);

  let sequence = sequence_of(part.token);
  let seen = seen_by(sequence, part.token);
  // Steps start at multiples of four, so that a team's keys share a page.
  let begin = (seen.begin & ~3) + i32(part.index * part.size);
  let end = begin + min(i32(part.size), seen.end - begin);
  let anchor = anchor_of(sequence, part.token);
  var faulty = sequence.overlong;
  if page_table_GIVEN && part.index == 0u && sequence.end_token - sequence.first_token > 1u {
    faulty |= finds_stray_page(sequence);
  }

  var scale = args.scale * select(LOG2_E, 2.0 * LOG2_E / args.soft_cap, CAPPED);
  if k_scale_GIVEN { scale *= k_scale_get(at(args.k_scale, kv_head)); }
  var queries: array<Values, ROWS>;
  var slopes: array<f32, ROWS>;
  var most: array<f32, ROWS>;
  var sum: array<f32, ROWS>;
  var values: array<Values, ROWS>;
  @unroll for row in ROWS {
    let head = min(first_head + row, last_head);
    queries[row] = q_widen(kept_if(q_fetch(at2(args.q, part.token, head) + dimension), 8u * lane < DIM)) * scale;
    slopes[row] = slope_of(head);
    most[row] = EMPTY.most;
  }

  // Keys and values are fetched a step ahead, and their pages two.
  let sight = Keys(seen.begin, end);
  let own = 4 * i32(team);
  var places = places_of(sequence, begin + own, sight);
  var next_keys: array<Raw, 4>;
  var next_values: array<Raw, 4>;
  if begin < end {
    faulty |= any(places.pages >= vec4(args.pages));
    next_keys = fetch_keys(places, kv_head, dimension);
    next_values = fetch_values(places, kv_head, dimension);
  }
  places = places_of(sequence, begin + own + i32(STEP), sight);
  for (var first = begin; first < end; first += i32(STEP)) {
    let keys = first + own + vec4i(QUAD);
    let visible = vec4u(keys - sight.begin) < vec4(u32(sight.end - sight.begin));
    var k: array<Values, 4>;
    @unroll for i in 4 { k[i] = k_widen(next_keys[i]); }
    faulty |= any(places.pages >= vec4(args.pages));
    next_keys = fetch_keys(places, kv_head, dimension);

    var weights: array<vec4f, ROWS>;
    var kept: array<f32, ROWS>;
    @unroll for row in ROWS {
      var scores = sums_over(dots(k, queries[row]), 1u, LANES);
      if CAPPED { scores = args.soft_cap * LOG2_E * (1.0 - 2.0 / (exp2(scores) + 1.0)); }
      if slopes_GIVEN { scores += slopes[row] * vec4f(keys - anchor); }
      scores = select(vec4(LOWEST), scores, visible);
      let now = max(most[row], largest(scores));
      kept[row] = exp2(most[row] - now);
      weights[row] = exp2(scores - now);
      sum[row] = sum[row] * kept[row] + total(weights[row]);
      most[row] = now;
    }
    var v: array<Values, 4>;
    @unroll for i in 4 { v[i] = v_widen(kept_if(next_values[i], visible[i])); }
    next_values = fetch_values(places, kv_head, dimension);
    places = places_of(sequence, first + own + 2 * i32(STEP), sight);
    @unroll for row in ROWS {
      @unroll for i in 2 { values[row][i] = add_product(values[row][i] * kept[row], halves_of(v, i), weights[row]); }
    }
  }

  @unroll for row in ROWS {
    team_values[row][2u * thread] = values[row][0];
    team_values[row][2u * thread + 1u] = values[row][1];
    if lane == 0u { team_statistics[row][team] = vec2(most[row], sum[row]); }
  }
  workgroupBarrier();
  if faulty {
    @unroll for row in ROWS { team_statistics[row][0] = vec2(0.0, args.nan); }
  }
  workgroupBarrier();
  merge_teams(part, part_index, first_head, min(ROWS, last_head + 1u - first_head));
  if group == 0u && part.index == 0u && thread == 0u {
    spans_put(at(args.spans, part.token), 0, 2, raw_2(vec2(part_index, part.count)));
  }
}

// A thread takes four dimensions of a row.
fn merge_teams(part: Part, part_index: u32, first_head: u32, rows: u32) {
  for (var place = thread; place < rows * DIM / 4u; place += THREADS) {
    let row = place / (DIM / 4u);
    let dimension = place % (DIM / 4u) * 4u;
    var state = EMPTY;
    for (var team = 0u; team < TEAMS; team++) {
      let statistics = team_statistics[row][team];
      state = merged(state, State(statistics.x, statistics.y, team_values[row][2u * LANES * team + dimension / 4u]));
    }
    let head = first_head + row;
    if part.count == 1u {
      write_row(part.token, head, dimension, state);
    } else {
      partials_store(at2(args.partials, part_index, head) + dimension, 4u, quad(state.values));
      let statistics = quad(vec4(state.most, state.sum, 0.0, 0.0));
      if dimension == 0u { statistics_store(at2(args.statistics, part_index, head), 2u, statistics); }
    }
  }
}
