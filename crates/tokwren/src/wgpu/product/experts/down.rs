//! Launches `down.wgsl`.

use super::sum;
use crate::{
    layout::{Axis, RawView},
    ops::plans::{MoePlan, ProductPlan},
    wgpu::{
        product::{call::Call, decoders::OCTET, stream},
        runtime::{Device, Kernel, LEAST_THREADS},
    },
};

/// `down` is the second product alone, and `slot_weights` are what its results are multiplied by.
pub fn kernel(device: &Device, layer: &MoePlan, down: Call, slot_weights: RawView) -> Kernel {
    let teams = layer.slots.next_power_of_two();
    let lanes = stream::lanes(device, down).min(LEAST_THREADS / teams);
    let octets = down.plan.weights.rows.div_ceil(OCTET);
    let kernel = Kernel::new("product/experts/down", layer.tokens * octets, teams * lanes).constant("LANES", lanes);
    let kernel = sum::declare(kernel, layer, OCTET);

    // The product ends as the layer does, with one output for all of a token's slots.
    let out = layer.out.with_axes(&[layer.out.axis(0), Axis::repeated(layer.slots), layer.out.axis(1)]);
    let summed = ProductPlan { out, scale: layer.scale, accumulate: layer.accumulate, ..*down.plan };
    Call { plan: &summed, ..down }.declare(kernel).input("slot_weights", slot_weights, 1)
}
