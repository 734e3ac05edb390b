//! Host memory that the back end owns.

use memmap2::MmapMut;

use super::convert::slice_at_mut;
use crate::{
    Error, Result,
    backend::{HostBytes, sized},
};

/// Keeps memory alive; views reach it by address.
pub enum Memory {
    Mapped(MmapMut),
    Adopted(HostBytes),
}

impl Memory {
    fn map(bytes: usize, prepare: impl FnOnce(&MmapMut)) -> Result<(Self, usize)> {
        let mut map = MmapMut::map_anon(bytes).map_err(|_| Error::OutOfMemory { bytes })?;
        prepare(&map);
        let address = map.as_mut_ptr().expose_provenance();
        Ok((Self::Mapped(map), address))
    }

    /// Pages that are committed as they are first written.
    pub(super) fn zeros(bytes: usize) -> Result<(Self, usize)> {
        Self::map(bytes, |_| ())
    }

    /// Zeros that will all be written, and then read at every step: worth huge pages, if the system has them.
    pub(super) fn weights(bytes: usize) -> Result<(Self, usize)> {
        Self::map(bytes, |_map| {
            #[cfg(target_os = "linux")]
            _map.advise(memmap2::Advice::HugePage).ok();
        })
    }

    /// Keeps the caller's bytes, or a copy if they are not aligned for floats.
    pub(super) fn adopt(host: HostBytes, bytes: usize) -> Result<(Self, usize)> {
        let contents = sized(&host, bytes)?;
        let address = contents.as_ptr().expose_provenance();
        if address.is_multiple_of(size_of::<f32>()) {
            return Ok((Self::Adopted(host), address));
        }
        let (memory, address) = Self::weights(bytes)?;
        // SAFETY: the memory is new, zeroed and that long.
        unsafe { slice_at_mut(address, bytes) }.copy_from_slice(contents);
        Ok((memory, address))
    }
}
