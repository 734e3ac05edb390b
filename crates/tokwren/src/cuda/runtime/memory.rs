//! Memory on the device, and host memory that it can copy to and from.

use std::{ffi::c_void, sync::Arc};

use cudarc::driver::sys::{self, CUevent_flags::*, CUresult};

use super::{
    driver::{Handle, call, check, get},
    stream::Stream,
};
use crate::{Error, Result};

pub struct Allocation {
    stream: Arc<Stream>,
    address: usize,
}

impl Allocation {
    /// Device memory that holds anything.
    pub(in crate::cuda) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the result goes to a valid place.
        match stream.with(|_| Ok(unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) }))? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory { bytes }),
            result => check("cuMemAlloc", result)?,
        }
        Ok(Self { stream: stream.clone(), address: address as usize })
    }

    pub(in crate::cuda) fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is freed once.
        self.stream.release(|| unsafe { sys::cuMemFree_v2(self.address as u64) });
    }
}

/// Host memory that the device can copy to or from without the host's help.
pub struct Pinned {
    stream: Arc<Stream>,
    memory: Handle<*mut c_void>,
    bytes: usize,
    copied: Handle<sys::CUevent>,
}

impl Pinned {
    /// A wait for it spins, and so ends as soon as the copy does.
    pub(super) fn for_downloads(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        Self::new(stream, bytes, CU_EVENT_DISABLE_TIMING as u32)
    }

    /// A wait for it sleeps, and leaves the core to the compiler.
    pub(super) fn for_uploads(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        Self::new(stream, bytes, CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32)
    }

    fn new(stream: &Arc<Stream>, bytes: usize, event_flags: u32) -> Result<Self> {
        // SAFETY: the results go to valid places, and the event is destroyed if nothing comes to own it.
        stream.with(|_| unsafe {
            let event = get!(cuEventCreate(event_flags))?;
            let memory = get!(cuMemHostAlloc(bytes.max(1), 0)).inspect_err(|_| {
                sys::cuEventDestroy_v2(event);
            })?;
            memory.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { stream: stream.clone(), memory: Handle(memory), bytes, copied: Handle(event) })
        })
    }

    /// Its bytes, once any copy has ended.
    pub(super) fn contents(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the memory is initialised, and after the event no copy is using it.
        unsafe {
            self.stream.with(|_| call!(cuEventSynchronize(self.copied.0)))?;
            Ok(std::slice::from_raw_parts_mut(self.memory.0.cast(), self.bytes))
        }
    }

    /// Queues a copy of its first bytes to the device.
    ///
    /// # Safety
    /// It must have `bytes`, and `to` as many of device memory.
    pub(super) unsafe fn send(&mut self, bytes: usize, to: usize) -> Result<()> {
        // SAFETY: as the caller promises, and the memory is not freed while the stream has work.
        self.stream.with(|stream| unsafe { call!(cuMemcpyHtoDAsync_v2(to as u64, self.memory.0, bytes, stream)) })?;
        self.mark_in_use()
    }

    /// Queues a copy from the device to its first bytes.
    ///
    /// # Safety
    /// It must have `bytes`, and `from` as many of device memory.
    pub(super) unsafe fn receive(&mut self, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises, and the memory is not freed while the stream has work.
        self.stream.with(|stream| unsafe { call!(cuMemcpyDtoHAsync_v2(self.memory.0, from as u64, bytes, stream)) })?;
        self.mark_in_use()
    }

    /// It is the same for the host and for kernels.
    pub(super) fn address(&self) -> usize {
        self.memory.0.addr()
    }

    /// Makes [`Self::contents`] wait for all that the stream has been given so far.
    pub(super) fn mark_in_use(&mut self) -> Result<()> {
        // SAFETY: the event and the stream are valid.
        self.stream.with(|stream| unsafe { call!(cuEventRecord(self.copied.0, stream)) })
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
