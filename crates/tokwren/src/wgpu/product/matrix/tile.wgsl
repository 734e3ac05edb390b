// Products on cooperative matrices. A workgroup takes a tile, which is TILE_ROWS rows for one group. It goes through
// their columns in the steps of steps.wgsl, and then writes the sums.
//
// narrow.wgsl has fitted the inputs to f16. The launcher includes one of the three files that fit the rows of weights,
// mxfp4_rows.wgsl, packed_rows.wgsl or plain_rows.wgsl, and that defines `sum_tile`.
//
// Arguments
//   args.row_tiles    the workgroups that a group takes
// Tensors
//   input_exponents   i32 [tokens, slots]   input_exponents_int   the power of two that a row of `x` was divided by
#include product/matrix/steps

// `stored_sums` has one fragment of each subgroup's at a time, with a row for each member.
const FRAGMENT_SUMS = FRAGMENT * FRAGMENT;
const STORED_SUMS = SUBGROUPS * FRAGMENT_SUMS;

// Puts one of each subgroup's fragments into workgroup memory. No index is a variable, so all stay in registers.
fn store_fragment(sums: ptr<function, OwnSums>, wanted_members: u32, wanted_rows: u32) {
  @unroll for members in MEMBER_FRAGMENTS {
    @unroll for rows in ROW_FRAGMENTS {
      if members == wanted_members && rows == wanted_rows {
        store_sums(sums[members][rows], own_subgroup() * FRAGMENT_SUMS, FRAGMENT);
      }
    }
  }
}

// The sums of this thread's octet of those fragments, over all the parts. `row` is its first, within the tile.
fn stored_octet(row: u32, input_exponent: i32) -> Values {
  var sums: Values;
  for (var part = 0u; part < PARTS; part++) {
    let first = part * PART_SUBGROUPS * FRAGMENT_SUMS + OCTET * thread;
    sums += Values(stored_quad(first), stored_quad(first + QUAD));
  }
  @unroll for i in OCTET {
    sums[i / QUAD][i % QUAD] = times_power_of_two(sums[i / QUAD][i % QUAD], input_exponent + row_exponents[row + i]);
  }
  return sums;
}

// Writes a fragment of each subgroup's at a time, with a thread to each octet of a member.
fn write_tile(sums: ptr<function, OwnSums>, group: Group, first_row: u32) {
  let subgroup = OCTET * thread / FRAGMENT_SUMS;
  let in_fragment = OCTET * thread % FRAGMENT_SUMS;
  for (var members = 0u; members < MEMBER_FRAGMENTS && FRAGMENT * members < group.count; members++) {
    let member = first_member_of(subgroup) + FRAGMENT * members + in_fragment / FRAGMENT;
    let slot = slot_of(group, member);
    let input_exponent = input_exponents_int(at_slot(args.input_exponents, slot));
    for (var rows = 0u; rows < ROW_FRAGMENTS; rows++) {
      if multiplies() { store_fragment(sums, members, rows); }
      workgroupBarrier();
      let row = first_row_of(subgroup) + FRAGMENT * rows + in_fragment % FRAGMENT;
      let octet = (first_row + row) / OCTET;
      if subgroup < PART_SUBGROUPS && member < group.count && OCTET * octet < args.rows {
        write_octet(slot, octet, results_of(group, octet, Sums(stored_octet(row, input_exponent), 0.0)));
      }
      workgroupBarrier();
    }
  }
}

fn run(workgroup: u32) {
  let group = group_of(workgroup / args.row_tiles);
  if !is_here(group) { return; }
  let first_row = workgroup % args.row_tiles * TILE_ROWS;
  prepare_decoder();
  var sums: OwnSums;
  if is_known(group) { sum_tile(&sums, source_of(group, first_row)); }
  write_tile(&sums, group, first_row);
}
