// The bits of one access, and how they are cut into words where a tensor is not aligned.

alias Raw = array<vec4u, 2>;
alias Words1 = u32;
alias Words2 = vec2u;
alias Words4 = vec4u;
alias Words8 = Raw;

fn raw_1(words: u32) -> Raw { return raw_2(vec2(words, 0u)); }
fn raw_2(words: vec2u) -> Raw { return raw_4(vec4(words, 0u, 0u)); }
fn raw_4(words: vec4u) -> Raw { return Raw(words, vec4u()); }
fn raw_8(words: Raw) -> Raw { return words; }
fn words_1(raw: Raw) -> u32 { return raw[0].x; }
fn words_2(raw: Raw) -> vec2u { return raw[0].xy; }
fn words_4(raw: Raw) -> vec4u { return raw[0]; }
fn words_8(raw: Raw) -> Raw { return raw; }

fn kept_if(raw: Raw, keep: bool) -> Raw { return Raw(select(vec4u(), raw[0], keep), select(vec4u(), raw[1], keep)); }

// The words without their first `bytes`, which are fewer than four.
fn shifted_down(words: array<u32, 9>, bytes: u32) -> Raw {
  var raw: Raw;
  @unroll for i in 2 {
    let low = vec4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    raw[i] = (low >> vec4(8u * bytes)) | (vec4(low.yzw, words[4 * i + 4]) << vec4(1u) << vec4(31u - 8u * bytes));
  }
  return raw;
}

// What is left of a store. `begin` and `end` count bytes from the word at `index`.
struct Bytes {
  rest: Raw,
  carried: u32,
  shift: u32,
  index: i32,
  begin: i32,
  end: i32,
}

struct Word {
  index: i32,
  mask: u32,
  bits: u32,
}

// The bytes of `raw` within `range`, where its first belongs at byte `first`.
fn bytes_to_write(raw: Raw, first: i32, range: vec2i) -> Bytes {
  let skew = first & 3;
  return Bytes(raw, 0u, 8u * u32(skew), first >> 2u, range.x + skew, range.y + skew);
}

fn low_bytes(count: i32) -> u32 {
  let half = 4u * u32(clamp(count, 0, 4));
  return ~(~0u << half << half);
}

fn take_word(bytes: ptr<function, Bytes>) -> Word {
  let old = *bytes;
  let mask = low_bytes(old.end) & ~low_bytes(old.begin);
  let rest = Raw(vec4(old.rest[0].yzw, old.rest[1].x), vec4(old.rest[1].yzw, 0u));
  let carried = old.rest[0].x >> 1u >> (31u - old.shift);
  *bytes = Bytes(rest, carried, old.shift, old.index + 1, old.begin - 4, old.end - 4);
  return Word(old.index, mask, (old.carried | (old.rest[0].x << old.shift)) & mask);
}
