//! Launches `merge.wgsl`.

use super::kernel::Kernel;
use crate::ops::plans::MergePlan;

pub(super) fn kernel(plan: &MergePlan) -> Kernel {
    let [parts, tokens, heads, dim] = [0, 1, 2, 3].map(|axis| plan.outputs.shape()[axis]);
    Kernel::new("merge", tokens * heads, 64)
        .arg("parts", parts)
        .arg("heads", heads)
        .arg("dim", dim)
        .input("outputs", plan.outputs, 4)
        .input("lses", plan.lses, 1)
        .output("out", plan.out, 4)
        .output("lse", plan.lse, 1)
}
