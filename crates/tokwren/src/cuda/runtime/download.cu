// Copies a few bytes to the host's pinned memory. One block takes them all, a byte to a thread at a time.
#include "primitives/kernel.cuh"

struct Args {
  const u8* from;
  u8* to;
  int bytes;
};

constexpr int THREADS = launcher::THREADS;

KERNEL(download, THREADS) {
  await_inputs();
  for (int byte = threadIdx.x; byte < args.bytes; byte += THREADS) args.to[byte] = args.from[byte];
}
