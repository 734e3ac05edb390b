// What every kernel that reads a cache knows of it. A thread fetches eight dimensions of a key or a value at a time.
//
// Constants
//   KEY_DIM            the size of a key
//   KEY_RUN            the dimensions in a run of a key
// Arguments
//   args.pages         how many the cache has
//   args.page_bits     the logarithm of the slots in one
//   args.least_tiled   the fewest queries of a sequence whose keys are read by tiles, and not by attend.wgsl
// Tensors
//   k, v               as layout.wgsl has them        k_fetch, k_widen, v_fetch, v_widen
//   page_table         [sequences, pages], optional   page_table_int
#include attention/call
#include attention/layout

fn is_tiled(sequence: Sequence) -> bool {
  return sequence.end_token > sequence.first_token && sequence.end_token - sequence.first_token >= args.least_tiled;
}

fn page_at(sequence: Sequence, entry: u32) -> u32 {
  return u32(page_table_int(at2(args.page_table, sequence.index, entry)));
}

// The index of a key, or of its value. A stray page is one that the cache does not have, and the last stands in for it.
fn index_in(cache: Layout, page: u32, kv_head: u32, slot: u32) -> u32 {
  return at3(cache, min(page, args.pages - 1u), kv_head, slot);
}

fn fetch_key(key_index: u32, dimension: u32) -> Raw {
  let index = key_index + key_offset(args.k, dimension, KEY_RUN);
  let first_run = k_fetch(index);
  // Only f32 comes in runs of four, and then a thread has two runs.
  if KEY_RUN < VALUES { return Raw(words_4(first_run), words_4(k_fetch(index + run_stride(args.k)))); }
  return first_run;
}

const PAST_ALL_KEYS = 0x7fffffff;
var<workgroup> spanned_begin: PaddedAtomic;
var<workgroup> spanned_end: PaddedAtomic;

// From the first key that any of some queries sees to the last, which may end before it begins. The whole workgroup
// calls this.
fn seen_by_any(sequence: Sequence, first_token: u32, end_token: u32) -> Keys {
  var own = Keys(PAST_ALL_KEYS, 0);
  for (var token = first_token + thread; token < end_token; token += THREADS) {
    let seen = seen_by(sequence, token);
    if seen.end > 0 { own = Keys(min(own.begin, seen.begin), max(own.end, seen.end)); }
  }
  workgroupBarrier();
  if thread == 0u {
    atomicStore(&spanned_begin[0], PAST_ALL_KEYS);
    atomicStore(&spanned_end[0], 0);
  }
  workgroupBarrier();
  atomicMin(&spanned_begin[0], own.begin);
  atomicMax(&spanned_end[0], own.end);
  workgroupBarrier();
  return Keys(atomicLoad(&spanned_begin[0]), atomicLoad(&spanned_end[0]));
}

// Whether this thread finds a stray page among its share of those that hold some keys.
fn finds_stray_page_in(sequence: Sequence, reached: Keys) -> bool {
  let first_entry = u32(reached.begin) >> args.page_bits;
  var stray = false;
  for (var entry = first_entry + thread; (entry << args.page_bits) < u32(reached.end); entry += THREADS) {
    stray |= page_at(sequence, entry) >= args.pages;
  }
  return stray;
}

// The same, among those of all a sequence's queries. The whole workgroup calls this.
fn finds_stray_page(sequence: Sequence) -> bool {
  return finds_stray_page_in(sequence, seen_by_any(sequence, sequence.first_token, sequence.end_token));
}
