// Merging partials. A partial has the `values` and the `statistics` of some rows, over some of their keys.
#pragma once
#include "attention/destination.cuh"

struct alignas(8) Statistics {
  float max;
  float sum;
};

// Four adjacent values of one row, on their way through a merge.
struct Four {
  float4 values = {};
  float max = LOWEST;
  float sum = 0;

  static INLINE Four load(const auto& partial, int row, int dimension) {
    Statistics statistics = partial.statistics[row];
    return {*reinterpret_cast<const float4*>(&partial.values[row][dimension]), statistics.max, statistics.sum};
  }

  INLINE void store(auto& partial, int row, int dimension) const {
    *reinterpret_cast<float4*>(&partial.values[row][dimension]) = values;
    if (dimension == 0) partial.statistics[row] = {max, sum};
  }

  // Takes in partial(0) to partial(count - 1), reading BATCH of them at a time.
  template <int BATCH, class PartialAt>
  INLINE void merge(int row, int dimension, int count, PartialAt partial) {
    for (int first = 0; first < count; first += BATCH) {
      Four parts[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) {
        if (first + i < count) parts[i] = load(partial(first + i), row, dimension);
      }
      Four merged{.max = max};
      UNROLL for (const Four& part : parts) merged.max = fmaxf(merged.max, part.max);
      merged.add(*this);
      UNROLL for (const Four& part : parts) merged.add(part);
      *this = merged;
    }
  }

  // Merges with the lane whose number differs in one bit. The whole warp calls this.
  INLINE void merge_across(int bit) {
    auto theirs = [&](float own) { return __shfl_xor_sync(ALL_LANES, own, bit); };
    Four other{{theirs(values.x), theirs(values.y), theirs(values.z), theirs(values.w)}, theirs(max), theirs(sum)};
    Four merged{.max = fmaxf(max, other.max)};
    merged.add(*this);
    merged.add(other);
    *this = merged;
  }

  INLINE void write(const Args& args, const Destination& destination, int dimension) const {
    float factor = destination.factor(args, max, sum, dimension == 0);
    float four[] = {values.x, values.y, values.z, values.w};
    destination.write<4>(args, dimension, [&](int i) { return four[i] * factor; });
  }

 private:
  // The part's maximum must be no more than ours.
  INLINE void add(const Four& part) {
    float weight = fast_exp2(part.max - max);
    values.x += weight * part.values.x;
    values.y += weight * part.values.y;
    values.z += weight * part.values.z;
    values.w += weight * part.values.w;
    sum += weight * part.sum;
  }
};

constexpr int ROW_FOURS = DIM / 4;

// Calls use(row, dimension) for every fourth dimension of each row. The block's THREADS share the calls.
template <int THREADS, class Use>
INLINE void for_each_four(int rows, Use use) {
  ROLLED for (u32 i = threadIdx.x; i < rows * ROW_FOURS; i += THREADS) use(i / ROW_FOURS, i % ROW_FOURS * 4);
}

// The tokens before the first sequence and after the last see no key.
template <int THREADS>
INLINE void write_padding(const Args& args) {
  int first = clamp(args.query_offsets(0), 0, args.tokens);
  int end = clamp(args.query_offsets(args.sequences), first, args.tokens);
  int in_sequences = end - first;
  for (int i = blockIdx.x; i < args.tokens - in_sequences; i += gridDim.x) {
    int token = i < first ? i : i + in_sequences;
    for_each_four<THREADS>(args.kv_heads * RATIO, [&](int head, int dimension) {
      Four().write(args, Destination(args, token, head), dimension);
    });
  }
}
