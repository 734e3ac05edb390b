//! How fast the host's memory can be read, whatever the back end: the limit of a decode step on the CPU.

use std::{hint::black_box, time::Instant};

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use rayon::{ThreadPoolBuilder, prelude::*};
use serde::Deserialize;
use serde_json::{Value, from_value};

use super::{Measured, kernels::plausible, timing::median};

type CacheLine = [u64; 8];

/// Lines that a thread takes at a time. Its streams are then no power of two apart.
const CHUNK: usize = 8 * 8200;

/// Brings in `lines` as that many interleaved streams. One word of each is enough, and keeps the most loads in flight.
fn read<const STREAMS: usize>(lines: &[CacheLine]) {
    let length = lines.len() / STREAMS;
    let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * length..][..length]);
    black_box((0..length).fold(0, |all, index| streams.iter().fold(all, |all, stream| all ^ stream[index][0])));
}

/// The median time of the pattern that this machine serves fastest.
pub(super) fn host(fields: Value) -> Result<Measured> {
    #[derive(Deserialize)]
    struct Case {
        megabytes: usize,
        threads: usize,
    }
    let Case { megabytes, threads } = from_value(fields)?;
    plausible(&[megabytes, 1_000_000])?;
    ensure!((1..=1024).contains(&threads), "threads is {threads}, expected 1 to 1024");
    ThreadPoolBuilder::new().num_threads(threads).build()?.install(|| {
        let count = (megabytes * 1_000_000 / size_of::<CacheLine>()).next_multiple_of(CHUNK);
        let mut memory = MmapMut::map_anon(count * size_of::<CacheLine>())?;
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        let lines: &mut [CacheLine] = bytemuck::cast_slice_mut(&mut memory);
        lines.par_iter_mut().enumerate().for_each(|(index, line)| line.fill(index as u64));
        let time = |read: fn(&[CacheLine])| {
            let started = Instant::now();
            lines.par_chunks(CHUNK).for_each(read);
            started.elapsed().as_secs_f64() * 1e6
        };
        let patterns = [read::<1>, read::<2>, read::<4>, read::<8>];
        let us = patterns.map(|read| median((0..7).map(|_| time(read)).collect())).into_iter().fold(f64::MAX, f64::min);
        Ok(Measured { us, bytes: size_of_val(lines), ..Measured::default() })
    })
}
