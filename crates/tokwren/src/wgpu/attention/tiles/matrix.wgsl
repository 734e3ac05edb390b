// Attention for prompts, on cooperative matrices. A workgroup takes a tile of prompts.wgsl, through the steps of
// steps.wgsl.
#include attention/tiles/prompts
#include attention/tiles/steps

// A row knows where it goes, so this holds nothing.
alias Destination = u32;

fn write_quad(unused: Destination, row: Row, dimension: u32, partial: Partial) {
  write_row(row.token, row.head, dimension, partial);
}

fn run(workgroup: u32) {
  let tile = tile_of(workgroup);
  if !has_row(tile, 0u) { return; }
  let faulty = is_faulty(tile.sequence);
  attend_and_write(tile, keys_of(tile), faulty, Destination());
}
