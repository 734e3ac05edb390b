// The decoder of MXFP4 weights, in the planes of mxfp4.rs. One load has a word of codes from each of four rows, and
// another has the scales of a whole octet.
//
// A code is looked up in workgroup memory. That takes fewer instructions than building its float from bits, unless 0.5
// passes through a subnormal, which a device may flush. The table has half of each value and the scale is doubled, so
// that the least scale is a normal float too.
//
// Constants
//   HAS_TOP_SCALE   whether any scale is 2^127, which cannot be doubled
// Tensors, which are planes
//   codes           a word for eight columns
//   scales          a byte for a block
#include product/decoders/planes
#include product/decoders/table

// The columns that share a scale.
const BLOCK = 32u;
const SCALE_BYTES = 1u;
// The codes from this one on are the negatives of those before.
const FIRST_NEGATIVE = 8u;
const TOP_SCALE = 254u;

struct Fetched {
  // The first column's code is in the lowest bits.
  codes: u32,
  // The exponent's byte.
  scale: u32,
}

const FETCHES_ARE_SMALL = true;
const HAS_MINS = false;

fn prepare_decoder() {
  // Half of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, in quarters, as hexadecimal digits from the last.
  const QUARTERS = 0xc8643210u;
  for (var code = thread; code < TABLE_CODES; code += THREADS) {
    let quarters = (QUARTERS >> (code % FIRST_NEGATIVE * TABLE_BITS)) & 0xfu;
    let quarter = select(0.25, -0.25, code >= FIRST_NEGATIVE);
    code_values[code] = f32(quarters) * quarter;
  }
  workgroupBarrier();
}

// What four rows need of each plane.
struct Loads {
  codes: Raw,
  scales: Raw,
}

fn fetch_quad(expert: u32, octet: u32, quad: u32, column: u32) -> Loads {
  return Loads(
    codes_fetch(load_index(args.codes, WORD_BYTES, expert, octet, quad, column / VALUES)),
    scales_fetch(load_index(args.scales, SCALE_BYTES, expert, octet, quad, column / BLOCK)),
  );
}

fn row_of(loads: Loads, quad: u32, row: u32) -> Fetched {
  let scales = entry_in(word_with_entry(loads.scales, SCALE_BYTES, quad, row), SCALE_BYTES, row);
  return Fetched(word_with_entry(loads.codes, WORD_BYTES, quad, row), scales & 0xffu);
}

// Rows are whole blocks, so all columns exist or none does, and any code is finite.
fn decode(row: Fetched, count: i32) -> Values {
  var values: Values;
  @unroll for i in VALUES { values[i / QUAD][i % QUAD] = looked_up(row.codes, i); }
  if HAS_TOP_SCALE { values *= select(1.0, 2.0, row.scale == TOP_SCALE); }
  return values;
}

// Twice the scale, but for the top one, where `decode` doubles the values instead.
fn scale_of(row: Fetched) -> f32 {
  var exponent = row.scale;
  if HAS_TOP_SCALE { exponent = min(exponent, TOP_SCALE - 1u); }
  return bitcast<f32>((exponent + 1u) << MANTISSA_BITS);
}

fn min_of(row: Fetched) -> f32 { return 0.0; }
