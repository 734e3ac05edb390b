// The tiles of sequences with many queries. All a sequence's rows for one KV head are cut into tiles, and a workgroup
// takes one over all the keys that its rows see.
//
// Arguments
//   args.tiles      how many there may be for each KV head
//   args.kv_heads   how many of those there are
#include attention/tiles/tile

// With offsets, each sequence is given one tile more than its share, so that none must count those before it.
fn first_tile_of(sequence: u32) -> u32 {
  if offsets_GIVEN { return first_token_of(sequence) * args.ratio / TILE_ROWS + sequence; }
  return sequence * div_ceil(args.queries * args.ratio, TILE_ROWS);
}

// The last sequence whose tiles start no later than this one.
fn search_tiles(tile: u32) -> u32 {
  var first = 0u;
  var end = args.sequences;
  while first + 1u < end {
    let middle = (first + end) / 2u;
    if first_tile_of(middle) <= tile {
      first = middle;
    } else {
      end = middle;
    }
  }
  return first;
}

fn tile_of(workgroup: u32) -> Tile {
  // Later queries see more keys, so they start first.
  let index = args.tiles - 1u - workgroup / args.kv_heads;
  let sequence = sequence_at(search_tiles(index));
  let first_tile = first_tile_of(sequence.index);
  if !is_tiled(sequence) || index < first_tile { return Tile(); }
  let rows = (sequence.end_token - sequence.first_token) * args.ratio;
  let first_row = min((index - first_tile) * TILE_ROWS, rows);
  return Tile(sequence, workgroup % args.kv_heads, first_row, min(first_row + TILE_ROWS, rows));
}

// The whole workgroup calls these two.

fn keys_of(tile: Tile) -> Keys {
  let first_token = row_of(tile, 0u).token;
  let last_token = row_of(tile, TILE_ROWS).token;
  return seen_by_any(tile.sequence, first_token, last_token + 1u);
}

// A stray page spoils all the queries of its sequence, even those that do not see it.
fn is_faulty(sequence: Sequence) -> bool {
  if !page_table_GIVEN { return sequence.overlong; }
  return any_finds_stray_page(finds_stray_page(sequence)) || sequence.overlong;
}
