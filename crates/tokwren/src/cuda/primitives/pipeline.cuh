// Warps with different roles, on sm_90a alone: producers fill a ring of stages in shared memory, and consumers empty
// it.
#pragma once
#include "primitives/async.cuh"
#include "primitives/warp.cuh"

// A warpgroup hands registers back to its block, or waits to take more. Every warp of it calls these.
template <int COUNT>
INLINE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// True in one lane of a whole warp. Unlike a test of the lane, it lets what follows use uniform registers.
INLINE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen;}" : "=r"(chosen));
  return chosen;
}

// It lies in shared memory. A phase ends when all its arrivals have come, and all the bytes that it expects.
struct Barrier {
  u64 state;

  INLINE u32 address() const { return shared_address(this); }

  INLINE void set_up(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // One arrival for a whole warp.
  INLINE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }

  // At the same barrier in a block of this cluster.
  INLINE void arrive_in_block(int rank) {
    asm volatile(
        "{.reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [theirs];}" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Sets the same variable in a block of this cluster, and arrives at the same barrier there.
  INLINE void send_to_block(int rank, int& variable, int value) {
    asm volatile(
        "{.reg .b32 barrier, variable;\n"
        "mapa.shared::cluster.u32 barrier, %0, %1; mapa.shared::cluster.u32 variable, %2, %1;\n"
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 4;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [variable], %3, [barrier];}" ::"r"(address()),
        "r"(rank), "r"(shared_address(&variable)), "r"(value)
        : "memory");
  }

  // Arrives later, when all of this thread's calls of copy_async so far have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Keeps the phase from ending before then, and counts no arrival.
  INLINE void expect_copies() { asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory"); }

  // Of bulk copies.
  INLINE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Waits for the end of an even phase (0) or an odd one (1). A new barrier is as if an odd one had just ended.
  INLINE void await(u32 parity) {
    asm volatile(
        "{.reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};

// Goes between setting barriers up, and the block's or the cluster's barrier before their first use.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// How far round a ring a warp is.
struct RingPlace {
  u32 stage = 0;
  u32 parity = 0;  // of the lap

  INLINE void advance(int stages) {
    stage++;
    if (stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The two barriers with which a stage passes from producers to consumers, and back.
struct Handover {
  Barrier full;
  Barrier empty;

  INLINE void set_up(int arrivals_to_fill, int arrivals_to_empty) {
    full.set_up(arrivals_to_fill);
    empty.set_up(arrivals_to_empty);
  }

  INLINE void await_full(RingPlace place) { full.await(place.parity); }
  // On the first lap this returns at once.
  INLINE void await_empty(RingPlace place) { empty.await(place.parity ^ 1); }
};
