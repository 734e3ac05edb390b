// Sampling, a workgroup to a row. Every id gets Gumbel noise of its own, and the kept id with the highest score wins.
//
// The race is among the k best, or over the whole row. Top-p needs no sums in order: if the winner turns out to lie
// past the cut, so does everything ranked after it, and the race is run again among the ids ranked before it.
#include noise
#include select

struct Race {
  row: Row,
  // Zero for the whole row.
  k: u32,
  softmax: Softmax,
  noise: U64,
  // The least scaled logit that min-p keeps.
  least: f32,
}

// The leader among some ids, and their weight.
struct Standing {
  winner: Key,
  score: f32,
  mass: f32,
}

fn enter(standing: ptr<function, Standing>, race: Race, key: Key, limit: Key) {
  if !precedes(key, limit) || key.x <= NEGATIVE_INFINITY_ORDER { return; }
  (*standing).mass += weight_in(race.softmax, logit_of(key.x));
  let scaled = (logit_of(key.x) - race.softmax.most) * race.softmax.inverse_temperature;
  let bits = noise_bits(race.noise, id_of(key));
  if scaled < race.least || scaled + noise_bound(bits) < (*standing).score { return; }
  let score = scaled + gumbel(bits);
  if score > (*standing).score { *standing = Standing(key, score, (*standing).mass); }
}

// The race among the ids ranked before `limit`.
fn race_before(race: Race, limit: Key) -> Standing {
  // The first id is always kept, and its score is one for the others to beat.
  let first = candidates[0];
  var own = Standing(first, gumbel(noise_bits(race.noise, id_of(first))), 0.0);
  for (var place = thread; place < race.k; place += THREADS) { enter(&own, race, candidates[place], limit); }
  for (var vector = thread; race.k == 0u && vector < race.row.vectors; vector += THREADS) {
    let logits = load_vector(race.row, vector);
    @unroll for i in QUADS {
      @unroll for j in 4 { enter(&own, race, key_of(logits[i][j], first_id(race.row, vector) + 4u * i + j), limit); }
    }
  }
  for (var offset = 1u; offset < THREADS; offset *= 2u) {
    let other = exchange(vec4(own.winner, bitcast<vec2u>(vec2(own.score, own.mass))), offset);
    let score = bitcast<f32>(other.z);
    let beaten = score > own.score || (score == own.score && precedes(other.xy, own.winner));
    own = Standing(select(own.winner, other.xy, beaten), max(score, own.score), own.mass + bitcast<f32>(other.w));
  }
  return own;
}

fn run(index: u32) {
  let temperature = select(args.temperature, temperatures_get(at(args.temperatures, index)), temperatures_GIVEN);
  let top_k = select(args.top_k, u32(top_ks_int(at(args.top_ks, index))), top_ks_GIVEN);
  let top_p = select(args.top_p, top_ps_get(at(args.top_ps, index)), top_ps_GIVEN);
  let min_p = select(args.min_p, min_ps_get(at(args.min_ps, index)), min_ps_GIVEN);
  let noise = noise_stream(words_2(seeds_fetch(at(args.seeds, index))), u32(positions_int(at(args.positions, index))));
  // Any temperature but a positive, normal one.
  let greedy = bitcast<u32>(temperature) - 0x00800000u >= 0x7f000000u;
  let k = select(0u, min(top_k, 1024u), !greedy && top_k < args.columns);

  let row = row_at(index);
  let softmax = select_best(row, max(k, 1u), select(1.0 / temperature, 1.0, greedy));
  var winner = candidates[0];
  if !greedy && !is_nan(softmax.sum) && !is_zero(softmax.sum) {
    let race = Race(row, k, softmax, noise, select(LOWEST, log(min(min_p, 1.0)), !is_nan(min_p) && min_p > 0.0));
    var limit = Key();
    var enough = 0.0;
    loop {
      let standing = race_before(race, limit);
      if limit.x == 0u { enough = top_p * standing.mass; } else if standing.mass < enough { break; }
      winner = standing.winner;
      limit = winner;
      if is_nan(top_p) || top_p >= 1.0 || all(winner == candidates[0]) { break; }
    }
  }
  if thread == 0u { out_set_int(at(args.out, index), id_of(winner)); }
}
