//! Working on a stream that PyTorch may be capturing into a CUDA graph.

use std::sync::LazyLock;

use libloading::Library;

/// `CU_STREAM_CAPTURE_STATUS_NONE` and `CU_STREAM_CAPTURE_MODE_RELAXED`.
const NOT_CAPTURING: u32 = 0;
const RELAXED: u32 = 2;

/// The calls that every driver has. cudarc binds only a form of the first that came with CUDA 12.3.
struct Driver {
    capture_info: unsafe extern "C" fn(stream: usize, status: &mut u32, id: &mut u64) -> u32,
    exchange_mode: unsafe extern "C" fn(mode: &mut u32) -> u32,
    _library: Library,
}

// SAFETY: the library is NVIDIA's driver, and the types are those of `cuda.h`.
static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| unsafe {
    let library = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }).ok()?;
    Some(Driver {
        capture_info: *library.get("cuStreamGetCaptureInfo").ok()?,
        exchange_mode: *library.get("cuThreadExchangeStreamCaptureMode").ok()?,
        _library: library,
    })
});

/// A line of work that runs in order, so that its ops can share a workspace.
#[derive(Clone, Copy, PartialEq)]
pub enum Sequence {
    /// What runs as it is queued.
    Eager,
    /// One captured graph, which may be replayed beside any other.
    Capture(u64),
}

/// Calls `work` with the sequence that it joins on `stream`, if the driver can tell.
///
/// A kernel's first use loads its module, which PyTorch's mode of capture forbids, so a capture is relaxed meanwhile.
///
/// # Safety
/// `stream` must be a `CUstream`.
pub unsafe fn join<T>(stream: usize, work: impl FnOnce(Option<Sequence>) -> T) -> T {
    const DEFAULT: usize = 0;
    const PER_THREAD: usize = 2;
    let driver = match (stream, &*DRIVER) {
        (DEFAULT, _) => return work(Some(Sequence::Eager)),
        (_, None) => return work(None),
        (_, Some(driver)) => driver,
    };
    let (mut status, mut id, mut mode) = (NOT_CAPTURING, 0, RELAXED);
    // SAFETY: the stream is valid, and the thread gets its own mode back.
    unsafe {
        let known = (driver.capture_info)(stream, &mut status, &mut id) == 0;
        if status == NOT_CAPTURING {
            return work((known && stream != PER_THREAD).then_some(Sequence::Eager));
        }
        (driver.exchange_mode)(&mut mode);
        let result = work(Some(Sequence::Capture(id)));
        (driver.exchange_mode)(&mut mode);
        result
    }
}
