//! Declares what `select.wgsl` takes.

use crate::{
    layout::RawView,
    wgpu::runtime::{Access, Device, Kernel, LEAST_THREADS, QUAD, USUAL_SUBGROUP, VECTOR_BYTES},
};

const WIDE_THREADS: usize = 512;
/// The vectors that a thread has in flight.
const HELD: usize = 4;
/// Few rows leave a thread registers for as many logits as a word has bits, which is the most that it can note.
const MOST_HELD_LOGITS: usize = u32::BITS as usize;
const SEGMENTS: usize = 16;

/// A kernel with a workgroup for each row of `logits`, of which it may select up to `most_k`.
pub fn workgroup_to_a_row(name: &'static str, device: &Device, logits: RawView, most_k: usize) -> Kernel {
    let [rows, columns] = logits.sizes();
    let width = VECTOR_BYTES / logits.dtype.size();
    let held = if are_few(device, rows) { MOST_HELD_LOGITS / width } else { HELD };
    Kernel::new(name, rows, threads(device, rows, columns, most_k))
        .constant("QUADS", width / QUAD)
        .constant("HELD", device.tuned("select.held", held))
        .constant("SEGMENTS", SEGMENTS)
        .arg("columns", columns)
        .tensor("logit_vectors", logits, width, Access::ReadAligned)
        .input("logits", logits, 1)
}

/// Too few to fill the device.
fn are_few(device: &Device, rows: usize) -> bool {
    rows < device.workgroups() / 4
}

/// There must be a thread for every four of the k best. More serve a large k better, and rows that are too few to fill
/// the device.
fn threads(device: &Device, rows: usize, columns: usize, most_k: usize) -> usize {
    let large_k = most_k > LEAST_THREADS;
    let wide = device.most_threads >= WIDE_THREADS && (are_few(device, rows) || large_k);
    let most = if wide { WIDE_THREADS } else { LEAST_THREADS };
    columns.div_ceil(QUAD).next_power_of_two().clamp(USUAL_SUBGROUP, most)
}
