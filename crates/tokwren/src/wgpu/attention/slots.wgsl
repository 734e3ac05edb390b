// Where in a cache a token's keys and values are written.
//
// Arguments
//   args.pages, args.page_slots   the size of the cache
// Tensors
//   cache_slots                   [tokens], of one word or two   cache_slots_fetch

// A slot of a single word is fetched with a second word of zero.
fn fetch_cache_slot(token: u32) -> vec2u { return words_2(cache_slots_fetch(at(args.cache_slots, token))); }

struct CachePlace {
  page: u32,
  slot: u32,
  // False for a slot that the cache does not have, or that needs more than an i32.
  exists: bool,
}

fn place_in_cache(slot: vec2u) -> CachePlace {
  let page = slot.x / args.page_slots;
  let is_small = slot.y == 0u && i32(slot.x) >= 0;
  return CachePlace(page, slot.x % args.page_slots, is_small && page < args.pages);
}
