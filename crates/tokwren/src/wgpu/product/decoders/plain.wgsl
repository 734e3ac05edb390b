// The decoder of f32, f16 and bf16 weights. It loads each row on its own.
//
// Tensors
//   weights   [experts, rows, columns]   weights_fetch, weights_widen
#include product/call
#include product/decoders/decoder

struct Fetched {
  raw: Raw,
}

const HAS_SMALL_SCALES = false;
const HAS_MINS = false;

fn prepare_decoder() {}

fn fetch_row(expert: u32, octet: u32, row: u32, column: u32) -> Fetched {
  let existing_row = min(OCTET * octet + row, args.rows - 1u);
  return Fetched(weights_fetch(at2(args.weights, expert, existing_row) + column));
}

alias Loads = array<Fetched, QUAD>;

fn fetch_quad(expert: u32, octet: u32, quad: u32, column: u32) -> Loads {
  var rows: Loads;
  @unroll for row in QUAD { rows[row] = fetch_row(expert, octet, QUAD * quad + row, column); }
  return rows;
}

fn row_of(loads: Loads, quad: u32, row: u32) -> Fetched { return loads[row]; }

fn decode(row: Fetched, count: i32) -> Values {
  let weights = weights_widen(row.raw);
  if RAGGED { return leading(weights, count); }
  return weights;
}

fn scale_of(row: Fetched) -> f32 { return 1.0; }
fn min_of(row: Fetched) -> f32 { return 0.0; }
