//! The CUDA driver: a context and a stream, and the memory, modules and graphs that live in them.

use std::{
    ffi::{CStr, CString, c_void},
    mem::MaybeUninit,
    ptr,
    sync::Arc,
};

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUlaunchAttributeID, CUresult};

use super::nvrtc;
use crate::{Error, Result, download::Landing};

fn check(call: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::Device(format!("{call} failed with {failure:?}"))),
    }
}

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        check(stringify!($name), sys::$name($($argument),*))
    };
}

/// Calls the driver for the value that it returns through its first argument.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut value = MaybeUninit::uninit();
        call!($name(value.as_mut_ptr() $(, $argument)*)).map(|()| value.assume_init())
    }};
}

/// A driver handle.
#[derive(Clone, Copy)]
struct Handle<T>(T);

// SAFETY: the driver lets any thread use its handles.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// A stream in a device's primary context.
pub(super) struct Stream {
    device: sys::CUdevice,
    context: Handle<sys::CUcontext>,
    stream: Handle<sys::CUstream>,
    owned: bool,
    /// The major version of CUDA that the driver is for.
    pub driver_major: i32,
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
    pub cluster: usize,
    /// The kernel has many ordinary loads in flight, and L1 is where they land.
    pub needs_l1: bool,
}

impl Stream {
    /// Makes a stream on a device, or borrows one.
    pub fn open(ordinal: usize, borrowed: Option<usize>) -> Result<Arc<Self>> {
        let absent = |reason: String| Error::NoDevice(format!("CUDA is not available: {reason}"));
        // SAFETY: the library is NVIDIA's driver, and no call is made unless it is there.
        unsafe {
            if !nvrtc::is_present(&["libcuda.so", "libcuda.so.1", "nvcuda.dll"]) {
                return Err(absent("there is no NVIDIA driver (libcuda); install one from nvidia.com/drivers".into()));
            }
            call!(cuInit(0)).map_err(|error| absent(error.to_string()))?;
            let version = get!(cuDriverGetVersion())?;
            if version < 12000 {
                return Err(absent(format!("the driver is for CUDA {}, and 12 or later is needed", version / 1000)));
            }
            let count = get!(cuDeviceGetCount())? as usize;
            if ordinal >= count {
                return Err(absent(format!("there is no device {ordinal}, only {count} in all")));
            }
            let device = get!(cuDeviceGet(ordinal as i32))?;
            let context = Handle(get!(cuDevicePrimaryCtxRetain(device))?);
            let stream = Handle(ptr::with_exposed_provenance_mut(borrowed.unwrap_or(0)));
            let mut opened = Self { device, context, stream, owned: false, driver_major: version / 1000 };
            if borrowed.is_none() {
                let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
                (opened.stream, opened.owned) = (Handle(opened.with(|_| get!(cuStreamCreate(flags)))?), true);
            }
            Ok(Arc::new(opened))
        }
    }

    /// Runs `calls` in our context, and gives the thread its own back.
    fn with<T>(&self, calls: impl FnOnce(sys::CUstream) -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe {
            if get!(cuCtxGetCurrent())? == self.context.0 {
                return calls(self.stream.0);
            }
            call!(cuCtxPushCurrent_v2(self.context.0))?;
            let result = calls(self.stream.0);
            get!(cuCtxPopCurrent_v2()).and(result)
        }
    }

    pub fn attribute(&self, attribute: CUdevice_attribute) -> Result<usize> {
        // SAFETY: the device is valid.
        unsafe { get!(cuDeviceGetAttribute(attribute, self.device)).map(|value| value as usize) }
    }

    pub fn device_name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given, so it keeps a terminator.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device))? };
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn free_memory(&self) -> Result<usize> {
        // SAFETY: both results go to valid places.
        self.with(|_| unsafe { get!(cuMemGetInfo_v2(&mut 0)) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is valid.
        self.with(|stream| unsafe { call!(cuStreamSynchronize(stream)) })
    }

    /// Memory that holds anything.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: the result goes to a valid place.
        self.with(|_| match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes }),
            result => check("cuMemAlloc", result),
        })?;
        Ok(Allocation { stream: self.clone(), address: address as usize })
    }

    pub fn pinned(self: &Arc<Self>, bytes: usize) -> Result<Pinned> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the results go to valid places, and the event is destroyed if nothing comes to own it.
        self.with(|_| unsafe {
            let event = get!(cuEventCreate(flags))?;
            let memory = get!(cuMemHostAlloc(bytes.max(1), 0)).inspect_err(|_| _ = sys::cuEventDestroy_v2(event))?;
            memory.cast::<u8>().write_bytes(0, bytes);
            Ok(Pinned { stream: self.clone(), memory: Handle(memory), bytes, copied: Handle(event) })
        })
    }

    /// # Safety
    /// `address` must have `bytes` of device memory, as must those of the next three methods.
    pub unsafe fn fill_zeros(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.with(|stream| unsafe { call!(cuMemsetD8Async(address as u64, 0, bytes, stream)) })
    }

    pub unsafe fn write(&self, from: &[u8], to: usize) -> Result<()> {
        // SAFETY: as the caller promises. The driver has taken pageable memory's contents by the time it returns.
        self.with(|stream| unsafe { call!(cuMemcpyHtoDAsync_v2(to as u64, from.as_ptr().cast(), from.len(), stream)) })
    }

    pub unsafe fn read(&self, from: usize, to: &mut [u8]) -> Result<()> {
        // SAFETY: as the caller promises, and the copy ends before the slice's borrow does.
        self.with(|stream| unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from as u64, to.len(), stream))?;
            call!(cuStreamSynchronize(stream))
        })
    }

    pub unsafe fn copy(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        self.with(|stream| unsafe { call!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, bytes, stream)) })
    }

    /// Loads kernel `name` from a cubin or from PTX, and lets it have all the shared memory that a block may.
    pub fn load(self: &Arc<Self>, image: &[u8], name: &str, most_shared: usize, grid: Grid) -> Result<Function> {
        use CUfunction_attribute::*;
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the image is NVRTC's, whole, and the handles are the ones just made.
        self.with(|_| unsafe {
            let module = get!(cuModuleLoadData(image.as_ptr().cast()))?;
            let function = get!(cuModuleGetFunction(module, name.as_ptr()))?;
            let loaded = Function { stream: self.clone(), module: Handle(module), function: Handle(function) };
            let dynamic = most_shared as i32 - get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))?;
            // An SM changes its split between L1 and shared memory only when idle, so kernels that differ in it could
            // not overlap.
            if !grid.needs_l1 {
                call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
            }
            if grid.cluster > 1 {
                call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))?;
            }
            Ok(loaded)
        })
    }

    /// Captures what `step` launches.
    pub fn capture(self: &Arc<Self>, step: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // Relaxed, because a kernel's first use loads its module.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the capture is ended whether or not the step succeeds, and its graph is destroyed once.
        self.with(|stream| unsafe {
            call!(cuStreamBeginCapture_v2(stream, mode))?;
            let (stepped, mut graph) = (step(), ptr::null_mut());
            let ended = call!(cuStreamEndCapture(stream, &mut graph));
            let executable = stepped.and(ended).and_then(|()| get!(cuGraphInstantiateWithFlags(graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            Ok(Graph { stream: self.clone(), executable: Handle(executable?) })
        })
    }

    /// Releases something once the work that may use it has ended. A failure here has nowhere to go.
    fn release(&self, release: impl FnOnce() -> CUresult) {
        self.synchronize().ok();
        self.with(|_| Ok(release())).ok();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the stream or holds our claim on the context.
        unsafe {
            if self.owned {
                self.release(|| sys::cuStreamDestroy_v2(self.stream.0));
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}

pub struct Allocation {
    stream: Arc<Stream>,
    pub(super) address: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is freed once.
        self.stream.release(|| unsafe { sys::cuMemFree_v2(self.address as u64) });
    }
}

/// Host memory that the device can copy to without the host's help.
pub(super) struct Pinned {
    stream: Arc<Stream>,
    memory: Handle<*mut c_void>,
    bytes: usize,
    copied: Handle<sys::CUevent>,
}

impl Landing for Pinned {
    unsafe fn start(&mut self, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises, and the memory is not freed while the stream has work.
        self.stream.with(|stream| unsafe {
            call!(cuMemcpyDtoHAsync_v2(self.memory.0, from as u64, bytes, stream))?;
            call!(cuEventRecord(self.copied.0, stream))
        })
    }

    fn wait(&mut self, to: &mut [u8]) -> Result<()> {
        // SAFETY: the memory is initialised, and after the event nothing is writing it.
        self.stream.with(|_| unsafe {
            call!(cuEventSynchronize(self.copied.0))?;
            to.copy_from_slice(&std::slice::from_raw_parts(self.memory.0.cast(), self.bytes)[..to.len()]);
            Ok(())
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: both are ours, and are released once.
        self.stream.release(|| unsafe {
            sys::cuEventDestroy_v2(self.copied.0);
            sys::cuMemFreeHost(self.memory.0)
        });
    }
}

pub(super) struct Function {
    stream: Arc<Stream>,
    module: Handle<sys::CUmodule>,
    function: Handle<sys::CUfunction>,
}

impl Function {
    /// If `dependent`, the kernel may start before the one before it has ended.
    ///
    /// # Safety
    /// `args` must be the kernel's argument struct, and valid for what the kernel does with this grid.
    pub unsafe fn launch<A>(&self, grid: Grid, dependent: bool, args: &A) -> Result<()> {
        // SAFETY: zeros are a valid, ignored attribute; the rest is as the caller promises.
        self.stream.with(|stream| unsafe {
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            if dependent {
                attributes[0].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                attributes[0].value.programmaticStreamSerializationAllowed = 1;
            }
            if grid.cluster > 1 {
                attributes[1].id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                let size = &mut attributes[1].value.clusterDim;
                (size.x, size.y, size.z) = (grid.cluster as u32, 1, 1);
            }
            let config = sys::CUlaunchConfig {
                gridDimX: grid.blocks[0] as u32,
                gridDimY: grid.blocks[1] as u32,
                gridDimZ: 1,
                blockDimX: grid.threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: grid.shared_bytes as u32,
                hStream: stream,
                attrs: attributes.as_mut_ptr(),
                numAttrs: attributes.len() as u32,
            };
            let mut parameter = ptr::from_ref(args).cast_mut().cast::<c_void>();
            call!(cuLaunchKernelEx(&config, self.function.0, &mut parameter, ptr::null_mut()))
        })
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is unloaded once.
        self.stream.release(|| unsafe { sys::cuModuleUnload(self.module.0) });
    }
}

pub struct Graph {
    stream: Arc<Stream>,
    executable: Handle<sys::CUgraphExec>,
}

impl Graph {
    /// # Safety
    /// Everything that the captured launches refer to must still be alive.
    pub(super) unsafe fn launch(&self) -> Result<()> {
        // SAFETY: as the caller promises.
        self.stream.with(|stream| unsafe { call!(cuGraphLaunch(self.executable.0, stream)) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is destroyed once.
        self.stream.release(|| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
    }
}
