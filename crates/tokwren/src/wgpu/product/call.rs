//! What every product kernel is given: `call.wgsl`, its groups, and the decoder of its weights.

use super::{decoders::OCTET, groups::Groups, pieces::Piece};
use crate::{
    ops::plans::ProductPlan,
    wgpu::{
        rows::swiglu,
        runtime::{Kernel, VALUES},
    },
};

/// A product over one piece of its weights.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub plan: &'a ProductPlan,
    pub piece: &'a Piece,
    pub groups: Groups,
}

impl Call<'_> {
    pub fn declare(&self, kernel: Kernel) -> Kernel {
        let Self { plan, piece, groups } = *self;
        let kernel = kernel
            .arg("all_experts", plan.weights.experts)
            .arg("first_expert", piece.experts.start)
            .arg("experts", piece.experts.len())
            .arg("rows", piece.rows.len());
        let kernel = self.declare_inputs(kernel);
        let kernel = piece.decoder.declare(kernel);
        let kernel = self.declare_outputs(kernel);
        groups.declare(kernel, plan)
    }

    fn declare_inputs(&self, kernel: Kernel) -> Kernel {
        let plan = self.plan;
        kernel
            .depth(plan.weights.columns * self.groups.size)
            .constant("RAGGED", !plan.weights.columns.is_multiple_of(VALUES))
            .arg("columns", plan.weights.columns)
            .arg("epsilon", plan.norm.map_or(0.0, |norm| norm.epsilon))
            .input("x", plan.x, VALUES)
            .input("gain", plan.norm.map(|norm| norm.gain), VALUES)
    }

    fn declare_outputs(&self, kernel: Kernel) -> Kernel {
        let plan = self.plan;
        let rows = &self.piece.rows;
        let rows_per_output = if plan.swiglu.is_some() { 2 } else { 1 };
        let out = plan.out.narrowed(2, rows.start / rows_per_output..rows.end / rows_per_output);
        let bias = plan.bias.map(|bias| bias.narrowed(1, rows.clone()));
        swiglu::declare(kernel, plan.swiglu)
            .constant("SWIGLU", plan.swiglu.is_some())
            .constant("CAPPED", plan.soft_cap.is_some())
            .arg("scale", plan.scale)
            .arg("soft_cap", plan.soft_cap.unwrap_or(1.0))
            .input("bias", bias, OCTET)
            .input("residual", plan.accumulate.then_some(out), OCTET / rows_per_output)
            .output("out", out, OCTET / rows_per_output)
    }
}
