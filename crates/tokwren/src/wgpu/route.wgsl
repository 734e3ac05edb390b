// Sorts slots by expert and cuts each expert's into groups, in one workgroup. Ids out of range count as one more
// expert. The order within an expert varies, but no slot's result depends on it.
#include reduce

const MOST_OWN = 1024u / THREADS + 1u;

// Each expert's number of slots, and then the next free place for one.
var<workgroup> counters: array<atomic<u32>, MOST_OWN * THREADS>;

fn expert_of(slot: u32) -> u32 {
  return min(u32(ids_int(at2(args.ids, slot / args.slots, slot % args.slots))), args.experts);
}

fn set_group(index: u32, expert: u32, first: u32, count: u32) {
  groups_put(at(args.groups, index), 0, 4, raw_4(vec4(expert, first, count, 0u)));
}

fn run(workgroup: u32) {
  let own = args.experts / THREADS + 1u;
  let experts = vec2(thread, thread + 1u) * own;
  for (var expert = experts.x; expert < experts.y; expert++) { atomicStore(&counters[expert], 0u); }
  workgroupBarrier();
  for (var slot = thread; slot < args.all_slots; slot += THREADS) { atomicAdd(&counters[expert_of(slot)], 1u); }
  workgroupBarrier();

  // Slots, and groups.
  var counts = vec2u();
  for (var expert = experts.x; expert < experts.y; expert++) {
    let slots = atomicLoad(&counters[expert]);
    counts += vec2(slots, (slots + args.group_size - 1u) / args.group_size);
  }
  let counted = scan(counts.xyxy, THREADS);
  var next = counted.before.xy;
  for (var expert = experts.x; expert < experts.y; expert++) {
    let end = next.x + atomicExchange(&counters[expert], next.x);
    for (; next.x < end; next = vec2(min(next.x + args.group_size, end), next.y + 1u)) {
      set_group(next.y, expert, next.x, min(args.group_size, end - next.x));
    }
  }
  for (var unused = counted.sums.y + thread; unused < args.group_count; unused += THREADS) {
    set_group(unused, 0u, 0u, 0u);
  }
  workgroupBarrier();
  for (var slot = thread; slot < args.all_slots; slot += THREADS) {
    order_set_int(at(args.order, atomicAdd(&counters[expert_of(slot)], 1u)), slot);
  }
}
