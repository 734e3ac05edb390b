// Turns rows of activations into the operands that a product reads: normalised, rounded or split, aligned and padded.
// A block takes one row.
#include "product.cuh"

KERNEL(product_prepare, THREADS) {
  await_inputs();
  const X* row = args.x.at(blockIdx.x / args.inputs_per_token, blockIdx.x % args.inputs_per_token);
  auto each = [&](auto use) {
    _Pragma("unroll 2") for (int column = 8 * threadIdx.x; column < PADDED_COLUMNS; column += 8 * THREADS) {
      Eight eight;
      eight.load(args, row, column);
      use(eight, column);
    }
  };
  float factor = 1;
  if constexpr (NORM) {
    float squares = 0;
    each([&](const Eight& eight, int) { squares += eight.squares(); });

    factor = inverse_rms(args, block_sum<THREADS / 32>(squares));
  }
  Operand* prepared = args.prepared + i64(blockIdx.x) * X_PARTS * PADDED_COLUMNS;
  each([&](const Eight& eight, int column) { eight.store(prepared + column, PADDED_COLUMNS, factor); });
}
