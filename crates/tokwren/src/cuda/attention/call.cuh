// The arguments of the attention kernels.
//
// A row is one query head of one token. The rows of a sequence that share a KV head are numbered by token and then by
// head, so that one pass over the keys serves them all.
#pragma once
#include "primitives/common.cuh"

using Q = launcher::Q;
using Cache = launcher::Cache;  // Q, or an 8-bit float
using Out = launcher::Out;
using Gate = launcher::Gate;
using Sink = launcher::Sink;
using Slope = launcher::Slope;
constexpr int DIM = launcher::DIM;                     // of a head, or of a value if keys differ
constexpr int RATIO = launcher::RATIO;                 // query heads per KV head
constexpr bool ROWS_ALIGNED = launcher::ROWS_ALIGNED;  // queries can move in pairs of values, and outputs in fours
constexpr bool SOFT_CAP = launcher::SOFT_CAP;          // scores have one
constexpr bool ALIBI = launcher::ALIBI;                // there are slopes
constexpr bool GATED = launcher::GATED;                // there are gates

// The columns that one product of the tensor cores gives.
constexpr int OCTET = 8;

// Scratch for the units that span blocks.
struct Merging {
  float* partials;  // for the decode kernel, two for each block
  u32* arrivals;    // one for each block, which is zero between launches
};

// How the decode kernel shares out its work.
struct Sharing {
  int splits;     // blocks per KV head of a sequence, were all sequences alike
  int unsplit;    // the most tiles that a block takes whole, however work is shared
  int unit_cost;  // of starting and finishing some rows, in tiles
};

struct Args {
  Tensor<const int> lengths;          // [sequences]
  Tensor<const int> query_offsets;    // [sequences + 1]
  Tensor<const int> starts;           // [sequences]
  Tensor<const int> query_positions;  // [tokens]
  Tensor<const int, 2> page_table;    // [sequences][entries]
  Tensor<const Q, 2> q;               // [tokens][heads]
  Tensor<const Cache, 4> k;           // [pages][kv_heads][slots][chunks]
  Tensor<const Cache, 4> v;           // the same, with one chunk
  Tensor<Out, 2> out;                 // [tokens][heads]
  Tensor<float, 2> lse;               // the same
  Tensor<const Sink> sinks;           // [heads]
  Tensor<const Slope> slopes;         // [heads]
  Tensor<const float> k_scale;        // [kv_heads]
  Tensor<const float> v_scale;        // [kv_heads]
  Merging merging;
  int tokens;
  int sequences;
  int kv_heads;
  int pages;
  int capacity;      // the keys that a sequence has room for
  int window;        // or zero
  int queries;       // of each sequence, if there are no offsets
  int most_queries;  // that a sequence may have to be decoded; another kernel takes the others
  Sharing sharing;
  float scale;
  float soft_cap;
  Tensor<const Gate, 2> gates;        // [tokens][heads]
  Tensor<const Q, 2> latent_queries;  // the same
  int most_parts;                     // that the wide kernel's split units may have together
};
