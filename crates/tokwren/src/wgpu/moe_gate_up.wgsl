// The first half of an expert layer with few tokens. It is `product_stream.wgsl` for one slot, but each workgroup ranks
// the router's logits itself, which is quicker than waiting for a dispatch that does.
#include ranking
#include stream

var<workgroup> chosen: u32;

fn run(workgroup: u32) {
  let index = workgroup % args.group_count;
  let token = index / args.slots;
  let own = rank_logit(token, thread, args.experts);
  if own.place == index % args.slots { chosen = thread; }
  // The first workgroup of a token records its routing for the second half.
  if workgroup == token * args.slots {
    let share = probability_of(own, THREADS, args.slots, 1.0, true);
    if own.place < args.slots {
      chosen_weights_set(at(args.chosen_weights, token) + own.place, share);
      chosen_ids_set_int(at(args.chosen_ids, token) + own.place, thread);
    }
  }
  prepare_codes();
  let group = Group(workgroupUniformLoad(&chosen), index, 1u);
  let octet = workgroup / args.group_count * (THREADS / LANES) + thread / LANES;
  let streamed = stream(group, octet);
  write_member(group, thread % LANES, octet, streamed.sums, streamed.squares);
}
