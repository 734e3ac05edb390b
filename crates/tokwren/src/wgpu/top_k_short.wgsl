// Top-k of short rows, by `ranking.wgsl`, with LANES threads to a row.
#include ranking

fn run(workgroup: u32) {
  let row = workgroup * (THREADS / LANES) + thread / LANES;
  let own = rank_logit(row, thread % LANES, select(0u, args.columns, row < args.rows));
  let share = probability_of(own, LANES, args.k, args.inverse_temperature, args.renormalize != 0u);
  if own.place < args.k {
    probabilities_set(at(args.probabilities, row) + own.place, share);
    ids_set_int(at(args.ids, row) + own.place, thread % LANES);
  }
}
