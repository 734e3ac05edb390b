// The decoder of FP8 weights. A code's bits are moved to their places in an f16, which the device then widens.
//
// Constants
//   BLOCK               the columns that share a scale
// Tensors, which are planes of words
//   codes, more_codes   the first four and the last four of eight columns, from the lowest byte on
//   scales              f32
#include product/decoders/planes

struct Fetched {
  codes: vec2u,
  scale: f32,
}

const HAS_SMALL_SCALES = false;
const HAS_MINS = false;

fn prepare_decoder() {}

// What four rows need of each plane.
struct Loads {
  codes: Raw,
  more_codes: Raw,
  scales: Raw,
}

fn fetch_quad(expert: u32, octet: u32, quad: u32, column: u32) -> Loads {
  return Loads(
    codes_fetch(load_index(args.codes, WORD_BYTES, expert, octet, quad, column / VALUES)),
    more_codes_fetch(load_index(args.more_codes, WORD_BYTES, expert, octet, quad, column / VALUES)),
    scales_fetch(load_index(args.scales, WORD_BYTES, expert, octet, quad, column / BLOCK)),
  );
}

fn row_of(loads: Loads, quad: u32, row: u32) -> Fetched {
  let codes = word_with_entry(loads.codes, WORD_BYTES, quad, row);
  let more_codes = word_with_entry(loads.more_codes, WORD_BYTES, quad, row);
  return Fetched(vec2(codes, more_codes), bitcast<f32>(word_with_entry(loads.scales, WORD_BYTES, quad, row)));
}

// An f16 has one more exponent bit than a code, and so a bias that makes it this many times too small.
const F16_SHORTFALL = 256.0;

// The second and fourth codes of a word, as f16s.
fn odd_values(codes: u32) -> vec2f {
  const SIGNS = 0x80008000u;
  const MAGNITUDES = 0x7f007f00u;
  return unpack2x16float((codes & SIGNS) | ((codes & MAGNITUDES) >> 1u));
}

// Rows are whole eights of columns, and no code is NaN.
fn decode(row: Fetched, count: i32) -> Values {
  var values: Values;
  @unroll for quad in VALUE_QUADS {
    let even = odd_values(row.codes[quad] << BYTE_BITS);
    let odd = odd_values(row.codes[quad]);
    values[quad] = vec4(even.x, odd.x, even.y, odd.y);
  }
  return values;
}

fn scale_of(row: Fetched) -> f32 { return row.scale * F16_SHORTFALL; }
fn min_of(row: Fetched) -> f32 { return 0.0; }
