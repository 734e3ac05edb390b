//! The CPU back end.

mod attention;
mod cache;
mod convert;
mod dot;
mod float;
mod groups;
mod memory;
mod merge;
mod moe;
mod packed;
mod pool;
mod product;
mod rows;
mod sample;
pub(crate) mod simd;
mod softmax;
mod team;
mod top_k;

use std::sync::Arc;

use rayon::ThreadPool;

use self::{
    convert::{slice_at, slice_at_mut},
    groups::Groups,
    memory::Memory,
    pool::Pool,
    simd::Level,
    team::Team,
};
use crate::{
    Backend, Error, Need, Result,
    backend::{HostBytes, Kernels},
    error::require,
    mxfp4::Tensors,
    ops::plans::*,
    view::RawView,
    workspace::Scratch,
};

/// Runs ops on the processor's cores, with the best instruction set that it has. Each op ends before its call returns.
///
/// Setting `TOKWREN_SIMD` to `avx512`, `avx2`, `neon` or `portable` forces an instruction set.
pub struct Cpu {
    pool: Pool,
    level: Level,
}

/// About how many values are worth a task.
const VALUES_PER_TASK: usize = 16 << 10;
/// The same for activations that other cores have just written, which take about ten times as long to fetch.
const ACTIVATIONS_PER_TASK: usize = 2 << 10;

impl Cpu {
    /// A back end with a thread for each core that the process may use.
    pub fn new() -> Result<Self> {
        Self::with_threads(std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// A back end that works on 1 to 1,024 threads: the one that calls an op, and others of its own. Those poll for
    /// 0.2 ms after an op, and then sleep. Calls from several threads have them in turn.
    pub fn with_threads(threads: usize) -> Result<Self> {
        require!("cpu", (1..=1024).contains(&threads), "threads is {threads}, expected 1 to 1024");
        let team = Team::new(threads).map_err(|error| Error::Device(format!("cannot start threads: {error}")))?;
        Ok(Self { pool: Pool::Own(team), level: Level::choose()? })
    }

    /// A back end that works in the caller's pool.
    pub fn with_pool(pool: Arc<ThreadPool>) -> Result<Self> {
        Ok(Self { pool: Pool::Lent(pool), level: Level::choose()? })
    }
}

impl Backend for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn device(&self) -> String {
        let threads = self.pool.threads();
        format!("{}, {threads} thread{}", self.level.name(), if threads == 1 { "" } else { "s" })
    }

    fn free_memory(&self) -> Option<usize> {
        None
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

// Each `run_` method hands the trait's safety contract on to the kernel that it calls.
#[allow(unsafe_op_in_unsafe_fn)]
impl Kernels for Cpu {
    type Memory = Memory;
    type Graph = ();

    fn allocate(&self, bytes: usize) -> Result<(Memory, usize)> {
        Memory::zeros(bytes)
    }

    fn adopt(&self, host: HostBytes, bytes: usize) -> Result<(Memory, usize)> {
        Memory::adopt(host, bytes)
    }

    fn pack(&self, tensors: Tensors) -> Result<(Memory, usize)> {
        let (memory, address) = Memory::weights(packed::bytes(tensors.shape))?;
        // SAFETY: the memory is new, zeroed and that long.
        unsafe { packed::pack(&self.pool, tensors, address) };
        Ok((memory, address))
    }

    fn packed_bytes(shape: [usize; 3]) -> usize {
        packed::bytes(shape)
    }

    fn scratch_bytes(&self, need: Need) -> usize {
        let threads = self.pool.threads();
        match need {
            Need::Attention { tokens, q_heads, .. } => attention::scratch_bytes(threads, tokens, q_heads),
            Need::Product { rows, inputs } => product::scratch_bytes(rows, inputs),
            Need::Moe { slots, hidden, intermediate } => moe::scratch_bytes(slots, hidden, intermediate),
            Need::Softmax { .. } => softmax::scratch_bytes(threads),
            Need::TopK { .. } => 0,
        }
    }

    unsafe fn fill_zeros(&self, address: usize, bytes: usize) -> Result<()> {
        slice_at_mut::<u8>(address, bytes).fill(0);
        Ok(())
    }

    unsafe fn write_bytes(&self, from: &[u8], to: usize) -> Result<()> {
        if !from.is_empty() {
            slice_at_mut(to, from.len()).copy_from_slice(from);
        }
        Ok(())
    }

    unsafe fn read_bytes(&self, from: usize, to: &mut [u8]) -> Result<()> {
        self.copy_bytes(from, to.as_mut_ptr().expose_provenance(), to.len())
    }

    unsafe fn copy_bytes(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { self.write_bytes(slice_at(from, bytes), to) }
    }

    unsafe fn run_step(&self, _: &mut Option<()>, step: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        self.pool.enter(step)
    }

    unsafe fn run_attention(&self, plan: &AttentionPlan, scratch: Scratch) -> Result<()> {
        attention::run(self, plan, scratch);
        Ok(())
    }

    unsafe fn run_merge(&self, plan: &MergePlan) -> Result<()> {
        merge::run(self, plan);
        Ok(())
    }

    unsafe fn run_cache_write(&self, plan: &CacheWritePlan) -> Result<()> {
        cache::run(self, plan);
        Ok(())
    }

    unsafe fn run_product(&self, plan: &ProductPlan, ids: Option<RawView>, mut scratch: Scratch) -> Result<()> {
        let groups = Groups::new(plan, ids, &mut scratch);
        product::run(self, plan, &groups, &mut scratch);
        Ok(())
    }

    unsafe fn run_moe(&self, plan: &MoePlan, scratch: Scratch) -> Result<()> {
        moe::run(self, plan, scratch)
    }

    unsafe fn run_softmax(&self, plan: &SoftmaxPlan, scratch: &mut Scratch) -> Result<()> {
        softmax::run(self, plan, scratch);
        Ok(())
    }

    unsafe fn run_top_k(&self, plan: &TopKPlan) -> Result<()> {
        top_k::run(self, plan);
        Ok(())
    }

    unsafe fn run_sample(&self, plan: &SamplePlan) -> Result<()> {
        sample::run(self, plan);
        Ok(())
    }

    unsafe fn run_rows(&self, plan: &RowsPlan) -> Result<()> {
        rows::run(self, plan);
        Ok(())
    }
}
