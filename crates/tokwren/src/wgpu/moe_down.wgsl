// The second half of an expert layer with few tokens, by `stream.wgsl`. A workgroup takes eight rows of one token, with
// a team to each of its slots, and adds up their weighted results.
#include stream

fn run(workgroup: u32) {
  let token = workgroup % args.tokens;
  let octet = workgroup / args.tokens;
  let slot = min(thread / LANES, args.slots - 1u);
  var group = group_of(token * args.slots + slot);
  if slot < thread / LANES { group.expert = ~0u; }
  let weight = select(0.0, slot_weights_get(at2(args.slot_weights, token, slot)), is_known(group));
  prepare_codes();
  let own = results(group, octet, stream(group, octet).sums, 0.0) * weight;
  let sums = Values(sums_over(own[0], LANES, THREADS), sums_over(own[1], LANES, THREADS));
  if thread == 0u { write_octet(vec2(token, 0u), octet, sums); }
}
