// How the contexts of a few tokens are cut into chunks, each of which makes a part for join.wgsl. A kernel that
// includes this defines STEP, which a chunk's keys are a multiple of, and KEY_ALIGNMENT, which its first key is.
//
// Arguments
//   args.groups               the workgroups that a token's heads take, for each chunk
//   args.groups_per_kv_head   those of them that share a KV head
//   args.chunks               how many chunks all the contexts together are cut into, about
//   args.least_chunk          the fewest keys in one
// Tensors for join.wgsl, which are absent if no context is cut
//   partials                  [parts, q_heads, DIM]         partials_store_quad
//   statistics                [parts, q_heads] of Softmax   statistics_set_raw
//   spans                     [tokens] of Span              spans_set_raw
#include attention/cache
#include attention/parts
#include runtime/reduce

// No context is longer.
const MOST_KEYS = 1u << 30u;

fn aligned_start(key: i32) -> i32 { return key & ~i32(KEY_ALIGNMENT - 1u); }

// Chunk `index` of the `count` that a token's keys are cut into, which have `size` keys each.
struct Chunk {
  token: u32,
  index: u32,
  count: u32,
  size: u32,
}

var<workgroup> found_chunk: Chunk;

// Which chunk makes a part. A part that no token needs gets a count of zero.
//
// All chunks have one size, from the lengths on the device, so a long context gets more of them than a short one. Each
// thread counts the chunks of one token.
fn chunk_of(part: u32) -> Chunk {
  if !spans_GIVEN { return Chunk(part, 0u, 1u, MOST_KEYS); }
  let has_token = thread < args.tokens;
  let token = min(thread, args.tokens - 1u);
  let sequence = sequence_of(token);
  let seen = seen_by(sequence, token);
  let keys = select(0u, u32(seen.end - aligned_start(seen.begin)), has_token && !is_tiled(sequence));

  let lanes = next_power_of_two(args.tokens);
  let all_keys = sum_over(f32(keys), within_team(lanes));
  let even_share = u32(min(all_keys / f32(args.chunks), f32(MOST_KEYS)));
  let size = max(args.least_chunk, (even_share / STEP + 1u) * STEP);

  let count = select(0u, max(div_ceil(keys, size), 1u), has_token);
  let counted = scan(vec4(count), lanes);
  let index = part - counted.before.x;
  if index < count { found_chunk = Chunk(thread, index, count, size); }
  if thread == 0u && part >= counted.whole.x { found_chunk = Chunk(); }
  return workgroupUniformLoad(&found_chunk);
}

// A chunk's keys. The first chunk may start a little before those that are seen.
fn keys_in(chunk: Chunk, seen: Keys) -> Keys {
  let begin = aligned_start(seen.begin) + i32(chunk.index * chunk.size);
  return Keys(begin, begin + min(i32(chunk.size), seen.end - begin));
}

// Tells join.wgsl which parts are the token's.
fn write_span(part: u32, chunk: Chunk, group: u32) {
  if group == 0u && chunk.index == 0u && thread == 0u {
    spans_set_raw(at(args.spans, chunk.token), pack_span(Span(part, chunk.count)));
  }
}

// What a workgroup takes: one group of a token's heads, over one chunk.
struct Share {
  // False if no token needs the part, or the kernels of tiles take its sequence.
  exists: bool,
  part: u32,
  chunk: Chunk,
  group: u32,
  sequence: Sequence,
}

// Also writes the token's span. The whole workgroup calls this.
fn take_share(workgroup: u32) -> Share {
  let part = workgroup / args.groups;
  let chunk = chunk_of(part);
  if chunk.count == 0u { return Share(); }
  let group = workgroup % args.groups;
  write_span(part, chunk, group);
  let sequence = sequence_of(chunk.token);
  return Share(!is_tiled(sequence), part, chunk, group, sequence);
}

// A quad of a head's dimensions. A token's only chunk writes the result itself.
fn write_part(part: u32, chunk: Chunk, head: u32, dimension: u32, partial: Partial) {
  if chunk.count == 1u {
    write_row(chunk.token, head, dimension, partial);
    return;
  }
  partials_store_quad(at2(args.partials, part, head) + dimension, QUAD, partial.values);
  if dimension == 0u {
    statistics_set_raw(at2(args.statistics, part, head), raw_2(bitcast<vec2u>(pack_softmax(partial.softmax))));
  }
}
