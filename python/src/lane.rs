//! A back end for each CUDA stream and for the CPU, and the workspace that its ops share.
//!
//! Workspaces are PyTorch's tensors: its allocator then accounts for them, and ties one made during a capture to that
//! graph. Locks are taken only without the GIL, so whoever holds one may ask for the GIL.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use pyo3::{prelude::*, sync::PyOnceLock, types::PyDict};
use tokwren::{Backend, Cpu, Cuda, Need, ViewMut, Workspace};

use crate::{
    Result,
    capture::{self, Sequence},
    dlpack::Exchange,
    tensor::{Device, Tensor},
};

/// A larger workspace goes back after its op, which is so long that clearing a new one costs nothing beside it.
const MOST_KEPT_BYTES: usize = 64 << 20;

struct Kept<B: Backend> {
    workspace: Workspace<'static, B>,
    bytes: usize,
    sequence: Option<Sequence>,
    _tensor: Py<PyAny>,
}

struct Shared<B: Backend> {
    backend: B,
    kept: Mutex<Option<Kept<B>>>,
}

/// They are never dropped, since a captured graph may still use their kernels.
type Registry<B> = Mutex<BTreeMap<[usize; 2], &'static Shared<B>>>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn shared<B: Backend>(
    registry: &Registry<B>,
    key: [usize; 2],
    make: impl FnOnce() -> tokwren::Result<B>,
) -> Result<&'static Shared<B>> {
    let mut registry = lock(registry);
    if let Some(shared) = registry.get(&key) {
        return Ok(shared);
    }
    Ok(registry.entry(key).or_insert(Box::leak(Box::new(Shared { backend: make()?, kept: Mutex::default() }))))
}

/// Where one call runs.
pub struct Lane<B: Backend> {
    pub backend: &'static B,
    kept: &'static Mutex<Option<Kept<B>>>,
    device: Device,
    sequence: Option<Sequence>,
}

/// Runs `work` without the GIL, on as many threads as PyTorch uses.
pub fn on_cpu<T: Send>(py: Python, work: impl FnOnce(Lane<Cpu>) -> Result<T> + Send) -> Result<T> {
    static REGISTRY: Registry<Cpu> = Mutex::new(BTreeMap::new());
    static THREADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let threads = THREADS.import(py, "torch", "get_num_threads")?.call0()?.extract()?;
    py.detach(|| {
        // A forked process has none of its parent's threads.
        let key = [std::process::id() as usize, threads];
        let Shared { backend, kept } = shared(&REGISTRY, key, || Cpu::with_threads(threads))?;
        work(Lane { backend, kept, device: Device::Cpu, sequence: Some(Sequence::Eager) })
    })
}

/// Runs `work` without the GIL, on PyTorch's current stream for a device.
pub fn on_cuda<T: Send>(py: Python, ordinal: usize, work: impl FnOnce(Lane<Cuda>) -> Result<T> + Send) -> Result<T> {
    static REGISTRY: Registry<Cuda> = Mutex::new(BTreeMap::new());
    let stream = Exchange::get(py)?.current_stream(py, ordinal)?;
    // SAFETY: PyTorch's streams are of the primary context, and this one's back end is used only while it is current.
    py.detach(|| unsafe {
        capture::join(stream, |sequence| {
            let Shared { backend, kept } = shared(&REGISTRY, [ordinal, stream], || Cuda::from_stream(ordinal, stream))?;
            work(Lane { backend, kept, device: Device::Cuda(ordinal), sequence })
        })
    })
}

impl<B: Backend> Lane<B> {
    /// A new tensor of bytes that hold anything.
    ///
    /// # Safety
    /// The view may be used only while the tensor lives.
    pub unsafe fn allocate(&self, py: Python, bytes: usize) -> Result<(Py<PyAny>, ViewMut<'static, B>)> {
        let (torch, options) = (py.import("torch")?, PyDict::new(py));
        options.set_item("dtype", torch.getattr("uint8")?)?;
        options.set_item("device", self.device.to_string())?;
        let tensor = torch.call_method("empty", (bytes,), Some(&options))?;
        // SAFETY: the tensor is new, and on the back end's device.
        let view = unsafe { Tensor::new("workspace", "memory", &tensor)?.view_mut()? };
        Ok((tensor.unbind(), view))
    }

    /// Runs `op` with a workspace that serves `need`. It is left for the next op only if `keep` allows.
    pub fn with_workspace(
        &self,
        need: Need,
        keep: bool,
        op: impl FnOnce(&B, &mut Workspace<B>) -> tokwren::Result<()>,
    ) -> Result {
        let (bytes, sequence) = (Workspace::bytes(self.backend, &[need])?, self.sequence);
        let keep = keep && sequence.is_some() && bytes <= MOST_KEPT_BYTES;
        // The lock also keeps another thread's kernels from coming between those of this op.
        let (mut kept, mut passing) = (lock(self.kept), None);
        let place = if keep { &mut *kept } else { &mut passing };
        let serving = match place {
            Some(old) if old.bytes >= bytes && old.sequence == sequence => old,
            _ => Python::attach(|py| -> Result<_> {
                let bytes = if keep { bytes.next_power_of_two() } else { bytes };
                // SAFETY: the workspace and the tensor are dropped together.
                let (_tensor, memory) = unsafe { self.allocate(py, bytes)? };
                Ok(place.insert(Kept { workspace: Workspace::borrow(self.backend, memory)?, bytes, sequence, _tensor }))
            })?,
        };
        Ok(op(self.backend, &mut serving.workspace)?)
    }
}
