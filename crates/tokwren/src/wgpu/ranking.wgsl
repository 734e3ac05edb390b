// Ranks a short row. A team takes the row, and a thread counts the logits that rank before its own.
#include rank
#include reduce

var<workgroup> orders: array<u32, THREADS>;

struct Ranked {
  logit: f32,
  // No place at all for a thread past the row.
  place: u32,
}

// The whole workgroup calls this.
fn rank_logit(row: u32, id: u32, columns: u32) -> Ranked {
  let logit = select(args.negative_infinity, logit_get(at(args.logit, row) + id), id < columns);
  orders[thread] = order_of(logit);
  workgroupBarrier();
  if id >= columns { return Ranked(logit, ~0u); }
  var place = 0u;
  for (var other = 0u; other < columns; other++) {
    place += u32(orders[thread - id + other] + u32(other < id) > order_of(logit));
  }
  return Ranked(logit, place);
}

// The whole workgroup calls this, in teams of `lanes`.
fn probability_of(own: Ranked, lanes: u32, k: u32, inverse_temperature: f32, renormalize: bool) -> f32 {
  var softmax = Softmax(max_over(max(own.logit, LOWEST), 1u, lanes), inverse_temperature, 0.0);
  let weight = weight_in(softmax, own.logit);
  let sums = sums_over(vec2(weight, select(0.0, weight, own.place < k)).xyxy, 1u, lanes);
  softmax.sum = sums.x;
  return probability(softmax, weight, renormalize, sums.y);
}
