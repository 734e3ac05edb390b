// Eight columns of a row of weights, plain or in the packed layout of weights.rs.
//
// An MXFP4 code is looked up in workgroup memory. That takes fewer instructions than building its float from bits,
// unless 0.5 passes through a subnormal, which a device may flush.

const PACKED = scales_GIVEN;

// Half of each code's value, so that the least scale is a normal float.
var<workgroup> halved_codes: array<f32, 16>;

struct Fetched {
  raw: Raw,
  scale: u32,
}

// The whole workgroup calls this before it decodes.
fn prepare_codes() {
  if !PACKED { return; }
  for (var code = thread; code < 16u; code += THREADS) {
    let quarters = (0xc8643210u >> (code % 8u * 4u)) & 15u;
    halved_codes[code] = f32(quarters) * select(0.25, -0.25, code >= 8u);
  }
  workgroupBarrier();
}

fn fetch_quad(expert: u32, octet: u32, half: u32, column: u32) -> vec4u {
  return words_4(weights_fetch(at3(args.weights, expert, octet, half) + column / 2u));
}

fn fetch_scales(expert: u32, octet: u32, column: u32) -> vec2u {
  return words_2(scales_fetch(at2(args.scales, expert, octet) + column / 32u * 8u));
}

fn byte_of(word: u32, index: u32) -> u32 { return (word >> (8u * index)) & 0xffu; }

// Rows past the last are rubbish.
fn fetch_row(expert: u32, octet: u32, row: u32, column: u32) -> Fetched {
  if !PACKED {
    return Fetched(weights_fetch(at2(args.weights, expert, min(8u * octet + row, args.rows - 1u)) + column), 0u);
  }
  let codes = fetch_quad(expert, octet, row / 4u, column)[row % 4u];
  return Fetched(raw_1(codes), byte_of(fetch_scales(expert, octet, column)[row / 4u], row % 4u));
}

fn fetch_octet(expert: u32, octet: u32, column: u32) -> array<Fetched, 8> {
  var rows: array<Fetched, 8>;
  if PACKED {
    let scales = fetch_scales(expert, octet, column);
    @unroll for half in 2 {
      let codes = fetch_quad(expert, octet, half, column);
      @unroll for row in 4 { rows[4 * half + row] = Fetched(raw_1(codes[row]), byte_of(scales[half], row)); }
    }
  } else {
    @unroll for row in 8 { rows[row] = fetch_row(expert, octet, row, column); }
  }
  return rows;
}

// The first `count` values, and zeros. Unless rows are RAGGED, that is all or none.
fn leading(values: Values, count: i32) -> Values {
  let places = select(vec4(0), vec4i(QUAD), RAGGED);
  return Values(select(vec4f(), values[0], places < vec4(count)),
                select(vec4f(), values[1], places + select(0, 4, RAGGED) < vec4(count)));
}

// The weights are this times `scale_of`.
fn decode(row: Fetched, count: i32) -> Values {
  if !PACKED && RAGGED { return leading(weights_widen(row.raw), count); }
  if !PACKED { return weights_widen(row.raw); }
  var values: Values;
  // A shift and a mask give a code's byte offset. Were the mask a constant, a compiler would make that three steps.
  let mask = bitcast<u32>(args.negative_infinity) >> 28u << 2u;
  @unroll for i in 8 {
    let shifted = select(words_1(row.raw) >> (max(4u * i, 2u) - 2u), words_1(row.raw) << 2u, i == 0u);
    values[i / 4][i % 4] = halved_codes[(shifted & mask) >> 2u];
  }
  return values * select(1.0, 2.0, LARGEST_SCALES && row.scale == 254u);
}

fn scale_of(row: Fetched) -> f32 {
  if !PACKED { return 1.0; }
  return bitcast<f32>((select(row.scale, min(row.scale, 253u), LARGEST_SCALES) + 1u) << 23u);
}
