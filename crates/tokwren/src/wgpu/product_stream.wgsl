// Products of a few slots, by `stream.wgsl`. The teams of a workgroup take adjacent rows for one group.
#include stream

fn run(workgroup: u32) {
  let group = group_of(workgroup % args.group_count);
  if !is_here(group) { return; }
  let octet = workgroup / args.group_count * (THREADS / LANES) + thread / LANES;
  prepare_codes();
  let own = stream(group, octet);
  write_member(group, thread % LANES, octet, own.sums, own.squares);
}
