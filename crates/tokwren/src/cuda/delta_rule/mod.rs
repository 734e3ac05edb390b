//! The delta rule: a launch for each of its stages, and one more for long runs. docs/kernels/delta-rule.md has their
//! design.

mod call;
mod chunks;
mod convolution;
mod gated_norm;
mod rule;
mod runs;

use super::runtime::Runtime;
use crate::{Result, ops::plans::DeltaRuleStages};

pub unsafe fn run(runtime: &Runtime, stages: &DeltaRuleStages) -> Result<()> {
    let long_run = chunks::long_run(&runtime.device, &stages.rule);
    let args = call::Args::new(&stages.rule, long_run);
    // SAFETY: the stages come from a validated plan, and what passes between them is in its scratch.
    unsafe {
        if let Some(convolution) = &stages.convolution {
            convolution::run(runtime, convolution)?;
        }
        rule::run(runtime, &stages.rule, &args, stages.convolution.is_some())?;
        if long_run.is_some() {
            chunks::run(runtime, &stages.rule, &args)?;
        }
        if let Some(norm) = &stages.norm {
            gated_norm::run(runtime, norm)?;
        }
    }
    Ok(())
}
