//! What happens to MXFP4 weights once, at load. Blocks and scales are flat tensors on the CPU.

use pyo3::prelude::*;
use tokwren::{Backend, Weights, mxfp4};

use crate::{
    Result, invalid,
    lane::{Lane, on_cpu, on_cuda},
    tensor::{Device, Tensor},
};

fn pack_on<B: Backend>(lane: Lane<B>, shape: [usize; 3], blocks: &[u8], scales: &[u8]) -> Result<(Py<PyAny>, u32)> {
    let weights = Weights::from_mxfp4(lane.backend, &shape, blocks, scales)?;
    let (bytes, tag) = weights.packed().ok_or_else(|| invalid("weights", "they were not packed".into()))?;
    // SAFETY: the tensor outlives the copy.
    let (tensor, view) = Python::attach(|py| unsafe { lane.allocate(py, weights.bytes()) })?;
    lane.backend.copy(bytes, view)?;
    lane.backend.synchronize()?;
    Ok((tensor, tag))
}

/// The packed bytes, on the device of `beside`, and their tag.
#[pyfunction]
pub fn pack(
    shape: [usize; 3],
    blocks: &Bound<PyAny>,
    scales: &Bound<PyAny>,
    beside: &Bound<PyAny>,
) -> Result<(Py<PyAny>, u32)> {
    const OP: &str = "weights";
    let (blocks, scales) = (Tensor::bytes(OP, "blocks", blocks)?, Tensor::bytes(OP, "scales", scales)?);
    match Tensor::new(OP, "device", beside)?.device {
        Device::Cpu => on_cpu(beside.py(), |lane| pack_on(lane, shape, blocks, scales)),
        Device::Cuda(ordinal) => on_cuda(beside.py(), ordinal, |lane| pack_on(lane, shape, blocks, scales)),
    }
}

fn on_host(op: &'static str, name: &'static str, object: &Bound<PyAny>) -> Result<Tensor> {
    match Tensor::new(op, name, object)? {
        tensor @ Tensor { device: Device::Cpu, .. } => Ok(tensor),
        Tensor { device, .. } => Err(invalid(op, format!("{name} is on {device}, expected the CPU"))),
    }
}

#[pyfunction]
pub fn quantize(py: Python, weights: &Bound<PyAny>, blocks: &Bound<PyAny>, scales: &Bound<PyAny>) -> Result {
    let weights = on_host("quantize", "weights", weights)?;
    let outputs = [on_host("quantize", "blocks", blocks)?, on_host("quantize", "scales", scales)?];
    // SAFETY: the tensors are on the CPU and outlive the call, and one view is in use at a time.
    on_cpu(py, |lane| unsafe {
        let (blocks, scales) = mxfp4::quantize(weights.view()?)?;
        lane.backend.write(&blocks, outputs[0].view_mut()?)?;
        Ok(lane.backend.write(&scales, outputs[1].view_mut()?)?)
    })
}

#[pyfunction]
pub fn dequantize(py: Python, blocks: &Bound<PyAny>, scales: &Bound<PyAny>, out: &Bound<PyAny>) -> Result {
    const OP: &str = "dequantize";
    let (blocks, scales) = (Tensor::bytes(OP, "blocks", blocks)?, Tensor::bytes(OP, "scales", scales)?);
    let out = on_host(OP, "out", out)?;
    // SAFETY: the tensor is on the CPU, outlives the call, and is written once the others have been read.
    on_cpu(py, |lane| Ok(lane.backend.write(&mxfp4::dequantize(blocks, scales)?, unsafe { out.view_mut()? })?))
}
