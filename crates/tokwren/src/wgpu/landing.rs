//! Reads from the device, through a buffer that the host can map.

use std::sync::mpsc::{self, Receiver};

use wgpu::{BufferAsyncError, BufferUsages};

use super::{
    Wgpu,
    gpu::{Gpu, failure},
    memory::{Buffers, WORD},
};
use crate::{Result, download::Landing};

pub(super) struct Staging {
    gpu: Gpu,
    buffers: Buffers,
    buffer: wgpu::Buffer,
    /// The submission of a copy that has not been awaited, and word of its mapping.
    pending: Option<(u64, Receiver<Result<(), BufferAsyncError>>)>,
    /// wgpu copies whole words, so the bytes of the last read start this far in.
    skipped: Option<usize>,
}

impl Staging {
    pub fn new(wgpu: &Wgpu, bytes: usize) -> Result<Self> {
        let buffer =
            wgpu.gpu.buffer(&wgpu.device, bytes + 2 * WORD, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        Ok(Self { gpu: wgpu.gpu.clone(), buffers: wgpu.buffers.clone(), buffer, pending: None, skipped: None })
    }

    pub fn request(&mut self, from: usize, bytes: usize) -> Result<()> {
        let ((source, offset), (sender, mapped)) = (self.buffers.locate(from, bytes)?, mpsc::channel());
        let (skipped, used) = (offset % WORD, self.skipped.take().is_some());
        self.gpu.checked(|| {
            if used {
                self.buffer.unmap();
            }
            let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
            let words = (skipped + bytes).next_multiple_of(WORD) as u64;
            encoder.copy_buffer_to_buffer(&source, (offset - skipped) as u64, &self.buffer, 0, words);
            self.gpu.queue.submit([encoder.finish()]);
            self.buffer.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        })?;
        self.skipped = Some(skipped);
        self.pending = Some((self.gpu.mark()?, mapped));
        Ok(())
    }
}

impl Landing for Staging {
    unsafe fn start(&mut self, from: usize, bytes: usize) -> Result<()> {
        self.request(from, bytes)
    }

    fn wait(&mut self, to: &mut [u8]) -> Result<()> {
        if let Some((mark, mapped)) = self.pending.take() {
            self.gpu.wait_for(mark)?;
            mapped.recv().map_err(failure)?.map_err(failure)?;
        }
        if let Some(skipped) = self.skipped {
            to.copy_from_slice(&self.buffer.get_mapped_range(..).map_err(failure)?[skipped..][..to.len()]);
        }
        Ok(())
    }
}
