// The other warpgroups of a block. Each takes 64 of an item's rows through its stages.
#pragma once
#include "attention/hopper/softmax.cuh"

INLINE void write(const Args& args, const Posting& posting, const Softmax& softmax, const Gathered& gathered) {
  constexpr bool PADDED = WIDE_DIM > DIM;
  const Item& item = posting.item;
  bool broken = __any_sync(ALL_LANES, posting.broken[lane() % PRODUCER_WARPS]);
  UNROLL for (int own = 0; own < OWN_ROWS; own++) {
    float sum = broken ? NAN : warp_sum<QUAD_LANES>(softmax.sum[own]);
    bool exists = own_row(own) < item.rows();
    int row = min(own_row(own), item.rows() - 1);
    if (item.parts > 1) {
      Partial& partial = Parts::of(args)->partials[item.ticket];
      if (exists && quad_lane() == 0) partial.statistics[row] = {softmax.max[own], sum};
      for_each_run<PADDED>(gathered, 0, own, [&](int dimension, auto value) {
        if (exists) Vector<float, 4>::of(value).store(&partial.values[row][dimension]);
      });
    } else {
      Destination destination(args, item.sequence, item.kv_head, item.first_row + row);
      float factor = destination.factor(args, softmax.max[own], sum, exists && quad_lane() == 0);
      for_each_run<PADDED>(gathered, 0, own, [&](int dimension, auto value) {
        if (exists) destination.write<4>(args, dimension, [&](int i) { return value(i) * factor; });
      });
    }
  }
}

struct Consumer {
  const Args& args;
  Shared& shared;
  int me;  // among the consumers
  RingPlace of_items;
  RingPlace of_keys;
  RingPlace of_values;

  INLINE void run() {
    if (me == CONSUMERS - 1) end_turn();
    ROLLED while (true) {
      shared.of_queries.await_full(of_items);
      const Posting& posting = shared.postings[of_items.parity];
      if (from_lane(0, posting.item.parts) == 0) return;
      Stages stages(Keys{from_lane(0, posting.item.keys.begin), from_lane(0, posting.item.keys.end)});
      if (me * WARPGROUP_ROWS < from_lane(0, posting.item.rows())) {
        attend(posting, stages);
      } else {
        sit_out(stages);
      }
      of_items.advance(1);
    }
  }

 private:
  // While the tensor cores gather one stage's values, the warps weigh the next one's scores.
  INLINE void attend(const Posting& posting, Stages stages) {
    publish_to_wgmma();
    Scores scores;
    Weights weights;
    Gathered gathered = {};

    shared.of_keys[of_keys.stage].await_full(of_keys);
    start_scoring(scores);
    Softmax softmax(args, posting.item);
    finish_scoring<0>(scores, stages.count == 1);
    softmax.weigh(args, scores, stages.key(0));
    round_weights(scores, weights);
    shared.of_values[of_values.stage].await_full(of_values);

    ROLLED for (int stage = 1; stage < stages.count; stage++) {
      shared.of_keys[of_keys.stage].await_full(of_keys);
      await_turn();
      start_scoring(scores);
      start_gathering(gathered, weights);
      end_turn();
      finish_scoring<1>(scores, stage == stages.count - 1);
      softmax.weigh(args, scores, stages.key(stage));
      await_next_values();
      finish_gathering(gathered);
      round_weights(scores, weights);
      softmax.rescale(gathered);
    }

    start_gathering(gathered, weights);
    finish_gathering(gathered);
    write(args, posting, softmax, gathered);
  }

  // A warpgroup that has no rows only passes on the stages and the turns.
  INLINE void sit_out(Stages stages) {
    shared.of_queries.empty.arrive_as_warp();
    ROLLED for (int stage = 0; stage < stages.count; stage++) {
      pass_on(shared.of_keys, of_keys);
      if (stage > 0) {
        await_turn();
        end_turn();
        pass_on(shared.of_values, of_values);
      }
    }
    pass_on(shared.of_values, of_values);
  }

  static INLINE void pass_on(Handover (&ring)[STAGES], RingPlace& place) {
    ring[place.stage].await_full(place);
    ring[place.stage].empty.arrive_as_warp();
    place.advance(STAGES);
  }

  // Turns keep the warpgroups out of step, so that one has products running while another weighs.
  static INLINE Meeting turn_of(int consumer) { return {.number = 1 + consumer, .threads = 2 * WARPGROUP_THREADS}; }

  INLINE void await_turn() const { turn_of(me).attend(); }

  INLINE void end_turn() const { turn_of(next_in_ring<CONSUMERS>(me)).pass(); }

  INLINE void start_scoring(Scores& scores) {
    Descriptor queries = Descriptor::of(&shared.queries) + me * WARPGROUP_ROWS * WgmmaRows::STRIDE;
    Descriptor keys = Descriptor::of(&shared.keys[of_keys.stage]);
    begin_wgmma();
    UNROLL for (int dimension = 0; dimension < WIDE_DIM; dimension += OPERAND_DIMS) {
      Descriptor a = queries + shared.queries.bytes_to(dimension);
      wgmma<Q, STAGE_KEYS>(scores, a, keys + Stage::bytes_to(dimension), dimension > 0);
    }
    commit_wgmma();
  }

  // LATER is the batches of products that were started after these.
  template <int LATER>
  INLINE void finish_scoring(Scores& scores, bool is_last) {
    await_wgmma<LATER>();
    pin(scores);
    if (lane() == 0) shared.of_keys[of_keys.stage].empty.arrive();
    if (lane() == 0 && is_last) shared.of_queries.empty.arrive();
    of_keys.advance(STAGES);
  }

  INLINE void start_gathering(Gathered& gathered, const Weights& weights) {
    Descriptor values = Descriptor::of(&shared.values[of_values.stage], Stage::PANEL_BYTES);
    pin(gathered);
    begin_wgmma();
    UNROLL for (int tile = 0; tile < STAGE_TILES; tile++) {
      wgmma<Q, WIDE_DIM, true>(gathered, weights[tile], values + tile * TILE_KEYS * WgmmaRows::STRIDE);
    }
    commit_wgmma();
  }

  // It comes before the wait for the products, which ptxas would otherwise move ahead of the softmax.
  INLINE void await_next_values() const {
    RingPlace next = of_values;
    next.advance(STAGES);
    shared.of_values[next.stage].await_full(next);
  }

  INLINE void finish_gathering(Gathered& gathered) {
    await_wgmma<0>();
    pin(gathered);
    if (lane() == 0) shared.of_values[of_values.stage].empty.arrive();
    of_values.advance(STAGES);
  }
};
