// Conversions between stored floats and f32. Narrowing is by hand: WGSL leaves its own rounding and overflow open.

fn widen_f32(raw: Raw) -> Values { return Values(bitcast<vec4f>(raw[0]), bitcast<vec4f>(raw[1])); }
fn narrow_f32(values: Values) -> Raw { return Raw(bitcast<vec4u>(values[0]), bitcast<vec4u>(values[1])); }

fn paired(low: vec4u, high: vec4u) -> Raw {
  return raw_4(vec4(low.xz, high.xz) | (vec4(low.yw, high.yw) << vec4(16u)));
}

fn widen_bf16(raw: Raw) -> Values {
  let even = bitcast<vec4f>(raw[0] << vec4(16u));
  let odd = bitcast<vec4f>(raw[0] & vec4(0xffff0000u));
  return Values(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}

fn bf16_codes(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  return select((bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u), vec4(0x7fc0u), are_nan(x));
}

fn narrow_bf16(values: Values) -> Raw { return paired(bf16_codes(values[0]), bf16_codes(values[1])); }

// A float with fewer exponent bits than f32.
struct Format {
  bits: u32,
  mantissa_bits: u32,
  bias: u32,
  // The f32 that larger magnitudes become: the largest finite value, or the one that rounds to infinity.
  ceiling: f32,
}

const F16 = Format(16, 10, 15, 65536);
const E4M3 = Format(8, 3, 7, 448);
const E5M2 = Format(8, 2, 15, 57344);

// Adding a power of two leaves just the format's last place at the end of an f32, rounded to even.
fn codes(format: Format, x: vec4f) -> vec4u {
  let dropped = 23u - format.mantissa_bits;
  let least_normal = vec4((128u - format.bias) << 23u);
  let magnitude = min(bitcast<vec4u>(x) & vec4(0x7fffffffu), vec4(bitcast<u32>(format.ceiling)));
  let exponent = max(magnitude & vec4(0x7f800000u), least_normal);
  let anchor = exponent + (dropped << 23u);
  let places = bitcast<vec4u>(bitcast<vec4f>(magnitude) + bitcast<vec4f>(anchor)) - anchor;
  let sign_bit = vec4(1u << (format.bits - 1u));
  let code = select(places + ((exponent - least_normal) >> vec4(dropped)), sign_bit - 1u, are_nan(x));
  return code | ((bitcast<vec4u>(x) >> vec4(32u - format.bits)) & sign_bit);
}

fn widen_f16(raw: Raw) -> Values {
  let words = raw[0];
  return Values(vec4(unpack2x16float(words.x), unpack2x16float(words.y)),
                vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
}

fn narrow_f16(values: Values) -> Raw { return paired(codes(F16, values[0]), codes(F16, values[1])); }

// The four bytes of a word. Codes from `first_special` on are infinity or NaN, as their mantissa says.
fn widen_bytes(format: Format, first_special: u32, word: u32) -> vec4f {
  let bytes = vec4(word) << vec4(24u, 16u, 8u, 0u);
  let magnitude = (bytes >> vec4(24u)) & vec4(0x7fu);
  let placed = magnitude << vec4(23u - format.mantissa_bits);
  let normal = bitcast<vec4f>(placed + ((127u - format.bias) << 23u));
  // Read as normal, a subnormal has gained a leading one and lost a factor of two.
  let subnormal = 2.0 * normal - bitcast<f32>((128u - format.bias) << 23u);
  let finite = bitcast<vec4u>(select(normal, subnormal, magnitude < vec4(1u << format.mantissa_bits)));
  let bits = select(finite, placed | vec4(0x7f800000u), magnitude >= vec4(first_special));
  return bitcast<vec4f>(bits | (bytes & vec4(0x80000000u)));
}

fn narrow_bytes(format: Format, values: Values) -> Raw {
  const PLACES = vec4u(1, 1 << 8, 1 << 16, 1 << 24);
  return raw_2(vec2(dot(codes(format, values[0]), PLACES), dot(codes(format, values[1]), PLACES)));
}

fn widen_e4m3(raw: Raw) -> Values {
  return Values(widen_bytes(E4M3, 0x7fu, raw[0].x), widen_bytes(E4M3, 0x7fu, raw[0].y));
}

fn widen_e5m2(raw: Raw) -> Values {
  return Values(widen_bytes(E5M2, 0x7cu, raw[0].x), widen_bytes(E5M2, 0x7cu, raw[0].y));
}

fn narrow_e4m3(values: Values) -> Raw { return narrow_bytes(E4M3, values); }
fn narrow_e5m2(values: Values) -> Raw { return narrow_bytes(E5M2, values); }
