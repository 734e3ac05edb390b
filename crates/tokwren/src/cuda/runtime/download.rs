//! Reads that leave the device busy. Handing a stream to a copy engine and back takes longer than a launch, so a kernel
//! makes the small ones, such as a step's ids.

use super::{
    Runtime,
    function::Function,
    grid::Grid,
    kernel::{Kernel, Variant, constants},
    memory::Pinned,
    twin::{Checks, twin},
};
use crate::{Result, download::Landing};

const KERNEL: Kernel = Kernel { name: "download", file: "runtime/download.cu" };
const THREADS: usize = 512;
const MOST_KERNEL_BYTES: usize = 4 * THREADS;

twin! {
    struct Args {
        from: usize,
        to: usize,
        bytes: u32,
    }
}

struct Download {
    pinned: Pinned,
    copier: Function,
}

impl Runtime {
    /// Room for reads of up to `bytes`, unless there is no device. The kernel is compiled either way.
    pub fn landing(&self, bytes: usize) -> Result<Option<Box<dyn Landing>>> {
        let variant = Variant { kernel: &KERNEL, constants: constants!(THREADS: THREADS) };
        let copier = self.load(&variant, Checks::of::<Args>(), Grid::new(1, THREADS))?;
        let Some(copier) = copier else { return Ok(None) };
        let Some(stream) = &self.stream else { return Ok(None) };
        let pinned = Pinned::for_downloads(stream, bytes)?;
        Ok(Some(Box::new(Download { pinned, copier })))
    }
}

impl Landing for Download {
    unsafe fn start(&mut self, from: usize, bytes: usize) -> Result<()> {
        if bytes > MOST_KERNEL_BYTES {
            // SAFETY: as the caller promises.
            return unsafe { self.pinned.receive(from, bytes) };
        }
        let args = Args { from, to: self.pinned.address(), bytes: bytes as u32 };
        // SAFETY: both sides have that many bytes, and the pinned memory is not freed while the stream has work.
        unsafe { self.copier.launch(Grid::new(1, THREADS), false, &args)? };
        self.pinned.mark_in_use()
    }

    fn wait(&mut self, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&self.pinned.contents()?[..to.len()]);
        Ok(())
    }
}
