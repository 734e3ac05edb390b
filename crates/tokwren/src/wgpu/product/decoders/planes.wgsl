// Fetches quantised weights from their planes, which planes.rs describes. A decoder that includes this defines:
//
// - fn fetch_quad: a load from each plane.
// - fn row_of: one row's share of those.
//
// Below, `bytes` is the size of a plane's entries, `quad` counts within an octet, and `row` within a quad.
#include product/decoders/decoder

// Whether a load has the entries of one quad, or of the whole octet.
fn loads_one_quad(bytes: u32) -> bool { return bytes == WORD_BYTES; }

// The index of the load that has a quad's entries.
fn load_index(plane: Layout, bytes: u32, expert: u32, octet: u32, quad: u32, entry: u32) -> u32 {
  if loads_one_quad(bytes) { return at3(plane, expert, octet, quad) + entry * QUAD; }
  return at2(plane, expert, octet) + entry * (OCTET * bytes / WORD_BYTES);
}

// The word of that load in which a row's entry lies. Rows that share a word share its register until they are decoded.
fn word_with_entry(load: Raw, bytes: u32, quad: u32, row: u32) -> u32 {
  let words = words_4(load);
  let in_quad = row * bytes / WORD_BYTES;
  if loads_one_quad(bytes) { return words[in_quad]; }
  let quad_words = QUAD * bytes / WORD_BYTES;
  return select(words[in_quad], words[quad_words + in_quad], quad == 1u);
}

// The entry in that word, below those of later rows.
fn entry_in(word: u32, bytes: u32, row: u32) -> u32 { return word >> (row * bytes % WORD_BYTES * BYTE_BITS); }

fn fetch_row(expert: u32, octet: u32, row: u32, column: u32) -> Fetched {
  return row_of(fetch_quad(expert, octet, row / QUAD, column), row / QUAD, row % QUAD);
}
