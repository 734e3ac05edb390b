// Merges the parts of a split context. A workgroup takes one head of one token, a team of LANES threads every so many
// parts, and a thread four dimensions.
#include attention_rows
#include reduce

const TEAMS = THREADS / LANES;

fn run(workgroup: u32) {
  let token = workgroup / args.q_heads;
  let head = workgroup % args.q_heads;
  // The first part, and their number. A lone part has written its rows itself.
  let span = words_2(spans_fetch(at(args.spans, token)));
  if span.y == 1u { return; }
  let dimension = min(thread % LANES * 4u, DIM - 4u);
  var state = EMPTY;
  let end = span.x + span.y;
  for (var first = span.x + thread / LANES; first < end; first += 4u * TEAMS) {
    @unroll for i in 4 {
      let part = first + i * TEAMS;
      let statistics = statistics_load(at2(args.statistics, min(part, end - 1u), head))[0];
      let values = partials_fetch(at2(args.partials, min(part, end - 1u), head) + dimension);
      let sum = select(0.0, statistics.y, part < end);
      state = merged(state, State(statistics.x, sum, partials_widen(kept_if(values, part < end))[0]));
    }
  }
  let most = max_over(state.most, LANES, THREADS);
  let factor = exp2(state.most - most);
  state = State(most, sum_over(state.sum * factor, LANES, THREADS), sums_over(state.values * factor, LANES, THREADS));
  if 4u * thread < DIM { write_row(token, head, dimension, state); }
}
