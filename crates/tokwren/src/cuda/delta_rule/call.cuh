// The arguments that both kernels of the rule take.
#pragma once
#include "delta_rule/runs.cuh"

using X = launcher::X;  // queries, keys and values
using G = launcher::G;
using Beta = launcher::Beta;
using Rate = launcher::Rate;
using Bias = launcher::Bias;
using Out = launcher::Out;
constexpr int K_HEADS = launcher::K_HEADS;
constexpr int V_HEADS = launcher::V_HEADS;
constexpr int K_DIM = launcher::K_DIM;                 // the rows of a state
constexpr int V_DIM = launcher::V_DIM;                 // its columns
constexpr int BAND = launcher::BAND;                   // those that a block takes
constexpr bool CYCLIC_HEADS = launcher::CYCLIC_HEADS;  // value heads take the key heads in turn
constexpr bool RAW_GATES = launcher::RAW_GATES;        // `g` and `beta` are logits

constexpr int BANDS = ceil_div(V_DIM, BAND);
// Rows from K_DIM on are zeros.
constexpr int PADDED_ROWS = round_up(K_DIM, WARP_LANES);

struct Args {
  Runs runs;
  Tensor<const X, 2> q;  // [tokens][k_heads]
  Tensor<const X, 2> k;  // the same
  Tensor<const X, 2> v;  // [tokens][v_heads], as are the next two
  Tensor<const G, 2> g;
  Tensor<const Beta, 2> beta;
  Tensor<const Rate> rates;   // [v_heads], with RAW_GATES
  Tensor<const Bias> biases;  // the same
  Tensor<float, 3> states;    // [pool][v_heads][K_DIM]
  Tensor<Out, 2> out;         // [tokens][v_heads]
  int long_run;               // runs of at least this many tokens are left to `chunks.cu`
  float epsilon;              // what is added to the sum of the squares of a query or a key
};

INLINE bool is_long(const Args& args, const Run& run) { return run.end - run.first >= args.long_run; }

INLINE u32 key_head_of(u32 head) { return CYCLIC_HEADS ? head % K_HEADS : head / (V_HEADS / K_HEADS); }

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

// How much of a state a token keeps, and how strongly it is written. These defaults leave the state as it is.
struct Gates {
  float decay = 1;
  float beta = 0;
};

// What a token's gates are made from.
struct StoredGates {
  G g = {};
  Beta beta = {};
  Rate rate = {};
  Bias bias = {};

  INLINE void load(const Args& args, u32 token, u32 head) {
    g = args.g(token, head);
    beta = args.beta(token, head);
    if constexpr (RAW_GATES) {
      rate = args.rates(head);
      bias = args.biases(head);
    }
  }

  INLINE Gates applied() const {
    if constexpr (!RAW_GATES) return {expf(widen(g)), widen(beta)};
    return {expf(-widen(rate) * softplus(widen(g) + widen(bias))), sigmoid(widen(beta))};
  }
};
