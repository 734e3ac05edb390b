//! Configures the dense product kernel in which each block takes one patch. The top of `patches.cu` explains them.

use super::{Call, FIXED_BYTES, INPUT_ROW_BYTES, MOST_STAGES, WIDEST, inputs, patch_cost};
use crate::{
    Result,
    cuda::{
        product::{call::Patches, operands::Operands, tile::TILE_COLUMNS},
        runtime::{
            BoxSize, Device, Grid, Kernel, Launch, Matrices, Runtime, TensorMap, WARPGROUP_ROWS, WARPGROUP_THREADS,
            WithMaps, constants,
        },
    },
    layout::Axis,
    ops::plans::ProductPlan,
};

const KERNEL: Kernel = Kernel { name: "product_patches", file: "product/hopper/patches.cu" };

/// Two warpgroups multiply, and one copies.
const THREADS: usize = 3 * WARPGROUP_THREADS;
/// A patch's tokens are a multiple of this, so that stages stay aligned. Its sums are padded by as many rows.
const OCTET: usize = 8;
const ROW_STEP: usize = 16;
/// A thread has registers for the sums of so many, as two products. There is no loop between [`WIDEST`] and this.
const MOST_ROWS: usize = 288;
const LARGEST_CLUSTER: usize = 8;

/// The sizes of a dense product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub tokens: usize,
    pub rows: usize,
    pub column_tiles: usize,
}

impl Sizes {
    /// `None` unless the weights are operands that bulk copies can read.
    pub fn of(plan: &ProductPlan) -> Option<Self> {
        weights(plan)?;
        let column_tiles = plan.weights.columns.div_ceil(TILE_COLUMNS);
        Some(Self { tokens: plan.tokens(), rows: plan.weights.rows, column_tiles })
    }
}

fn weights(plan: &ProductPlan) -> Option<Matrices> {
    let view = plan.weights.plain()?;
    let rows = view.axis(1);
    let columns = plan.weights.columns;
    let matrices = Matrices { address: view.address, outer: Axis::ONE, inner: Axis::ONE, rows, columns };
    (view.dtype == Operands::of(plan).dtype && matrices.can_be_mapped()).then_some(matrices)
}

/// One way to cut a product into patches.
#[derive(Clone, Copy, Debug)]
pub struct Patching {
    /// Of a patch.
    pub tokens: usize,
    pub rows: usize,
    /// A cluster's blocks along the tokens, which share their weights.
    pub token_blocks: usize,
    /// Those along the rows, which share their inputs.
    pub row_blocks: usize,
    /// Those along the columns.
    pub splits: usize,
}

impl Patching {
    /// `None` if the card cannot hold all results at once.
    pub fn cheapest(device: &Device, sizes: Sizes) -> Option<Self> {
        Self::all(device, sizes).into_iter().min_by_key(|&way| patch_cost::cycles(device, sizes, way))
    }

    /// For each size of patch along the tokens and each shape of cluster, the two narrowest that can run at once.
    fn all(device: &Device, sizes: Sizes) -> Vec<Self> {
        let mut all = Vec::new();
        for most_tokens in [WARPGROUP_ROWS / 2, WARPGROUP_ROWS, 2 * WARPGROUP_ROWS] {
            for (token_blocks, row_blocks) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
                // Patches are equal, since bulk copies are slow past the last token.
                let token_patches = sizes.tokens.div_ceil(most_tokens).next_multiple_of(token_blocks);
                let tokens = sizes.tokens.div_ceil(token_patches).next_multiple_of(OCTET);
                for splits in [1, 2, 4, 8] {
                    let narrowest = Self { tokens, rows: ROW_STEP, token_blocks, row_blocks, splits };
                    all.extend(narrowest.widenings(device, sizes).take(2));
                }
            }
            if sizes.tokens <= most_tokens {
                break;
            }
        }
        all
    }

    /// The same with any rows that let all blocks run at once, from the fewest up.
    fn widenings(self, device: &Device, sizes: Sizes) -> impl Iterator<Item = Self> {
        let has_columns = self.splits <= sizes.column_tiles;
        let clusters = if has_columns { room_for_clusters(device, self.cluster()) } else { 0 };
        let row_patches = clusters / self.token_clusters(sizes) * self.row_blocks;
        let least_rows = if row_patches == 0 { usize::MAX } else { sizes.rows.div_ceil(row_patches) };
        // A bulk copy takes no more rows than a wgmma does, so the widest patch needs two blocks to fetch it.
        let widest = (self.token_blocks > 1).then_some(MOST_ROWS);
        let widths = (ROW_STEP..=WIDEST).step_by(ROW_STEP).chain(widest);
        let ways = widths.filter(move |&rows| rows >= least_rows).map(move |rows| Self { rows, ..self });
        ways.filter(|way| way.fits_shared_memory(device))
    }

    pub fn cluster(self) -> usize {
        self.token_blocks * self.row_blocks * self.splits
    }

    fn token_clusters(self, sizes: Sizes) -> usize {
        sizes.tokens.div_ceil(self.tokens * self.token_blocks)
    }

    fn row_clusters(self, sizes: Sizes) -> usize {
        sizes.rows.div_ceil(self.rows * self.row_blocks)
    }

    pub fn blocks(self, sizes: Sizes) -> usize {
        self.token_clusters(sizes) * self.row_clusters(sizes) * self.cluster()
    }

    /// A warpgroup reads and leaves all its 64 tokens, even if the patch has fewer.
    fn whole_tokens(self) -> usize {
        self.tokens.next_multiple_of(WARPGROUP_ROWS)
    }

    fn stage_bytes(self) -> usize {
        (self.tokens + self.rows) * INPUT_ROW_BYTES
    }

    fn ring_stages(self, device: &Device) -> usize {
        let overrun_bytes = (self.whole_tokens() - self.tokens) * INPUT_ROW_BYTES;
        (device.shared_bytes.saturating_sub(FIXED_BYTES + overrun_bytes) / self.stage_bytes()).min(MOST_STAGES)
    }

    fn fits_shared_memory(self, device: &Device) -> bool {
        const LEAST_STAGES: usize = 3;
        let sums_bytes = self.whole_tokens() * (self.rows + OCTET) * size_of::<f32>();
        self.ring_stages(device) >= LEAST_STAGES && FIXED_BYTES + sums_bytes <= device.shared_bytes
    }

    /// # Safety
    /// `shared` and `args` must be those of the validated plan that this was chosen for, whose activations the kernel
    /// reaches.
    pub unsafe fn run(self, runtime: &Runtime, call: Call) -> Result<()> {
        let Call { plan, shared, args, .. } = call;
        let device = &runtime.device;
        let (sizes, weights) = Sizes::of(plan).zip(weights(plan)).expect("patches were chosen for these weights");
        let maps = [
            TensorMap::new(runtime, &weights, BoxSize::rows(self.rows / self.token_blocks))?,
            TensorMap::new(runtime, &inputs(&plan.x), BoxSize::rows(self.tokens / self.row_blocks))?,
        ];
        let constants = constants! {
            ..shared,
            CLUSTER: LARGEST_CLUSTER,
            MOST_STAGES: MOST_STAGES,
            ROW_STEP: ROW_STEP,
            MOST_ROWS: MOST_ROWS,
            OUT_IN_FOURS: plan.out.vector_width() >= 4,
        };
        let token_clusters = self.token_clusters(sizes);
        let args = args.with_patches(Patches {
            tokens: self.tokens as u32,
            rows: self.rows as u32,
            row_bits: self.row_blocks.ilog2(),
            token_bits: self.token_blocks.ilog2(),
            split_bits: self.splits.ilog2(),
            ring_stages: self.ring_stages(device) as u32,
            read_once: (token_clusters == 1 && device.allows("read_once")).into(),
        });
        let grid = Grid {
            blocks_y: self.row_clusters(sizes),
            shared_bytes: device.shared_bytes,
            cluster: self.cluster(),
            ..Grid::new(token_clusters * self.cluster(), THREADS)
        };
        // SAFETY: as the caller promises, and the maps are those of the plan's views.
        unsafe { runtime.launch(Launch { kernel: &KERNEL, constants, grid }, &WithMaps { args, maps }) }
    }
}

/// How many clusters of so many blocks can run at once. Each stays within a group of SMs, and those differ in size, so
/// larger clusters than pairs reach only 120 of an H100's 132.
fn room_for_clusters(device: &Device, blocks: usize) -> usize {
    if blocks > device.largest_cluster.min(LARGEST_CLUSTER) {
        return 0;
    }
    let sms = if blocks <= 2 { device.sms } else { device.sms * 120 / 132 };
    sms / blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_runs_at_once_and_has_work_for_each_split() {
        let device = Device::typical(90);
        for tokens in [1, 17, 64, 65, 300, 1024, 5000] {
            for rows in [1, 130, 4096, 4608, 30_000] {
                for column_tiles in [1, 3, 224] {
                    let sizes = Sizes { tokens, rows, column_tiles };
                    for way in Patching::all(&device, sizes) {
                        assert!(way.blocks(sizes) <= device.sms && way.splits <= column_tiles, "{way:?}");
                        assert!(way.tokens <= 2 * WARPGROUP_ROWS && way.rows / way.token_blocks <= WIDEST, "{way:?}");
                    }
                }
            }
        }
    }

    #[test]
    fn too_many_results_have_no_patches() {
        let sizes = Sizes { tokens: 4096, rows: 4096, column_tiles: 64 };
        assert!(Patching::cheapest(&Device::typical(90), sizes).is_none());
    }
}
