// How a block finds its item, and starts its first copies.
//
// Finding an item takes dependent loads and many cold instructions. So a block does that while the kernel before is
// still running, from whatever the lengths and the page table then hold, and checks that guess while its queries and
// first keys are on their way. Nothing is written on a guess.
#pragma once
#include "attention/latent/source.cuh"

// The last stage holds the latent queries at first.
constexpr int EARLY_STAGES = STAGES - 1;

// The whole warp calls this.
INLINE void post_item(const Args& args, Shared& shared, bool guessing) {
  auto sequence_at = [&](int index) { return guessing ? shared.guessed_sequences[index] : Sequence(args, index); };
  Item item = find_item(args, sequence_at);
  Keys keys{0, 0};
  if (item.parts > 0) {
    Sequence sequence = sequence_at(item.sequence);
    keys = keys_of(args, sequence, item);
    if (lane() == 0) shared.sequence = sequence;
  }
  if (lane() == 0) {
    shared.item = item;
    shared.keys = keys;
  }
}

// Rows and dimensions that the queries do not have stay zeros.
INLINE void clear_queries(Shared& shared) {
  constexpr int PANEL_VECTORS = sizeof(Panel) / VECTOR_BYTES;
  auto clear = [](Panel* panels, int count) {
    ROLLED for (int i = threadIdx.x; i < count * PANEL_VECTORS; i += THREADS) reinterpret_cast<uint4*>(panels)[i] = {};
  };
  clear(shared.latent_queries(), LATENT_PANELS);
  clear(&shared.rotary_queries, 1);
}

// Waits for the copies of a wrong guess, so that the block can start again.
INLINE void abandon(Shared& shared, const StageSource& source) {
  ROLLED for (int stage = 0; stage < EARLY_STAGES; stage++) {
    if (source.has(source.first_key(stage))) shared.signals[stage].landed.await(0);
  }
  __syncthreads();
  if (threadIdx.x == 0) shared.take_down();
}

// Leaves the block's item and its queries in shared memory, with the early stages on their way. It returns false if a
// guess was wrong.
INLINE bool start(const Args& args, const Maps& maps, Shared& shared, bool guessing) {
  // The gatherers check their pages, and each of the scorer's threads checks a sequence.
  bool gathers = warp() < GATHERER_WARPS;
  int own_sequence = min(int(threadIdx.x % MOST_GUESSED), args.sequences - 1);
  Sequence guessed(args, own_sequence);
  if (!gathers) shared.guessed_sequences[threadIdx.x % MOST_GUESSED] = guessed;
  if (threadIdx.x == 0) shared.set_up();
  clear_queries(shared);
  __syncthreads();
  if (warp() == 0) post_item(args, shared, guessing);
  publish_to_wgmma();
  __syncthreads();

  StageSource source(shared);
  int pages[EARLY_STAGES];
  UNROLL for (int stage = 0; stage < EARLY_STAGES; stage++) pages[stage] = source.page(args, source.first_key(stage));
  if (guessing) await_inputs();

  // Small loads go before the keys, or they would queue behind them.
  copy_queries(args, shared);
  bool is_right = true;
  if (gathers) {
    int actual[EARLY_STAGES];
    UNROLL for (int stage = 0; stage < EARLY_STAGES; stage++) actual[stage] =
        source.page(args, source.first_key(stage));
    UNROLL for (int stage = 0; stage < EARLY_STAGES; stage++) {
      source.copy(maps, shared, stage, source.first_key(stage), pages[stage]);
    }
    UNROLL for (int stage = 0; stage < EARLY_STAGES; stage++) is_right &= actual[stage] == pages[stage];
  } else {
    is_right = Sequence(args, own_sequence) == guessed;
  }
  await_copies<0>();
  publish_to_wgmma();
  if (__syncthreads_and(is_right || !guessing)) return true;
  abandon(shared, source);
  return false;
}
