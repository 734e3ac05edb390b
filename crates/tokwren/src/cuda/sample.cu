// Sampling, a cluster to a row. Every id gets Gumbel noise of its own, and the kept id with the highest score wins.
//
// With top-k, the first block runs that race among the sorted candidates. Without it, the cluster runs it over the
// whole row, and top-p needs no sort: if the winner turns out to lie past the cut, so does everything ranked after it,
// and the race is run again among the ids ranked before it.
#include "noise.cuh"
#include "select.cuh"

template <class T>
struct Setting {
  Tensor<const T> each;
  T all;

  INLINE T operator()(int row) const { return each ? each(row) : all; }
};

struct Args {
  Tensor<const Logit> logits;
  Tensor<const u64> seeds;
  Tensor<const int> positions;
  Tensor<int> out;
  Setting<float> temperature, top_p, min_p;
  Setting<int> top_k;
  int columns;
};

// The leader among some ids, and their weight.
struct Standing {
  Key winner;
  float score, mass;

  INLINE Standing across_warp() const {
    float best = warp_max(score);
    return {warp_max_key(score == best ? winner : 0), best, warp_sum(mass)};
  }

  // Valid in the first warp.
  INLINE Standing across_block() const {
    __shared__ Standing of_warp[WARPS];
    Standing own = across_warp();
    if (lane() == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return (threadIdx.x < WARPS ? of_warp[threadIdx.x] : Standing{0, -INFINITY, 0}).across_warp();
  }
};

struct Race {
  Noise noise;
  float max, inverse_temperature;
  float floor;  // the least scaled logit that min-p keeps
  Key first;

  INLINE Standing start() const { return {first, -INFINITY, 0}; }
  INLINE float scaled(float logit) const { return (logit - max) * inverse_temperature; }

  // `bar` is a score that some kept id is known to reach.
  INLINE void enter(Standing& standing, float logit, int id, float bar) const {
    u32 bits = noise.bits(id);
    if (scaled(logit) < floor || scaled(logit) + Noise::bound(bits) < fmaxf(bar, standing.score)) return;
    float score = scaled(logit) + Noise::gumbel(bits);
    if (score > standing.score) standing.score = score, standing.winner = key_of(order_of(logit), id);
  }

  INLINE Key among(const Key* keys, int k, float top_p) const {
    constexpr int OWN = ceil_div(MOST_K, THREADS);
    float weights[OWN], own = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
      own += weights[i] = OWN * threadIdx.x + i < k ? fast_exp(scaled(logit_of(keys[OWN * threadIdx.x + i]))) : 0;
    }
    auto [before, total] = block_scan(own);
    Standing standing = start();
    UNROLL for (int i = 0; i < OWN; before += weights[i++]) {
      int place = OWN * threadIdx.x + i;
      if (place < k && !(top_p < 1 && before >= top_p * total))
        enter(standing, logit_of(keys[place]), id_of(keys[place]), -INFINITY);
    }
    return standing.across_block().winner;
  }

  // The race among the ids ranked before `limit`, over the whole cluster. Successive rounds alternate in `parity`.
  INLINE Standing before(const Part& part, Key limit, int parity) const {
    __shared__ Standing of_block[2], of_row;
    Standing standing = start();
    float least = limit ? logit_of(limit) : -INFINITY, bar = Noise::gumbel(noise.bits(id_of(first)));
    int tied_before = limit ? id_of(limit) : -0x7fffffff;
    part.for_each_chunk(selection().ring, true, [&](const Chunk& chunk, int) {
      _Pragma("unroll 1") for (int v = 0; v < CHUNK_VECTORS; v++) {
        Logits logits = chunk.vectors[v * THREADS];
        UNROLL for (int i = 0; i < WIDTH; i++) {
          int id = chunk.id(v * WIDTH) + i;
          if (logits[i] < least || (logits[i] == least && id >= tied_before)) continue;
          standing.mass += fast_exp(scaled(logits[i]));
          enter(standing, logits[i], id, bar);
        }
      }
    });
    standing = standing.across_block();
    if (threadIdx.x == 0) of_block[parity] = standing;
    cluster_sync();
    return once(of_row,
                [&] { return (lane() < CLUSTER ? in_block(lane(), of_block[parity]) : start()).across_warp(); });
  }
};

KERNEL(sample, THREADS, BLOCKS_PER_SM) {
  await_inputs();
  int row = blockIdx.x / CLUSTER, top_k = args.top_k(row);
  float temperature = args.temperature(row), top_p = args.top_p(row), min_p = args.min_p(row);
  Noise noise(args.seeds(row), args.positions(row));
  bool greedy = !(temperature >= 0x1p-126f && temperature < INFINITY), cut = top_k > 0 && top_k < args.columns;
  int k = cut && !greedy ? min(top_k, MOST_K) : 1;
  float inverse_temperature = greedy ? 1 : 1 / temperature;

  Part part(args.logits.at(row), args.columns);
  auto [max, sum] = selection().read(part, k, inverse_temperature);
  bool whole_row = !greedy && !cut && sum > 0;
  if (cluster_rank() == 0 || whole_row) {
    if (k > 1) selection().gather(k);
    const Key* keys = k > 1 ? selection().best(k) : nullptr;
    Key winner = k > 1 ? keys[0] : selection().first();
    Race race{noise, max, inverse_temperature, min_p > 0 ? logf(fminf(min_p, 1)) : LOWEST, winner};
    if (k > 1 && sum > 0) winner = race.among(keys, k, top_p);
    _Pragma("unroll 1") for (int round = 0; whole_row && (round == 0 || (top_p < 1 && winner != race.first)); round++) {
      Standing standing = race.before(part, round ? winner : 0, round % 2);
      if (round > 0 && standing.mass < top_p * sum) break;
      winner = standing.winner;
    }
    if (cluster_rank() == 0 && threadIdx.x == 0) args.out(row) = id_of(winner);
  }
  cluster_meet();
}
