// The warpgroups that add up the weighted latents, half of the dimensions each. They also refill the stages.
#pragma once
#include "attention/latent/source.cuh"

constexpr int GATHERER_DIMS = GATHERER_PANELS * PANEL_DIMS;
using Sums = float[GATHERER_DIMS / OCTET][4];

struct Gatherer {
  const Args& args;
  const Maps& maps;
  Shared& shared;
  int me;  // among the gatherers

  // All stages but the last are on their way.
  INLINE void run() {
    StageSource source(shared);
    Keys keys = source.keys;
    int last_page = source.page(args, source.first_key(STAGES - 1));
    queries_taken().attend();
    source.copy(maps, shared, STAGES - 1, source.first_key(STAGES - 1), last_page);

    Sums sums = {};
    RingPlace place;
    ROLLED for (int stage_key = keys.begin; stage_key < keys.end; stage_key += STAGE_KEYS) {
      Stage& stage = shared.stages[place.stage];
      Signals& signals = shared.signals[place.stage];
      int refill_key = stage_key + STAGES * STAGE_KEYS;
      int refill_page = source.page(args, refill_key);
      // The weights come later than the latents, but only this wait makes the copies visible to this thread.
      signals.landed.await(place.parity);
      signals.weighed.await(place.parity);
      if (keys.end - stage_key < STAGE_KEYS) clear_rest_of_tile(stage, keys.end - stage_key);
      if (stage_key > keys.begin) shrink(sums, signals.shrinks);
      gather(sums, stage);
      gatherer_warps().attend();
      source.copy(maps, shared, place.stage, refill_key, refill_page);
      place.advance(STAGES);
    }
    statistics_stored().attend();
    finish(sums);
  }

 private:
  // A copy takes a whole tile. Slots past the last key may hold NaN, which a weight of zero would not hide.
  static INLINE void clear_rest_of_tile(Stage& stage, int keys) {
    constexpr int ROW_VECTORS = WgmmaRows::STRIDE / VECTOR_BYTES;
    if (keys % TILE_KEYS == 0) return;
    int vector = keys * ROW_VECTORS + threadIdx.x;
    if (vector < round_up(keys, TILE_KEYS) * ROW_VECTORS) {
      UNROLL for (Panel& panel : stage.latents) reinterpret_cast<uint4*>(&panel)[vector] = {};
    }
    publish_to_wgmma();
    gatherer_warps().attend();
  }

  static INLINE void shrink(Sums& sums, const float (&shrinks)[ROWS]) {
    float factors[] = {shrinks[own_row(0)], shrinks[own_row(1)]};
    if (!__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) return;
    UNROLL for (auto& octet : sums) { UNROLL for (int i = 0; i < 4; i++) octet[i] *= factors[i / 2]; }
  }

  INLINE void gather(Sums& sums, Stage& stage) const {
    Descriptor weights = Descriptor::of(&stage.weights);
    Descriptor latents = Descriptor::of(&stage.latents[me * GATHERER_PANELS], sizeof(Panel));
    pin(sums);
    begin_wgmma();
    UNROLL for (int tile = 0; tile < STAGE_TILES; tile++) {
      Descriptor of_tile = latents + tile * TILE_KEYS * WgmmaRows::STRIDE;
      wgmma_transposed<Q, GATHERER_DIMS>(sums, weights + tile * STEP_BYTES, of_tile);
    }
    commit_wgmma();
    await_wgmma<0>();
    pin(sums);
  }

  // Writes the item's rows, or leaves them for the join.
  INLINE void finish(const Sums& sums) const {
    constexpr bool PADDED = GATHERERS * GATHERER_DIMS > DIM;
    int first_dimension = me * GATHERER_DIMS;
    Item item = shared.item;
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      if (first_row_of_warp() + own * OCTET >= item.rows) return;
      bool exists = own_row(own) < item.rows;
      bool leads = exists && me == 0 && quad_lane() == 0;
      int row = min(own_row(own), item.rows - 1);
      Statistics statistics = shared.statistics[row];
      // Broken rows come out as NaN, and so does every merge with them.
      if (shared.broken) statistics.sum = NAN;
      if (item.is_split()) {
        Partial& partial = *Partial::of_block(args);
        if (leads) partial.statistics[row] = statistics;
        for_each_run<PADDED>(sums, first_dimension, own, [&](int dimension, auto value) {
          if (exists) Vector<float, 4>::of(value).store(&partial.values[row][dimension]);
        });
      } else {
        Destination destination(args, shared.sequence, item.kv_head, item.first_row + row);
        float factor = destination.factor(args, statistics.max, statistics.sum, leads);
        for_each_run<PADDED>(sums, first_dimension, own, [&](int dimension, auto value) {
          if (exists) destination.write<4>(args, dimension, [&](int i) { return value(i) * factor; });
        });
      }
    }
  }
};
