//! The CUDA back end.
//!
//! `runtime` compiles and launches kernels, and `primitives/` holds the CUDA headers that they all share. The other
//! folders hold the ops. There, `x.rs` is the host's side of `x.cu` or `x.cuh`: it chooses a configuration, as a pure
//! function of shapes and the device, and gives the constants and arguments that the CUDA file declares.

mod attention;
mod delta_rule;
mod logits;
mod product;
mod rows;
mod runtime;

use self::runtime::{Allocation, Graph, Runtime, Stream};
use crate::{
    Backend, Need, Result,
    backend::{HostBytes, Kernels, bytes_of_rows, sized},
    download::Landing,
    formats::{Blocks, Format, Shape},
    instance::{Instance, Owner},
    layout::RawView,
    ops::plans::*,
    workspace::Scratch,
};

/// Runs ops on one stream of an NVIDIA GPU with compute capability 8.0 or later.
///
/// The driver and NVRTC are loaded at run time, so a program that has this back end also runs where they are missing.
/// Kernels are compiled on first use and cached on disk. Ops are queued, and their errors may surface at a later call.
///
/// A back end refuses the buffers, weights and workspaces of any other, since nothing orders the two streams. Memory
/// that several are to share must be the caller's own, through [`View::from_raw`](crate::View::from_raw).
pub struct Cuda {
    runtime: Runtime,
}

impl Cuda {
    /// A back end with a stream of its own, on the device with this ordinal.
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { runtime: Runtime::on(Stream::create(ordinal)?)? })
    }

    /// A back end that works on the caller's stream. The default stream, 0, cannot be recorded by [`Backend::replay`].
    ///
    /// # Safety
    /// `stream` must be a `CUstream` of the device's primary context, which outlives the back end and its buffers.
    pub unsafe fn from_stream(ordinal: usize, stream: usize) -> Result<Self> {
        // SAFETY: as the caller promises.
        let stream = unsafe { Stream::borrow(ordinal, stream)? };
        Ok(Self { runtime: Runtime::on(stream)? })
    }

    /// A back end with no device, whose ops compile their kernels for an architecture and compute nothing.
    #[doc(hidden)]
    pub fn compile_only(arch: usize) -> Result<Self> {
        Ok(Self { runtime: Runtime::compile_only(arch)? })
    }

    /// How many kernels have been launched or recorded, or with no device, would have been.
    #[doc(hidden)]
    pub fn launches(&self) -> usize {
        self.runtime.launches()
    }

    /// The most blocks that a kernel's cluster may have.
    #[doc(hidden)]
    pub fn largest_cluster(&self) -> usize {
        self.runtime.device.largest_cluster
    }

    /// New memory, once `fill` has been given its address and has finished.
    fn filled(&self, bytes: usize, fill: impl FnOnce(usize) -> Result<()>) -> Result<(Option<Allocation>, usize)> {
        /// Without a device any aligned address will do, but for null, which marks an absent argument.
        const STAND_IN_ADDRESS: usize = 1 << 20;
        let memory = self.runtime.on_stream(|stream| Allocation::new(stream, bytes).map(Some))?;
        let address = memory.as_ref().map_or(STAND_IN_ADDRESS, Allocation::address);
        fill(address)?;
        self.synchronize()?;
        Ok((memory, address))
    }
}

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device(&self) -> String {
        self.runtime.device_name.clone()
    }

    fn free_memory(&self) -> Option<usize> {
        self.runtime.stream()?.free_memory().ok()
    }

    fn synchronize(&self) -> Result<()> {
        self.runtime.on_stream(|stream| stream.synchronize())
    }

    unsafe fn understudy(&self) -> Option<Self> {
        Some(Self { runtime: self.runtime.understudy() })
    }

    fn rehearsed_kernels(&self) -> usize {
        self.runtime.ahead().map_or(0, |ahead| ahead.variants())
    }

    fn await_rehearsed_kernels(&self) {
        if let Some(ahead) = self.runtime.ahead() {
            ahead.wait_if_brief();
        }
    }
}

// Each unsafe method hands the trait's safety contract on to the launcher or driver call that it makes.
#[allow(unsafe_op_in_unsafe_fn)]
impl Kernels for Cuda {
    type Memory = Option<Allocation>;
    type Graph = Graph;

    fn instance(&self) -> Instance {
        self.runtime.instance
    }

    fn memory_owner(&self) -> Owner {
        self.runtime.owner()
    }

    fn allocate(&self, bytes: usize) -> Result<(Self::Memory, usize)> {
        // SAFETY: the memory is new, and that long.
        self.filled(bytes, |address| unsafe { self.fill_zeros(address, bytes) })
    }

    fn adopt(&self, host: HostBytes, bytes: usize) -> Result<(Self::Memory, usize)> {
        self.gather(&[sized(&host, bytes)?])
    }

    fn gather(&self, rows: &[&[u8]]) -> Result<(Self::Memory, usize)> {
        // SAFETY: the memory is new, and as long as the rows are together.
        self.filled(bytes_of_rows(rows), |address| unsafe { self.runtime.upload(rows, address) })
    }

    fn pack(&self, blocks: Blocks) -> Result<(Self::Memory, usize)> {
        self.filled(product::decoders::bytes_of(blocks), |address| {
            // SAFETY: the memory is new, and the pieces lie within its packed size.
            product::decoders::pack(blocks, |offset, piece| unsafe { self.runtime.upload(&[piece], address + offset) })
        })
    }

    fn packed_bytes(format: Format, shape: Shape) -> usize {
        product::decoders::packed_bytes(format, shape)
    }

    fn scratch_bytes(&self, need: Need) -> usize {
        match need {
            Need::Attention { head_dim: dim, .. } | Need::LatentAttention { latent: dim, .. } => {
                attention::scratch_bytes(&self.runtime.device, dim)
            }
            Need::DeltaRule { tokens, columns } => DeltaRulePlan::scratch_bytes(tokens, columns),
            Need::Product { rows, inputs } => product::scratch_bytes(&self.runtime.device, rows, inputs),
            Need::Moe { slots, hidden, intermediate } => product::moe::scratch_bytes(slots, hidden, intermediate),
            Need::Softmax { elements } => logits::softmax::scratch_bytes(elements),
            Need::TopK { .. } => 0,
            Need::AdjustedSample { rows, columns } => AdjustPlan::scratch_bytes(rows, columns),
        }
    }

    fn landing(&self, bytes: usize) -> Result<Option<Box<dyn Landing>>> {
        self.runtime.landing(bytes)
    }

    unsafe fn fill_zeros(&self, address: usize, bytes: usize) -> Result<()> {
        self.runtime.on_stream(|stream| stream.fill_zeros(address, bytes))
    }

    unsafe fn write_bytes(&self, from: &[u8], to: usize) -> Result<()> {
        self.runtime.on_stream(|stream| stream.write(from, to))
    }

    unsafe fn read_bytes(&self, from: usize, to: &mut [u8]) -> Result<()> {
        self.runtime.on_stream(|stream| stream.read(from, to))
    }

    unsafe fn copy_bytes(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.runtime.on_stream(|stream| stream.copy(from, to, bytes))
    }

    unsafe fn run_step(&self, graph: &mut Option<Graph>, step: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let Some(stream) = self.runtime.stream() else { return step() };
        match graph {
            Some(graph) => graph.launch(),
            None => graph.insert(Graph::capture(stream, step)?).launch(),
        }
    }

    unsafe fn run_attention(&self, plan: &AttentionPlan, scratch: Scratch) -> Result<()> {
        self.runtime.admit(plan.names.op).attention(plan)?;
        attention::run(&self.runtime, plan, scratch)
    }

    unsafe fn run_merge(&self, plan: &MergePlan) -> Result<()> {
        self.runtime.admit("merge_attention").merge(plan)?;
        attention::merge::run(&self.runtime, plan)
    }

    unsafe fn run_cache_write(&self, plan: &CacheWritePlan) -> Result<()> {
        self.runtime.admit("write_cache").cache_write(plan)?;
        attention::write_cache::run(&self.runtime, plan)
    }

    unsafe fn run_delta_rule(&self, plan: &DeltaRulePlan, mut scratch: Scratch) -> Result<()> {
        let stages = plan.stages(&mut scratch)?;
        self.runtime.admit("delta_rule").delta_rule(&stages)?;
        delta_rule::run(&self.runtime, &stages)
    }

    unsafe fn run_product(&self, plan: &ProductPlan, ids: Option<RawView>, scratch: Scratch) -> Result<()> {
        self.runtime.admit("product").product(plan)?;
        let Some(ids) = ids else { return product::run_dense(&self.runtime, plan, scratch) };
        self.runtime.admit("product").view("ids", &ids)?;
        product::run_experts(&self.runtime, plan, ids, scratch)
    }

    unsafe fn run_product_into_cache(
        &self,
        plan: &ProductPlan,
        write: &CacheWritePlan,
        scratch: Scratch,
    ) -> Result<()> {
        self.runtime.admit("product").product(plan)?;
        self.runtime.admit("product").cache_write(write)?;
        product::run_into_cache(&self.runtime, plan, write, scratch)
    }

    unsafe fn run_moe(&self, plan: &MoePlan, scratch: Scratch) -> Result<()> {
        product::moe::run(&self.runtime, plan, scratch)
    }

    unsafe fn run_softmax(&self, plan: &SoftmaxPlan, scratch: &mut Scratch) -> Result<()> {
        self.runtime.admit("softmax").softmax(plan)?;
        logits::softmax::run(&self.runtime, plan, scratch)
    }

    unsafe fn run_top_k(&self, plan: &TopKPlan) -> Result<()> {
        self.runtime.admit("top_k").top_k(plan)?;
        logits::top_k::run(&self.runtime, plan)
    }

    unsafe fn run_adjust(&self, plan: &AdjustPlan) -> Result<()> {
        self.runtime.admit("sample").adjust(plan)?;
        logits::adjust::run(&self.runtime, plan)
    }

    unsafe fn run_sample(&self, plan: &SamplePlan) -> Result<()> {
        self.runtime.admit("sample").sample(plan)?;
        logits::sample::run(&self.runtime, plan)
    }

    unsafe fn run_unpack(&self, plan: &UnpackPlan) -> Result<()> {
        self.runtime.admit("embedding").unpack(plan)?;
        product::unpack::run(&self.runtime, plan)
    }

    unsafe fn run_rows(&self, plan: &RowsPlan) -> Result<()> {
        let op = if plan.ids.is_some() { "embedding" } else { "rms_norm" };
        self.runtime.admit(op).rows(plan)?;
        rows::run(&self.runtime, plan)
    }
}
