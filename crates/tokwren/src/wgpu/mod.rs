//! The wgpu back end.
//!
//! | Folder | Holds |
//! |---|---|
//! | `runtime` | The device and its memory, and how a kernel is described, compiled, launched and replayed |
//! | `attention` | Attention, the merging of its outputs, and cache writes |
//! | `delta_rule` | The delta rule, with its convolution and its norm |
//! | `product` | Dense and expert products, the decoders of their weights, and the expert layer |
//! | `logits` | Softmax, top-k and sampling |
//! | `rows` | Embedding and RMS norm |
//!
//! An op's launcher is a pure function from a plan and the device's limits to the kernels that compute it. It lies
//! beside their WGSL.

mod attention;
mod delta_rule;
mod logits;
mod product;
mod rows;
mod runtime;
mod sources;

use self::{
    product::{decoders, experts, multiply},
    runtime::{Allocation, Gpu, Runtime, STAGED_BYTES, Step, WIDEST, WORD},
};
use crate::{
    Backend, Buffer, DType, Need, Result,
    backend::{HostBytes, Kernels, bytes_of_rows, sized},
    download::Landing,
    error::require,
    formats::{Blocks, Format, Shape},
    instance::Instance,
    layout::RawView,
    ops::plans::*,
    workspace::Scratch,
};

/// Runs ops on a Metal or Vulkan device, through [wgpu](https://docs.rs/wgpu/31) 31.
///
/// Each op is submitted to the queue as it is called, and a replayed step is one submission. One that may take over a
/// tenth of a second is cut into several, and then the call waits for the device, to time them. If the device abandons
/// a submission, every later read and [`Backend::synchronize`] is an [`Error::Device`](crate::Error::Device).
///
/// A tensor must fit in one of the device's storage bindings, which hold 2 GiB at most; weights and embedding tables
/// need only fit in one buffer. Anything larger is an [`Error::DeviceLimit`](crate::Error::DeviceLimit).
pub struct Wgpu {
    runtime: Runtime,
    instance: Instance,
}

impl Wgpu {
    /// A back end on the fastest GPU.
    pub fn new() -> Result<Self> {
        Self::on(runtime::open_hardware()?)
    }

    /// Like [`Self::new`], but without a GPU it takes a software adapter such as lavapipe, which is only fit for tests.
    pub fn allowing_software() -> Result<Self> {
        Self::on(runtime::open_any()?)
    }

    /// A back end that works on the caller's device and queue.
    ///
    /// Request the device with its adapter's limits, since wgpu's defaults are too low, and with `Features::SUBGROUP`
    /// where the adapter has it, which is much faster. Prompts are much faster again with `SHADER_F16` and
    /// `EXPERIMENTAL_COOPERATIVE_MATRIX`. On NVIDIA's GPUs they are faster still with [`Self::new`], which opens a
    /// queue that cannot draw.
    pub fn from_device(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        Self::on(Gpu::new(device, queue)?)
    }

    /// A row-major array over the start of one of the device's buffers, which the caller may go on using.
    ///
    /// The buffer needs the usage `STORAGE` and a size that is a multiple of 32. [`Backend::read`] also needs
    /// `COPY_SRC`, and [`Backend::write`] needs `COPY_DST`.
    ///
    /// A buffer may be imported more than once. An op that would write through one import what it also reads or writes
    /// through another is an [`Error::Invalid`](crate::Error::Invalid).
    pub fn import(&self, buffer: &wgpu::Buffer, dtype: DType, shape: &[usize]) -> Result<Buffer<Self>> {
        const OP: &str = "import";
        let raw = RawView::contiguous(0, dtype, shape)?;
        let size = buffer.size() as usize;
        let usage = buffer.usage();
        require!(OP, usage.contains(wgpu::BufferUsages::STORAGE), "the buffer has {usage:?}, expected STORAGE");
        require!(OP, size.is_multiple_of(WIDEST), "the buffer has {size} bytes, expected a multiple of {WIDEST}");
        require!(OP, raw.bytes() <= size, "the buffer has {size} bytes, but shape {shape:?} needs {}", raw.bytes());
        Ok(Buffer::over(self.runtime.buffers.register(buffer.clone()), raw))
    }

    fn on(gpu: Gpu) -> Result<Self> {
        Ok(Self { runtime: Runtime::new(gpu)?, instance: Instance::fresh() })
    }
}

impl Backend for Wgpu {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn device(&self) -> String {
        let info = self.runtime.gpu().device.adapter_info();
        format!("{} through {:?}", info.name, info.backend)
    }

    fn free_memory(&self) -> Option<usize> {
        runtime::free_bytes(&self.runtime.gpu().device)
    }

    fn synchronize(&self) -> Result<()> {
        self.runtime.synchronize()
    }
}

impl Kernels for Wgpu {
    type Memory = Allocation;
    type Graph = Step;

    fn instance(&self) -> Instance {
        self.instance
    }

    fn allocate(&self, bytes: usize) -> Result<(Allocation, usize)> {
        self.runtime.allocate(bytes)
    }

    fn adopt(&self, host: HostBytes, bytes: usize) -> Result<(Allocation, usize)> {
        let contents = sized(&host, bytes)?;
        let (memory, address) = self.allocate(bytes)?;
        self.runtime.upload(contents, address)?;
        self.synchronize()?;
        Ok((memory, address))
    }

    /// A piece at a time, since the host's memory may be the device's too.
    fn gather(&self, rows: &[&[u8]]) -> Result<(Allocation, usize)> {
        let (memory, address) = self.allocate(bytes_of_rows(rows))?;
        let row_bytes = rows.first().map_or(1, |row| row.len());
        // So that every piece starts at a word.
        let rows_per_piece = (STAGED_BYTES / row_bytes / WORD).max(1) * WORD;
        for (index, piece) in rows.chunks(rows_per_piece).enumerate() {
            self.runtime.upload(&piece.concat(), address + index * rows_per_piece * row_bytes)?;
            self.synchronize()?;
        }
        Ok((memory, address))
    }

    fn pack(&self, blocks: Blocks) -> Result<(Allocation, usize)> {
        let (memory, address) = self.allocate(decoders::packed_bytes(blocks.format(), blocks.shape()))?;
        decoders::pack(blocks, |offset, piece| {
            self.runtime.upload(piece, address + offset)?;
            self.synchronize()
        })?;
        Ok((memory, address))
    }

    fn packed_bytes(format: Format, shape: Shape) -> usize {
        decoders::packed_bytes(format, shape)
    }

    fn scratch_bytes(&self, need: Need) -> usize {
        let device = &self.runtime.device;
        match need {
            Need::Attention { tokens, q_heads, head_dim } => {
                attention::scratch_bytes(device, tokens, q_heads, head_dim)
            }
            Need::LatentAttention { tokens, heads, latent } => attention::scratch_bytes(device, tokens, heads, latent),
            Need::DeltaRule { tokens, columns } => DeltaRulePlan::scratch_bytes(tokens, columns),
            Need::Product { rows, inputs } => multiply::scratch_bytes(device, rows, &[inputs]),
            Need::Moe { slots, hidden, intermediate } => experts::scratch_bytes(device, slots, hidden, intermediate),
            Need::Softmax { .. } => logits::softmax::scratch_bytes(device),
            Need::TopK { .. } => 0,
            Need::AdjustedSample { rows, columns } => AdjustPlan::scratch_bytes(rows, columns),
        }
    }

    fn landing(&self, bytes: usize) -> Result<Option<Box<dyn Landing>>> {
        Ok(Some(Box::new(self.runtime.staging(bytes)?)))
    }

    unsafe fn fill_zeros(&self, address: usize, bytes: usize) -> Result<()> {
        self.runtime.upload(&vec![0; bytes], address)
    }

    unsafe fn write_bytes(&self, from: &[u8], to: usize) -> Result<()> {
        self.runtime.upload(from, to)
    }

    unsafe fn read_bytes(&self, from: usize, to: &mut [u8]) -> Result<()> {
        self.runtime.read(from, to)
    }

    unsafe fn copy_bytes(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        self.runtime.copy(from, to, bytes)
    }

    unsafe fn run_step(&self, graph: &mut Option<Step>, step: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let recorded = match graph {
            Some(recorded) => recorded,
            None => graph.insert(self.runtime.record(step)?),
        };
        self.runtime.replay(recorded)
    }

    unsafe fn run_attention(&self, plan: &AttentionPlan, mut scratch: Scratch) -> Result<()> {
        self.runtime.launch(attention::kernels(&self.runtime.device, plan, &mut scratch)?)
    }

    unsafe fn run_merge(&self, plan: &MergePlan) -> Result<()> {
        self.runtime.launch(vec![attention::merge::kernel(plan)])
    }

    unsafe fn run_cache_write(&self, plan: &CacheWritePlan) -> Result<()> {
        self.runtime.launch(vec![attention::write_cache::kernel(plan)])
    }

    unsafe fn run_delta_rule(&self, plan: &DeltaRulePlan, mut scratch: Scratch) -> Result<()> {
        self.runtime.launch(delta_rule::kernels(&plan.stages(&mut scratch)?))
    }

    unsafe fn run_product(&self, plan: &ProductPlan, ids: Option<RawView>, mut scratch: Scratch) -> Result<()> {
        self.runtime.launch(multiply::kernels(&self.runtime.device, &[*plan], ids, &mut scratch)?)
    }

    /// The two are one launch, so that both are checked before either runs.
    unsafe fn run_product_into_cache(
        &self,
        plan: &ProductPlan,
        write: &CacheWritePlan,
        mut scratch: Scratch,
    ) -> Result<()> {
        self.runtime.launch(product::into_cache::kernels(&self.runtime.device, plan, write, &mut scratch)?)
    }

    unsafe fn run_moe(&self, plan: &MoePlan, mut scratch: Scratch) -> Result<()> {
        self.runtime.launch(experts::kernels(&self.runtime.device, plan, &mut scratch)?)
    }

    unsafe fn run_softmax(&self, plan: &SoftmaxPlan, scratch: &mut Scratch) -> Result<()> {
        self.runtime.launch(logits::softmax::kernels(&self.runtime.device, plan, scratch)?)
    }

    unsafe fn run_top_k(&self, plan: &TopKPlan) -> Result<()> {
        self.runtime.launch(vec![logits::top_k::kernel(&self.runtime.device, plan)])
    }

    unsafe fn run_adjust(&self, plan: &AdjustPlan) -> Result<()> {
        self.runtime.launch(vec![logits::adjust::kernel(plan)])
    }

    unsafe fn run_sample(&self, plan: &SamplePlan) -> Result<()> {
        self.runtime.launch(vec![logits::sample::kernel(&self.runtime.device, plan)])
    }

    unsafe fn run_unpack(&self, plan: &UnpackPlan) -> Result<()> {
        self.runtime.launch(rows::unpack::kernels(&self.runtime.device, plan)?)
    }

    unsafe fn run_rows(&self, plan: &RowsPlan) -> Result<()> {
        self.runtime.launch(rows::kernels(&self.runtime.device, plan))
    }
}
