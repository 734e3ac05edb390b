// The arguments that the product kernels share.
#pragma once
#include "attention/heads.cuh"
#include "product/operands.cuh"
#include "product/routing/routes.cuh"
#include "rows/swiglu.cuh"

using Bias = launcher::Bias;
using Out = launcher::Out;

// Scratch for blocks that split the columns among them.
struct Splits {
  float4* partials;
  u32* arrivals;
};

// How the workers of `hopper/multiply.cu` share a dense product's units, and the size of their rings.
struct Tour {
  int whole_units;
  int lined_units;  // which follow those
  int share;        // the stages of the line that a worker takes
  int span;         // the length of a unit in the line: its stages, or a few more if that makes it whole shares
  int band;         // the groups whose units go together
  int ring_stages;
  int box_rows;  // the inputs that one copy brings
};

// How the blocks of `hopper/patches.cu` share a dense product, and the size of their rings.
struct Patches {
  int tokens;  // of a patch
  int rows;
  // The logarithms of a cluster's blocks along each axis. The first two are 0 or 1.
  int row_bits;
  int token_bits;
  int split_bits;
  int ring_stages;
  int read_once;  // L2 should drop the weights first
};

struct Args {
  Tensor<const char, 2> weights;  // [experts][rows], with strides in bytes; packed weights have only an address
  Tensor<const X, 2> x;           // [tokens][slots]
  int tokens;
  const Gain* gain;
  Tensor<const Bias> bias;  // [experts]
  Tensor<Out, 2> out;       // [tokens][slots]
  Routes routes;
  Heads heads;
  int rows;
  int experts;
  int top_k;        // slots per token
  int group_size;   // the most slots in a group
  int early;        // the weights and the groups may be read before the kernel before has ended
  int list_strays;  // one token's slots whose ids are out of range get groups too
  float epsilon;
  float scale;
  SwiGlu swiglu;
  float soft_cap;
  Splits splits;
  Tour tour;
  Patches patches;
};
