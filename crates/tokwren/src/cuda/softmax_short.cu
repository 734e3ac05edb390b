// Softmax over a contiguous tensor whose slices are too short and too odd for vectors. A block brings whole slabs of
// [axis, INNER] to shared memory as one run of vectors, and there a thread takes a slice of up to MOST values.
#include "async.cuh"

struct Args {
  const T* x;
  T* out;
  i64 elements;
  int length, block_elements;
};

constexpr int WIDTH = 16 / sizeof(T);

KERNEL(softmax_short, THREADS) {
  T* tile = reinterpret_cast<T*>(shared_memory);
  i64 first = i64(blockIdx.x) * args.block_elements;
  int count = min(i64(args.block_elements), args.elements - first), slices = count / args.length;
  await_inputs();
  for (int i = threadIdx.x * WIDTH; i < count; i += THREADS * WIDTH) {
    copy_async<16>(reinterpret_cast<char*>(tile + i), args.x + first + i, min(count - i, WIDTH) * sizeof(T));
  }
  commit_copies(), await_copies<0>();
  __syncthreads();

  for (u32 slice = threadIdx.x; slice < slices; slice += THREADS) {
    T* at = tile + slice / INNER * args.length * INNER + slice % INNER;
    float values[MOST], most = LOWEST, sum = 0;
    UNROLL for (int i = 0; i < MOST; i++) values[i] = i < args.length ? widen(at[i * INNER]) : -INFINITY;
    UNROLL for (float value : values) most = fmaxf(most, value);
    UNROLL for (float& value : values) value -= most, sum += fast_exp(value);
    float norm = softmax_norm<LOG>(sum);
    UNROLL for (int i = 0; i < MOST; i++) {
      if (i < args.length) at[i * INNER] = narrow<T>(LOG ? values[i] - norm : fast_exp(values[i]) * norm);
    }
  }
  __syncthreads();

  for (int i = threadIdx.x * WIDTH; i + WIDTH <= count; i += THREADS * WIDTH) {
    Vector<T, WIDTH>::load(tile + i).store(args.out + first + i);
  }
  if (int i = count / WIDTH * WIDTH + threadIdx.x; i < count) args.out[first + i] = tile[i];
}
