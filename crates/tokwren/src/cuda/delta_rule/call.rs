//! The arguments and constants that both kernels of the rule take.

use super::runs::Runs;
use crate::{
    cuda::runtime::{Constants, Tensor, constants, twin},
    ops::plans::{Rule, UNIT_EPSILON},
};

/// The columns of a state that a block takes.
const BAND: usize = 32;

twin! {
    /// `Args` of `call.cuh`.
    pub struct Args {
        runs: Runs,
        q: Tensor<2>,
        k: Tensor<2>,
        v: Tensor<2>,
        g: Tensor<2>,
        beta: Tensor<2>,
        rates: Tensor<1>,
        biases: Tensor<1>,
        states: Tensor<3>,
        out: Tensor<2>,
        long_run: u32,
        epsilon: f32,
    }
}

impl Args {
    /// Runs of at least `long_run` tokens go in chunks.
    pub fn new(plan: &Rule, long_run: Option<usize>) -> Self {
        let [queries, keys, values] = plan.queries_keys_values();
        Self {
            runs: plan.runs.into(),
            q: queries.into(),
            k: keys.into(),
            v: values.into(),
            g: plan.g.into(),
            beta: plan.beta.into(),
            rates: plan.raw_gates.map(|raw| raw.rates).into(),
            biases: plan.raw_gates.map(|raw| raw.biases).into(),
            states: plan.states.into(),
            out: plan.out.into(),
            long_run: long_run.unwrap_or(plan.runs.tokens + 1) as u32,
            epsilon: UNIT_EPSILON,
        }
    }
}

pub fn constants(plan: &Rule) -> Constants {
    constants! {
        X: plan.qkv.dtype,
        G: plan.g.dtype,
        Beta: plan.beta.dtype,
        Rate: plan.raw_gates.map(|raw| raw.rates),
        Bias: plan.raw_gates.map(|raw| raw.biases),
        Out: plan.out.dtype,
        K_HEADS: plan.k_heads,
        V_HEADS: plan.v_heads,
        K_DIM: plan.k_dim,
        V_DIM: plan.v_dim,
        BAND: BAND,
        CYCLIC_HEADS: plan.cyclic_heads,
        RAW_GATES: plan.raw_gates.is_some(),
    }
}

/// The bands of all heads, each of which takes a block.
pub fn bands(plan: &Rule) -> usize {
    plan.v_heads * plan.v_dim.div_ceil(BAND)
}
