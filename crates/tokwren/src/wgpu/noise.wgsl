// The counter-based Gumbel noise of one (seed, position). The other back ends compute the same.

// The low word, then the high.
alias U64 = vec2u;

fn plus(a: U64, b: U64) -> U64 { return U64(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }

fn times(a: U64, b: U64) -> U64 {
  let low = vec2(a.x, b.x) & vec2(0xffffu);
  let high = vec2(a.x, b.x) >> vec2(16u);
  let middle = high.x * low.y + ((low.x * low.y) >> 16u);
  let carry = (middle >> 16u) + ((low.x * high.y + (middle & 0xffffu)) >> 16u);
  return U64(a.x * b.x, high.x * high.y + carry + a.x * b.y + a.y * b.x);
}

fn stirred(x: U64, shift: u32) -> U64 { return x ^ U64((x.x >> shift) | (x.y << (32u - shift)), x.y >> shift); }

fn mix_64(x: U64) -> U64 {
  let once = times(stirred(x, 30u), U64(0x1ce4e5b9, 0xbf58476d));
  return stirred(times(stirred(once, 27u), U64(0x133111eb, 0x94d049bb)), 31u);
}

fn mix_32(x: u32) -> u32 {
  let once = (x ^ (x >> 16u)) * 0x7feb352du;
  let twice = (once ^ (once >> 15u)) * 0x846ca68bu;
  return twice ^ (twice >> 16u);
}

fn noise_stream(seed: U64, position: u32) -> U64 {
  return mix_64(plus(mix_64(seed), times(U64(0x7f4a7c15, 0x9e3779b9), plus(U64(position, 0), U64(1, 0)))));
}

fn noise_bits(stream: U64, id: u32) -> u32 { return mix_32(mix_32(id ^ stream.x) + stream.y); }

// No noise from these bits is larger, which spares nearly every id its two logarithms.
fn noise_bound(bits: u32) -> f32 { return f32(countLeadingZeros(bits) + 1u) * LN_2; }

// Small uniforms win, so -log(1 - u) is a series there.
fn gumbel(bits: u32) -> f32 {
  let u = min((f32(bits) + 0.5) * 0x1p-32, 1.0 - 0x1p-23);
  let series = u * (1.0 + u * (1.0 / 2.0 + u * (1.0 / 3.0 + u * (1.0 / 4.0 + u / 5.0))));
  return -log(select(-log(1.0 - u), series, u < 0.0625));
}
