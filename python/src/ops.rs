//! The ops. `_kernels.py` has the same arguments as schemas, after `keep`: whether the workspace may outlive the call.

#![allow(clippy::too_many_arguments, reason = "torch.library passes an op's arguments as a flat list")]

use pyo3::prelude::*;
use tokwren::{
    Backend, View, Weights,
    ops::{Attention, MergeAttention, Moe, PerRow, Product, Routing, Sample, Softmax, SwiGlu, TopK, WriteCache},
};

use crate::{
    Result, invalid,
    lane::{on_cpu, on_cuda},
    tensor::{Device, Tensor, check_together},
};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Optional<'a, 'py> = Option<Object<'a, 'py>>;

/// Runs `body` on the back end of the named arguments' device, with each name now a view.
macro_rules! run {
    (
        $op:literal,
        reads = [$first:ident $(, $read:ident)*],
        $(may_read = [$($may_read:ident),+ $(,)?],)?
        writes = [$($write:ident),+],
        $(may_write = [$may_write:ident],)?
        |$lane:ident| $body:expr
    ) => {{
        let (py, $first) = ($first.py(), Tensor::new($op, stringify!($first), $first)?);
        $(let $read = Tensor::new($op, stringify!($read), $read)?;)*
        $($(let $may_read = $may_read.map(|it| Tensor::new($op, stringify!($may_read), it)).transpose()?;)+)?
        $(let $write = Tensor::new($op, stringify!($write), $write)?;)+
        $(let $may_write = $may_write.map(|it| Tensor::new($op, stringify!($may_write), it)).transpose()?;)?
        let reads = [Some(&$first), $(Some(&$read),)* $($($may_read.as_ref(),)+)?];
        let writes = [$(Some(&$write),)+ $($may_write.as_ref())?];
        macro_rules! work {
            () => {
                |$lane| {
                    // SAFETY: the arguments outlive the call, are on the lane's device, and outputs overlap no input.
                    let ($first, $($read,)* $($($may_read,)+)? $($write,)+ $($may_write)?) = unsafe {(
                        $first.view()?,
                        $($read.view()?,)*
                        $($($may_read.map(|it| it.view()).transpose()?,)+)?
                        $($write.view_mut()?,)+
                        $($may_write.map(|it| it.view_mut()).transpose()?)?
                    )};
                    $body
                }
            };
        }
        match check_together($op, &reads, &writes)? {
            Device::Cpu => on_cpu(py, work!()),
            Device::Cuda(ordinal) => on_cuda(py, ordinal, work!()),
        }
    }};
}

fn count(op: &'static str, name: &str, value: Option<i64>) -> Result<Option<usize>> {
    let convert = |value| usize::try_from(value).map_err(|_| invalid(op, format!("{name} is {value}, below zero")));
    value.map(convert).transpose()
}

/// Dense weights, or packed ones with their `[experts, rows, columns, tag]`.
fn matrix<B: Backend>(view: View<B>, packing: Option<[u32; 4]>) -> tokwren::Result<Weights<B>> {
    match packing {
        None => Weights::borrow(view),
        Some([shape @ .., tag]) => Weights::borrow_packed(&shape.map(|size| size as usize), view, tag),
    }
}

fn swiglu([alpha, low, high, offset]: [f32; 4]) -> SwiGlu {
    SwiGlu::new(alpha, low, high, offset)
}

#[pyfunction]
pub fn softmax(keep: bool, x: Object, axis: usize, log: bool, out: Object) -> Result {
    run!("softmax", reads = [x], writes = [out], |lane| {
        let op = Softmax::new(x, axis, out);
        let op = if log { op.log() } else { op };
        lane.with_workspace(op.need(), keep, |backend, workspace| backend.softmax(op, workspace))
    })
}

#[pyfunction]
pub fn top_k(
    keep: bool,
    logits: Object,
    temperature: f32,
    renormalize: bool,
    probabilities: Object,
    ids: Object,
) -> Result {
    run!("top_k", reads = [logits], writes = [probabilities, ids], |lane| {
        let op = TopK::new(logits, probabilities, ids).temperature(temperature);
        let op = if renormalize { op.renormalize() } else { op };
        lane.with_workspace(op.need(), keep, |backend, workspace| backend.top_k(op, workspace))
    })
}

#[pyfunction]
pub fn sample(
    keep: bool,
    logits: Object,
    seeds: Object,
    positions: Object,
    temperature: Optional,
    top_k: Optional,
    top_p: Optional,
    min_p: Optional,
    one_temperature: f32,
    one_top_k: i64,
    one_top_p: f32,
    one_min_p: f32,
    out: Object,
) -> Result {
    let one_top_k = one_top_k.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    run!(
        "sample",
        reads = [logits, seeds, positions],
        may_read = [temperature, top_k, top_p, min_p],
        writes = [out],
        |lane| {
            let op = Sample::new(logits, seeds, positions, out)
                .temperature(temperature.map_or(one_temperature.into(), PerRow::from))
                .top_k(top_k.map_or(one_top_k.into(), PerRow::from))
                .top_p(top_p.map_or(one_top_p.into(), PerRow::from))
                .min_p(min_p.map_or(one_min_p.into(), PerRow::from));
            lane.with_workspace(op.need(), keep, |backend, workspace| backend.sample(op, workspace))
        }
    )
}

#[pyfunction]
pub fn attention(
    keep: bool,
    q: Object,
    k: Object,
    v: Object,
    lengths: Optional,
    page_table: Optional,
    query_offsets: Optional,
    query_positions: Optional,
    starts: Optional,
    sinks: Optional,
    alibi_slopes: Optional,
    k_scale: Optional,
    v_scale: Optional,
    scale: Option<f32>,
    max_queries: Option<i64>,
    window: Option<i64>,
    soft_cap: Option<f32>,
    batch_invariant: bool,
    out: Object,
    lse: Optional,
) -> Result {
    let max_queries = count("attention", "max_queries", max_queries)?;
    let window = count("attention", "window", window)?;
    run!(
        "attention",
        reads = [q, k, v],
        may_read = [lengths, page_table, query_offsets, query_positions, starts, sinks, alibi_slopes, k_scale, v_scale],
        writes = [out],
        may_write = [lse],
        |lane| {
            let op = Attention::new(q, k, v, out)
                .lengths(lengths)
                .page_table(page_table)
                .query_offsets(query_offsets)
                .query_positions(query_positions)
                .starts(starts)
                .sinks(sinks)
                .alibi_slopes(alibi_slopes)
                .k_scale(k_scale)
                .v_scale(v_scale)
                .scale(scale)
                .max_queries(max_queries)
                .window(window)
                .soft_cap(soft_cap)
                .lse(lse);
            let op = if batch_invariant { op.batch_invariant() } else { op };
            lane.with_workspace(op.need(), keep, |backend, workspace| backend.attention(op, workspace))
        }
    )
}

#[pyfunction]
pub fn merge_attention(_keep: bool, outputs: Object, lses: Object, out: Object, lse: Object) -> Result {
    run!("merge_attention", reads = [outputs, lses], writes = [out, lse], |lane| {
        Ok(lane.backend.merge_attention(MergeAttention::new(outputs, lses, out).lse(lse))?)
    })
}

#[pyfunction]
pub fn write_cache(
    _keep: bool,
    k_new: Object,
    v_new: Object,
    slots: Object,
    k_scale: Optional,
    v_scale: Optional,
    k: Object,
    v: Object,
) -> Result {
    run!("write_cache", reads = [k_new, v_new, slots], may_read = [k_scale, v_scale], writes = [k, v], |lane| {
        Ok(lane.backend.write_cache(WriteCache::new(k_new, v_new, k, v, slots).k_scale(k_scale).v_scale(v_scale))?)
    })
}

#[pyfunction]
pub fn expert_product(
    keep: bool,
    x: Object,
    ids: Object,
    experts: Object,
    packing: Option<[u32; 4]>,
    bias: Optional,
    activation: Option<[f32; 4]>,
    out: Object,
) -> Result {
    run!("product", reads = [x, ids, experts], may_read = [bias], writes = [out], |lane| {
        let experts = matrix(experts, packing)?;
        let op = Product::experts(x, &experts, ids, out).bias(bias);
        let op = if let Some(activation) = activation { op.swiglu(swiglu(activation)) } else { op };
        lane.with_workspace(op.need(), keep, |backend, workspace| backend.product(op, workspace))
    })
}

/// Without `ids`, `weights` are a router's logits, of which the `top_k` largest are chosen.
#[pyfunction]
pub fn moe(
    keep: bool,
    x: Object,
    ids: Optional,
    weights: Object,
    top_k: i64,
    gate_up: Object,
    gate_up_packing: Option<[u32; 4]>,
    gate_up_bias: Optional,
    down: Object,
    down_packing: Option<[u32; 4]>,
    down_bias: Optional,
    activation: [f32; 4],
    out: Object,
) -> Result {
    let top_k = count("moe", "top_k", Some(top_k))?.unwrap_or_default();
    run!(
        "moe",
        reads = [x, weights, gate_up, down],
        may_read = [ids, gate_up_bias, down_bias],
        writes = [out],
        |lane| {
            let (gate_up, down) = (matrix(gate_up, gate_up_packing)?, matrix(down, down_packing)?);
            let routing = ids.map_or(Routing::top_k(weights, top_k), |ids| Routing::chosen(ids, weights));
            let op = Moe::new(x, &gate_up, &down, swiglu(activation), routing, out);
            let op = op.gate_up_bias(gate_up_bias).down_bias(down_bias);
            lane.with_workspace(op.need(), keep, |backend, workspace| backend.moe(op, workspace))
        }
    )
}
