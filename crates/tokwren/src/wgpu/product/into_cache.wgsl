// The projection of an attention layer for a few tokens, with its rotation and its cache write, which saves a dispatch.
// It divides its work as stream.wgsl does. An octet lies in one head, and has four whole pairs of the rotation.
//
// Constants
//   DIM, VALUE_DIM         the size of a query or a key, and of a value
//   KEY_RUN                the dimensions in a run of a key
// Arguments
//   args.first_key         the row at which the keys start, after the queries
//   args.first_value       and that at which the values do
//   args.pairs             how many pairs of dimensions are rotated
//   args.table_positions   the positions that have angles
// Tensors
//   k, v                   as attention/layout.wgsl has them    k_store_quad, v_store_quad
//   cosines, sines         [table_positions, pairs], optional   cosines_load_quad, sines_load_quad
//   positions              [tokens], optional                   positions_int
#include attention/layout
#include attention/slots
#include product/team

// The eight dimensions of a head from `dimension` on.
fn rotated(values: Values, dimension: u32, position: u32) -> Values {
  let first_pair = dimension / 2u;
  if !positions_GIVEN || first_pair >= args.pairs { return values; }
  if position >= args.table_positions { return Values(vec4(args.nan), vec4(args.nan)); }
  let cosine = cosines_load_quad(at(args.cosines, position) + first_pair);
  let sine = sines_load_quad(at(args.sines, position) + first_pair);
  let firsts = vec4(values[0].xz, values[1].xz);
  let seconds = vec4(values[0].yw, values[1].yw);
  let even = firsts * cosine - seconds * sine;
  let odd = seconds * cosine + firsts * sine;
  return Values(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}

// `row` counts from the first of the keys.
fn write_keys(place: CachePlace, row: u32, values: Values) {
  let key = at3(args.k, place.page, row / DIM, place.slot);
  @unroll for quad in VALUE_QUADS {
    k_store_quad(key + key_offset(args.k, row % DIM + QUAD * quad, KEY_RUN), QUAD, values[quad]);
  }
}

// `row` counts from the first of the values.
fn write_values(place: CachePlace, row: u32, values: Values) {
  let first = at3(args.v, place.page, row / VALUE_DIM, place.slot) + row % VALUE_DIM;
  @unroll for quad in VALUE_QUADS { v_store_quad(first + QUAD * quad, QUAD, values[quad]); }
}

fn run(workgroup: u32) {
  let group = group_of(workgroup % args.group_count);
  let octet = workgroup / args.group_count * TEAMS + own_team();
  let slot = slot_of(group, own_lane());
  // These arrive while the weights stream.
  let cache_slot = fetch_cache_slot(slot.token);
  let position = u32(positions_int(at(args.positions, slot.token)));

  prepare_decoder();
  let sums = stream(group, octet);
  let row = OCTET * octet;
  if own_lane() >= group.count || row >= args.rows { return; }

  var values = scaled(results_of(group, octet, sums));
  if row < args.first_value { values = rotated(values, row % DIM, position); }
  let place = place_in_cache(cache_slot);
  if row < args.first_key {
    out_store(at_slot(args.out, slot) + row, OCTET, values);
  } else if place.exists && row < args.first_value {
    write_keys(place, row - args.first_key, values);
  } else if place.exists {
    write_values(place, row - args.first_value, values);
  }
}
