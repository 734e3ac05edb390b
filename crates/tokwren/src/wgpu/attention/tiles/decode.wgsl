// Attention for a token whose KV heads have many query heads, on cooperative matrices. A workgroup takes a tile of
// those over one chunk of the token's keys, through the steps of steps.wgsl. It stands in for attend.wgsl.
#include attention/chunks
#include attention/tiles/steps

const STEP = TILE_KEYS;
const KEY_ALIGNMENT = 1u;

struct Destination {
  part: u32,
  chunk: Chunk,
}

fn write_quad(destination: Destination, row: Row, dimension: u32, partial: Partial) {
  write_part(destination.part, destination.chunk, row.head, dimension, partial);
}

fn tile_of(sequence: Sequence, token: u32, group: u32) -> Tile {
  let token_row = (token - sequence.first_token) * args.ratio;
  let first_row = token_row + group % args.groups_per_kv_head * TILE_ROWS;
  let end_row = min(first_row + TILE_ROWS, token_row + args.ratio);
  return Tile(sequence, group / args.groups_per_kv_head, first_row, end_row);
}

// A stray page spoils all the queries of its sequence, even those that do not see it.
fn is_faulty(sequence: Sequence, chunk: Chunk, keys: Keys) -> bool {
  if !page_table_GIVEN { return sequence.overlong; }
  var finds = finds_stray_page_in(sequence, keys);
  let has_other_queries = sequence.end_token - sequence.first_token > 1u;
  if chunk.index == 0u && has_other_queries { finds |= finds_stray_page(sequence); }
  return any_finds_stray_page(finds) || sequence.overlong;
}

fn run(workgroup: u32) {
  let share = take_share(workgroup);
  if !share.exists { return; }
  let chunk = share.chunk;
  let sequence = share.sequence;

  let keys = keys_in(chunk, seen_by(sequence, chunk.token));
  let faulty = is_faulty(sequence, chunk, keys);
  attend_and_write(tile_of(sequence, chunk.token, share.group), keys, faulty, Destination(share.part, chunk));
}
