// Softmax + top-k, a workgroup to a row.
#include select

fn run(row: u32) {
  let softmax = select_best(row_at(row), args.k, args.inverse_temperature);
  var chosen = 0.0;
  if args.renormalize != 0u {
    for (var place = thread; place < args.k; place += THREADS) {
      chosen += weight_in(softmax, logit_of(candidates[place].x));
    }
    chosen = sum_over(chosen, 1u, THREADS);
  }
  for (var place = thread; place < args.k; place += THREADS) {
    let key = candidates[place];
    let share = probability(softmax, weight_in(softmax, logit_of(key.x)), args.renormalize != 0u, chosen);
    probabilities_set(at(args.probabilities, row) + place, share);
    ids_set_int(at(args.ids, row) + place, id_of(key));
  }
}
