// Latent attention in 16 bits, on sm_90a.
//
// A block takes one item of wide/schedule.cuh: up to 64 rows of one sequence, over all of their keys or over a part.
// The keys pass through a ring of stages, 64 to a stage, and three warpgroups work on each in turn:
//
// 1. The scorer multiplies the stage by the queries, and leaves the weights where the rotary parts were.
// 2. Two gatherers each add half of the weighted latents' dimensions to their sums.
// 3. The gatherers' warps start the bulk copies that refill the stage.
//
// So one stage is scored while the one before is gathered and the one after is on its way. Shared memory has room for
// three only because the latent queries are in registers. The parts of a split unit are merged by wide/join.cu.
//
// Read ring.cuh first.
#include "attention/latent/gatherer.cuh"
#include "attention/latent/scorer.cuh"
#include "attention/latent/start.cuh"

// For each thread. Together they are what the block starts with.
constexpr int GATHERER_REGISTERS = 160;
constexpr int SCORER_REGISTERS = 184;

KERNEL_WITH_MAPS(attention_latent, THREADS) {
  const Args& args = call.args;
  Shared& shared = *reinterpret_cast<Shared*>(aligned_memory);
  if (threadIdx.x == 0) {
    call.maps.rotary_parts.prefetch();
    call.maps.latents.prefetch();
  }
  bool guessing = args.sequences <= MOST_GUESSED;
  if (!guessing) await_inputs();
  // A loop, so that the code exists once. It goes round again only after a wrong guess.
  ROLLED while (!start(args, call.maps, shared, guessing)) guessing = false;

  bool has_item = from_lane(0, shared.item.parts) > 0;
  int warpgroup = warp() / WARPGROUP_WARPS;
  if (warpgroup < GATHERERS) {
    lower_registers_to<GATHERER_REGISTERS>();
    if (has_item) Gatherer{args, call.maps, shared, warpgroup}.run();
    if (args.query_offsets) write_padding<GATHERER_THREADS>(args);
  } else {
    raise_registers_to<SCORER_REGISTERS>();
    if (has_item) Scorer{args, shared}.run();
  }
}
