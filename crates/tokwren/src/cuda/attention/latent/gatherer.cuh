// The warpgroups that add up the weighted latents, half of the dimensions each. They also refill the stages.
#pragma once
#include "attention/latent/source.cuh"

constexpr int GATHERER_DIMS = GATHERER_PANELS * PANEL_DIMS;
constexpr int GATHERER_OCTETS = GATHERER_DIMS / OCTET;
using Sums = float[GATHERER_OCTETS][4];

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
    UNROLL for (int own = 0; own < OWN_ROWS; own++) finish(sums, own);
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
    float factors[OWN_ROWS];
    bool shrinks_any = false;
    UNROLL for (int own = 0; own < OWN_ROWS; own++) {
      factors[own] = shrinks[own_row(own)];
      shrinks_any |= factors[own] != 1;
    }
    if (!__any_sync(ALL_LANES, shrinks_any)) return;
    UNROLL for (auto& octet : sums) { UNROLL for (int i = 0; i < 2 * OWN_ROWS; i++) octet[i] *= factors[i / 2]; }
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

  // Writes one of this thread's rows, or leaves it for the join.
  INLINE void finish(const Sums& sums, int own) const {
    Statistics statistics = shared.statistics[own_row(own)];
    // Broken rows come out as NaN, and so does every merge with them.
    if (shared.broken) statistics.sum = NAN;
    if (shared.item.is_split()) {
      record(sums, own, statistics);
    } else {
      write(sums, own, statistics);
    }
  }

  static INLINE bool has_dimension(int dimension) { return GATHERERS * GATHERER_DIMS == DIM || dimension < DIM; }
  INLINE bool leads_its_row() const { return me == 0 && quad_lane() == 0; }

  INLINE void record(const Sums& sums, int own, Statistics statistics) const {
    int row = own_row(own);
    if (row >= shared.item.rows) return;
    Partial& partial = *Partial::of_block(args);
    if (leads_its_row()) partial.statistics[row] = statistics;
    UNROLL for (int octet = 0; octet < GATHERER_OCTETS; octet++) {
      int dimension = me * GATHERER_DIMS + octet * OCTET + 2 * quad_lane();
      float2 pair = {sums[octet][2 * own], sums[octet][2 * own + 1]};
      if (has_dimension(dimension)) *reinterpret_cast<float2*>(&partial.values[row][dimension]) = pair;
    }
  }

  // Lanes first swap halves with their neighbours, so that each has runs of four values and a quad writes whole
  // sectors.
  INLINE void write(const Sums& sums, int own, Statistics statistics) const {
    Item item = shared.item;
    bool exists = own_row(own) < item.rows;
    Destination destination(args, shared.sequence, item.kv_head, item.first_row + min(own_row(own), item.rows - 1));
    float factor = destination.factor(args, statistics.max, statistics.sum, exists && leads_its_row());
    bool odd = lane() % 2 == 1;
    int first = me * GATHERER_DIMS + lane() % 2 * OCTET + quad_lane() / 2 * 4;
    UNROLL for (int octet = 0; octet < GATHERER_OCTETS; octet += 2) {
      float run[4];
      UNROLL for (int i = 0; i < 2; i++) {
        float left = sums[octet][2 * own + i];
        float right = sums[octet + 1][2 * own + i];
        float theirs = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
        run[i] = odd ? theirs : left;
        run[2 + i] = odd ? right : theirs;
      }
      int dimension = first + octet * OCTET;
      auto value = [&](int i) { return run[i] * factor; };
      if (exists && has_dimension(dimension)) destination.write<4>(args, dimension, value);
    }
  }
};
