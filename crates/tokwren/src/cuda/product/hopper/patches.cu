// A dense product of 16-bit weights on sm_90a, for results that the card can hold all at once.
//
// A block takes one patch of the results: up to 128 tokens by some rows. Here the tokens are the 64-row operand, so
// that rows can be dealt out finely. Two warps fill a ring with bulk copies, a column tile at a time, and a warpgroup
// multiplies for each 64 tokens. The sums then replace the ring, and all warps write them in whole lines.
//
// The blocks of a cluster work together in two ways. Those with the same tokens or rows fetch them once. Those with the
// same patch split its columns, and then each adds up some tokens from the shared memory of all, in a fixed order.
//
// Both sides are operands already, in aligned rows. Read patch.cuh first.
#include "primitives/bulk.cuh"
#include "product/hopper/patch_results.cuh"

constexpr int WIDEST_WGMMA = 256;

// For each thread: while the products run, and before and after.
constexpr int PRODUCER_REGISTERS = 88;
constexpr int CONSUMER_REGISTERS = 208;
constexpr int EQUAL_REGISTERS = 168;

struct Maps {
  TensorMap weights;
  TensorMap inputs;
};

// A block's part in fetching one side of its patch.
struct Fetch {
  const TensorMap& map;
  Span span;
  Sharers sharers;
  int offset;  // of this side in a stage
  bool read_once;

  // With a CachePolicy, or with none.
  template <class... Policy>
  INLINE void copy(void* to, Corner corner, Barrier& landed, Policy... policy) const {
    if (sharers.are_two) {
      map.copy_to_blocks(sharers.ranks, to, corner, landed, policy...);
    } else {
      map.copy(to, corner, landed, policy...);
    }
  }
};

INLINE void produce(const Patch& patch, PatchRing ring, const Fetch& fetch) {
  // The tokens or rows that the other sharer fetches.
  int before = fetch.sharers.own * fetch.span.size / 2;
  ROLLED for (int column_tile = patch.first_column_tile; column_tile < patch.end_column_tile; column_tile++) {
    Handover& handover = ring.handover();
    handover.await_empty(ring.place);
    if (elected()) {
      char* to = ring.stage() + fetch.offset + before * WgmmaRows::STRIDE;
      Corner corner{.column = column_tile * TILE_COLUMNS, .row = fetch.span.first_taken + before};
      handover.full.arrive_expecting(fetch.span.size * WgmmaRows::STRIDE);
      if (fetch.read_once) {
        fetch.copy(to, corner, handover.full, CachePolicy::of(true));
      } else {
        fetch.copy(to, corner, handover.full);
      }
    }
    ring.advance();
  }
}

// A stage is given back once the next one's products have begun, so the tensor cores always have some.
template <int ROWS>
INLINE void consume(const Args& args, const Patch& patch, PatchRing ring, int me) {
  constexpr int PARTS = ceil_div(ROWS, WIDEST_WGMMA);
  constexpr int WIDTH = ROWS / PARTS;
  const Patches& patches = args.patches;
  float sums[PARTS][WIDTH / OCTET][4] = {};

  int stages = patch.end_column_tile - patch.first_column_tile;
  // If a loop might not run, ptxas waits for every wgmma in it as soon as it is issued.
  __builtin_assume(stages > 0);
  u32 earlier = 0;
  ROLLED for (int stage = 0; stage < stages; stage++) {
    ring.handover().await_full(ring.place);
    Descriptor weights = Descriptor::of(ring.stage());
    Descriptor inputs = weights + (ROWS + me / WARPGROUP_WARPS * WARPGROUP_ROWS) * WgmmaRows::STRIDE;
    begin_wgmma();
    UNROLL for (int byte = 0; byte < WgmmaRows::STRIDE; byte += MMA_BYTES) {
      UNROLL for (int part = 0; part < PARTS; part++) {
        wgmma<Operand, WIDTH>(sums[part], inputs + byte, weights + part * WIDTH * WgmmaRows::STRIDE + byte);
      }
    }
    commit_wgmma();
    await_wgmma<1>();
    // Nothing follows in a stage of the last lap. So no arrival is on its way when a block ends.
    bool is_wanted_again = stage > 0 && stage - 1 + patches.ring_stages < stages;
    if (is_wanted_again && lane() < neighbours(patches)) {
      ring.shared.of_stages[earlier].empty.arrive_in_block(patch.first_neighbour + lane());
    }
    earlier = ring.place.stage;
    ring.advance();
  }
  await_wgmma<0>();

  // The other warpgroup may still be reading the ring.
  Meeting{.number = 1, .threads = busy_consumer_warps(patches) * WARP_LANES}.attend();
  PatchSums patch_sums(ring.shared, ROWS);
  UNROLL for (int part = 0; part < PARTS; part++) patch_sums.put(me, part * WIDTH, sums[part]);
}

// Finds the loop for the patch's rows, by halving the range. Past the widest wgmma there is one for every other step.
template <int LEAST, int MOST>
INLINE void consume_at_width(const Args& args, const Patch& patch, PatchRing ring, int me) {
  constexpr int MIDDLE = (LEAST + MOST) / 2 / ROW_STEP * ROW_STEP;
  if constexpr (LEAST == MOST) {
    if constexpr (LEAST <= WIDEST_WGMMA || LEAST % (2 * ROW_STEP) == 0) consume<LEAST>(args, patch, ring, me);
  } else if (args.patches.rows <= MIDDLE) {
    consume_at_width<LEAST, MIDDLE>(args, patch, ring, me);
  } else {
    consume_at_width<MIDDLE + ROW_STEP, MOST>(args, patch, ring, me);
  }
}

KERNEL_WITH_MAPS(product_patches, THREADS) {
  const Args& args = call.args;
  const Patches& patches = args.patches;
  PatchShared& shared = aligned_shared<PatchShared>();
  int me = warp();
  if (me == WEIGHTS_WARP) call.maps.weights.prefetch();
  if (me == INPUTS_WARP) call.maps.inputs.prefetch();
  if (me == 0) shared.set_up(patches);
  __syncthreads();
  bool has_neighbours = neighbours(patches) > 1;
  if (has_neighbours) cluster_arrive();
  Patch patch(args);
  PatchRing ring(patches, shared);
  if (has_neighbours) cluster_wait();

  // The producers must not take their registers back before the consumers have had them.
  Meeting products_end{.number = 2, .threads = THREADS};
  PatchWriter writer;
  if (me < WEIGHTS_WARP) {
    raise_registers_to<CONSUMER_REGISTERS>();
    await_inputs();
    writer = PatchWriter(args, patch);
    if (me < busy_consumer_warps(patches)) consume_at_width<ROW_STEP, MOST_ROWS>(args, patch, ring, me);
    products_end.attend();
    lower_registers_to<EQUAL_REGISTERS>();
  } else {
    lower_registers_to<PRODUCER_REGISTERS>();
    if (me == WEIGHTS_WARP) {
      // The weights can be on their way before the kernel before has ended.
      if (!args.early) await_inputs();
      produce(patch, ring, {call.maps.weights, patch.rows, patch.of_weights, 0, patches.read_once != 0});
    } else if (me == INPUTS_WARP) {
      Fetch fetch{call.maps.inputs, patch.tokens, patch.of_inputs, patches.rows * WgmmaRows::STRIDE, false};
      await_inputs();
      produce(patch, ring, fetch);
    }
    __syncwarp();
    await_inputs();
    writer = PatchWriter(args, patch);
    products_end.attend();
    raise_registers_to<EQUAL_REGISTERS>();
  }
  // The sums are all in shared memory after this.
  __syncthreads();
  writer.write(args, patch, shared);
}
