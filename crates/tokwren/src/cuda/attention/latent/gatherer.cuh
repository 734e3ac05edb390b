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
    if (finds_bad_page<GATHERER_THREADS>(args, shared.sequence, shared.item) || shared.sequence.overlong) {
      shared.broken = true;
    }

    Sums sums = {};
    RingPlace place;
    ROLLED for (int stage_key = keys.begin; stage_key < keys.end; stage_key += STAGE_KEYS) {
      Stage& stage = shared.stages[place.stage];
      Signals& signals = shared.signals[place.stage];
      int refill_key = stage_key + STAGES * STAGE_KEYS;
      int refill_page = source.page(args, refill_key);
      signals.landed.await(place.parity);
      signals.weighed.await(place.parity);
      if (keys.end - stage_key < STAGE_KEYS) clear_rest_of_tile(stage, keys.end - stage_key);
      shrink(sums, signals.shrinks);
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
      UNROLL for (int i = 0; i < LATENT_PANELS; i++) reinterpret_cast<uint4*>(&stage.latents()[i])[vector] = {};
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
    Descriptor weights = Descriptor::of(&stage.weights());
    Descriptor latents = Descriptor::of(&stage.latents()[me * GATHERER_PANELS], sizeof(Panel));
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
    const Item& item = shared.item;
    store(sums, item.is_split() ? Record::of_block(args)->partial : shared.partial, item.rows);
    if (item.is_split()) return;
    gatherer_warps().attend();
    write_rows<GATHERER_THREADS>(args, item, shared.partial);
  }

  INLINE void store(const Sums& sums, Partial& partial, int rows) const {
    if (threadIdx.x < rows) {
      // Broken rows come out as NaN, and so does every merge with them.
      auto [max, sum] = shared.statistics[threadIdx.x];
      partial.statistics[threadIdx.x] = {max, shared.broken ? NAN : sum};
    }
    int first = me * GATHERER_DIMS + 2 * quad_lane();
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      if (own_row(own) >= rows) return;
      float* to = &partial.values[own_row(own)][first];
      UNROLL for (int octet = 0; octet < GATHERER_DIMS / OCTET; octet++) {
        bool exists = GATHERERS * GATHERER_DIMS == DIM || first + octet * OCTET < DIM;
        if (exists) *reinterpret_cast<float2*>(to + octet * OCTET) = {sums[octet][2 * own], sums[octet][2 * own + 1]};
      }
    }
  }
};
