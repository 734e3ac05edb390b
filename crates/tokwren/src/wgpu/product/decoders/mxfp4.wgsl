// The decoder of MXFP4 weights, in the planes of mxfp4.rs. One load has a word of codes from each of four rows, and
// another has the scales of a whole octet.
//
// Two codes at a time are moved to their places in f16s, which the device then widens.
//
// Constants
//   HAS_HIGH_SCALES   whether any scale is above HIGHEST_USUAL_SCALE
// Tensors, which are planes
//   codes             a word for eight columns
//   scales            a byte for a block
#include product/decoders/planes

// The columns that share a scale.
const BLOCK = 32u;
const SCALE_BYTES = 1u;

// An f16 has three more exponent bits than a code, and so a bias that makes it too small by two to this power.
const SHORTFALL_BITS = 14u;
const F16_SHORTFALL = f32(1u << SHORTFALL_BITS);
// A higher one cannot make up for that.
const HIGHEST_USUAL_SCALE = 240u;
// What mxfp4.rs has added to every scale.
const SCALE_BIAS = select(SHORTFALL_BITS, 0u, HAS_HIGH_SCALES);

struct Fetched {
  codes: u32,
  // The exponent's byte, with SCALE_BIAS.
  scale: u32,
}

const HAS_SMALL_SCALES = false;
const HAS_MINS = false;

fn prepare_decoder() {}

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

// Moves a pair's bits up to their places in two f16s. mxfp4.rs has the same shifts.
fn pair_in(codes: u32, magnitude_shift: u32, sign_shift: u32) -> u32 {
  const MAGNITUDES = 0x0e000e00u;
  const SIGNS = 0x80008000u;
  if magnitude_shift == sign_shift { return (codes << sign_shift) & (MAGNITUDES | SIGNS); }
  // One product makes both shifts. What else it gives lies too low to carry into them.
  let own = codes & ((MAGNITUDES >> magnitude_shift) | (SIGNS >> sign_shift));
  return (own * ((1u << magnitude_shift) | (1u << sign_shift))) & (MAGNITUDES | SIGNS);
}

// Eight codes as f16s, which are too small by F16_SHORTFALL.
fn halves_in(codes: u32) -> vec4u {
  return vec4(pair_in(codes, 0u, 0u), pair_in(codes, 3u, 3u), pair_in(codes, 6u, 1u), pair_in(codes, 9u, 2u));
}

fn has_high_scale(row: Fetched) -> bool { return HAS_HIGH_SCALES && row.scale > HIGHEST_USUAL_SCALE; }

// Rows are whole blocks, so all columns exist or none does, and any code is finite.
fn decode(row: Fetched, count: i32) -> Values {
  let values = widen_f16(raw_4(halves_in(row.codes)));
  return values * select(1.0, F16_SHORTFALL, has_high_scale(row));
}

fn scale_of(row: Fetched) -> f32 {
  let exponent = row.scale + select(SHORTFALL_BITS - SCALE_BIAS, 0u, has_high_scale(row));
  return bitcast<f32>(exponent << MANTISSA_BITS);
}

fn min_of(row: Fetched) -> f32 { return 0.0; }
