// How attend.wgsl reads the cache. A team takes TEAM_KEYS adjacent keys at once, and a thread eight dimensions of each.
//
// Constants
//   TEAM_KEYS     four, so that a vector has something of each
//   SHORT_PAGES   whether a page has fewer slots than that, so that each key's page must be looked up
#include attention/cache

// The first of a thread's dimensions.
struct Dimensions {
  key: u32,
  value: u32,
}

// What a thread reads.
struct Reader {
  sequence: Sequence,
  // The keys that count. In the place of any other, it reads the nearest of these.
  sight: Keys,
  kv_head: u32,
  dimensions: Dimensions,
}

// Where a team's keys lie.
struct Places {
  pages: vec4u,
  slots: vec4u,
}

// A thread's dimensions of each of them.
alias Fetched = array<Raw, TEAM_KEYS>;

fn pages_of(sequence: Sequence, keys: vec4u) -> vec4u {
  if !page_table_GIVEN { return vec4(sequence.index); }
  if !SHORT_PAGES { return vec4(page_at(sequence, keys[0] >> args.page_bits)); }
  var pages: vec4u;
  @unroll for key in TEAM_KEYS { pages[key] = page_at(sequence, keys[key] >> args.page_bits); }
  return pages;
}

// Of the keys from `first` on.
fn places_of(reader: Reader, first: i32) -> Places {
  let wanted = first + vec4i(QUAD_PLACES);
  let keys = vec4u(min(max(wanted, vec4(reader.sight.begin)), vec4(reader.sight.end - 1)));
  var slots = keys;
  if page_table_GIVEN { slots &= vec4((1u << args.page_bits) - 1u); }
  return Places(pages_of(reader.sequence, keys), slots);
}

fn has_stray_page(places: Places) -> bool { return any(places.pages >= vec4(args.pages)); }

// The index of one of those keys, or of its value.
fn row_in(cache: Layout, reader: Reader, places: Places, key: u32) -> u32 {
  return index_in(cache, places.pages[key], reader.kv_head, places.slots[key]);
}

fn fetch_keys(reader: Reader, places: Places) -> Fetched {
  var keys: Fetched;
  @unroll for key in TEAM_KEYS { keys[key] = fetch_key(row_in(args.k, reader, places, key), reader.dimensions.key); }
  return keys;
}

fn fetch_values(reader: Reader, places: Places) -> Fetched {
  var values: Fetched;
  @unroll for key in TEAM_KEYS {
    values[key] = v_fetch(row_in(args.v, reader, places, key) + reader.dimensions.value);
  }
  return values;
}

fn widen_keys(fetched: Fetched) -> FourRows {
  var keys: FourRows;
  @unroll for key in TEAM_KEYS { keys[key] = k_widen(fetched[key]); }
  return keys;
}

// A value that is out of sight becomes zero, since a weight of zero would not hide an infinity.
fn widen_values(fetched: Fetched, visible: vec4<bool>) -> FourRows {
  var values: FourRows;
  @unroll for key in TEAM_KEYS { values[key] = v_widen(kept_if(fetched[key], visible[key])); }
  return values;
}
