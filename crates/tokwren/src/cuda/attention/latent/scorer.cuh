// The warpgroup that turns each stage's keys into weights. It keeps the latent queries in its registers.
#pragma once
#include "attention/latent/source.cuh"
#include "primitives/mma.cuh"

constexpr int LATENT_STEPS = ceil_div(DIM, STEP_DIMS);
constexpr int ROTARY_STEPS = ceil_div(ROTARY_DIM, STEP_DIMS);
constexpr int STAGE_OCTETS = STAGE_KEYS / OCTET;
using Scores = float[STAGE_OCTETS][4];

// The inverse of `load_matrices`.
INLINE void store_matrices(void* row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Whether `barrier.await(parity)` would return at once.
INLINE bool has_ended(const Barrier& barrier, u32 parity) {
  u32 ended;
  asm volatile("{.reg .pred ended; mbarrier.test_wait.parity.shared.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended;}"
               : "=r"(ended)
               : "r"(barrier.address()), "r"(parity)
               : "memory");
  return ended;
}

// The address that this lane gives, to load or store one step of its warp's rows.
INLINE char* step_of_own_rows(Panel& panel, int step) {
  auto [row, byte] = MatrixRow::of_a();
  return panel.bytes + WgmmaRows::offset(first_row_of_warp() + row, step * STEP_BYTES + byte);
}

// The running softmax of a thread's rows.
struct Softmax {
  float max[OWN_ROWS] = {LOWEST, LOWEST};  // of the base-2 logits, or up to SLACK less
  float sum[OWN_ROWS] = {};                // this lane's share
  int end[OWN_ROWS];                       // of the keys that a row sees

  INLINE Softmax(const Args& args, const Sequence& sequence, const Item& item, Keys keys) {
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      u32 index = item.first_row + min(own_row(own), item.rows - 1);
      int position = sequence.position(args, index / RATIO);
      end[own] = clamp(sequence.seen_from(args, position, position).end, 0, keys.end);
    }
  }

  // Turns a stage's scores into weights, in place.
  INLINE void weigh(const Args& args, Scores& scores, int stage_key, float (&shrinks)[ROWS]) {
    for_each_score(scores, [&](float& x, int, int) { x *= args.scale * LOG2_E; });
    if (__any_sync(ALL_LANES, stage_key + STAGE_KEYS > min(end[0], end[1]))) {
      int own_first = stage_key + 2 * quad_lane();
      for_each_score(scores, [&](float& x, int own, int key) { x = key < end[own] - own_first ? x : -INFINITY; });
    }
    follow_maxima(scores, shrinks);
    for_each_score(scores, [&](float& x, int own, int) {
      x = fast_exp2(x - max[own]);
      sum[own] += x;
    });
  }

  INLINE void store(Statistics (&statistics)[ROWS]) const {
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      float row_sum = warp_sum<QUAD_LANES>(sum[own]);
      if (quad_lane() == 0) statistics[own_row(own)] = {max[own], row_sum};
    }
  }

 private:
  INLINE void follow_maxima(Scores& scores, float (&shrinks)[ROWS]) {
    float largest[OWN_ROWS] = {-INFINITY, -INFINITY};
    for_each_score(scores, [&](float x, int own, int) { largest[own] = fmaxf(largest[own], x); });
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      float most = warp_max<QUAD_LANES>(largest[own]);
      float raised = most > max[own] + SLACK ? most : max[own];
      float shrink = fast_exp2(max[own] - raised);
      if (quad_lane() == 0) shrinks[own_row(own)] = shrink;
      sum[own] *= shrink;
      max[own] = raised;
    }
  }
};

struct Scorer {
  const Args& args;
  Shared& shared;
  u32 queries[LATENT_STEPS][4];

  INLINE void run() {
    Keys keys = StageSource(shared).keys;
    Softmax softmax(args, shared.sequence, shared.item, keys);
    take_queries();

    RingPlace place;
    // The barrier of the stage before, if this warp has yet to arrive at it.
    Barrier* owed = nullptr;
    ROLLED for (int stage_key = keys.begin; stage_key < keys.end; stage_key += STAGE_KEYS) {
      Stage& stage = shared.stages[place.stage];
      Signals& signals = shared.signals[place.stage];
      Scores scores;
      signals.landed.await(place.parity);
      start_scoring(stage, scores);
      if (owed && lane() == 0) owed->arrive();
      await_wgmma<0>();
      pin(scores);
      softmax.weigh(args, scores, stage_key, signals.shrinks);
      // The weights overwrite the rotary parts, which every warp reads.
      scorer_warps().attend();
      store_weights(scores, stage.weights);
      place.advance(STAGES);
      // If the next stage is there, its scores go first. Gathering then keeps the tensor cores busy during its softmax.
      bool next_has_landed = __all_sync(ALL_LANES, has_ended(shared.signals[place.stage].landed, place.parity));
      owed = next_has_landed ? &signals.weighed : nullptr;
      if (!owed && lane() == 0) signals.weighed.arrive();
    }
    if (finds_bad_page<WARPGROUP_THREADS>(args, shared.sequence, shared.item) || shared.sequence.overlong) {
      shared.broken = true;
    }
    softmax.store(shared.statistics);
    statistics_stored().pass();
  }

 private:
  INLINE void take_queries() {
    UNROLL for (int step = 0; step < LATENT_STEPS; step++) {
      load_matrices(queries[step], step_of_own_rows(shared.latent_queries()[step / PANEL_STEPS], step % PANEL_STEPS));
      if (step == 0) {
        auto [row, byte] = MatrixRow::of_a();
        store_matrices(shared.first_step.at(first_row_of_warp() + row, byte), queries[0]);
      }
    }
    publish_to_wgmma();
    scorer_warps().attend();
    queries_taken().pass();
  }

  INLINE void start_scoring(Stage& stage, Scores& scores) const {
    Descriptor rotary_queries = Descriptor::of(&shared.rotary_queries);
    Descriptor rotary = Descriptor::of(&stage.rotary_parts);
    Descriptor latents = Descriptor::of(stage.latents);
    begin_wgmma();
    UNROLL for (int step = 0; step < ROTARY_STEPS; step++) {
      wgmma<Q, STAGE_KEYS>(scores, rotary_queries + step * STEP_BYTES, rotary + step * STEP_BYTES, step > 0);
    }
    wgmma<Q, STAGE_KEYS>(scores, shared.first_step, latents);
    UNROLL for (int step = 1; step < LATENT_STEPS; step++) {
      int bytes = step / PANEL_STEPS * sizeof(Panel) + step % PANEL_STEPS * STEP_BYTES;
      wgmma<Q, STAGE_KEYS>(scores, queries[step], latents + bytes);
    }
    commit_wgmma();
  }

  static INLINE void store_weights(const Scores& scores, Panel& to) {
    UNROLL for (int tile = 0; tile < STAGE_TILES; tile++) {
      u32 weights[4];
      round_weights(scores, tile, weights);
      store_matrices(step_of_own_rows(to, tile), weights);
    }
    publish_to_wgmma();
    __syncwarp();
  }
};
