//! Launches `matrix.wgsl` or `plain.wgsl`, in which a tile of a sequence's queries shares each read of its keys. For
//! `decode.wgsl`, a tile is the query heads of one token.

use super::{call, shape::likely_seen};
use crate::{
    DType,
    ops::plans::AttentionPlan,
    wgpu::runtime::{
        Device, Kernel, Matrices, VALUES, WORD,
        matrices::{FRAGMENT, THREADS},
    },
};

/// A tile's keys are never split, so a sequence needs this many queries for its tiles to keep a GPU busy.
const LEAST_QUERIES: usize = 128;
const LEAST_QUERIES_ON_MATRICES: usize = 64;

/// About how many times as long a tile takes over a key as the heads of one token do.
const KEY_WORK: usize = 32;

/// On matrices a thread has eight of a step's scores.
const MATRIX_KEYS: usize = 2 * FRAGMENT;
const MATRIX_ROWS: usize = THREADS * VALUES / MATRIX_KEYS;
/// Longer lines do not fit in workgroup memory beside the weights and the panel.
const MOST_MATRIX_DIM: usize = 256;

/// The tile of one token is as low as can be.
pub const DECODE_ROWS: usize = FRAGMENT;
pub const DECODE_KEYS: usize = 4 * FRAGMENT;
pub const DECODE_THREADS: usize = DECODE_ROWS * DECODE_KEYS / VALUES;
/// Then eight threads share a key, and each of their loads takes a whole cache line.
const DECODE_TEAM_LINES: usize = 4;
/// What a thread holds of longer keys and values takes too many registers.
pub const MOST_DECODE_DIM: usize = 128;

/// A workgroup is the least that a submission can be cut to, and without matrices the GPU may be slow.
const PLAIN_THREADS: usize = 128;
/// Each has at most this many dimensions of a row.
const PLAIN_OWN_DIMS: usize = 32;
const MOST_PLAIN_KEYS: usize = 16;
/// What a step's keys and values may take of workgroup memory, as f32.
const PLAIN_BYTES: usize = 24 << 10;

#[derive(Clone, Copy)]
pub struct Tiles {
    /// The fewest queries of a sequence that goes in tiles.
    pub least_queries: usize,
    matrices: Option<Matrices>,
}

impl Tiles {
    /// `None` if no sequence is likely to have enough queries.
    pub fn choose(device: &Device, plan: &AttentionPlan) -> Option<Self> {
        let matrices = device.matrices.filter(|_| suits_matrices(plan));
        let least = if matrices.is_some() { LEAST_QUERIES_ON_MATRICES } else { LEAST_QUERIES };
        let least_queries = device.tuned("attention.least_tiled", least).max(1);
        (plan.max_queries >= least_queries).then_some(Self { least_queries, matrices })
    }

    pub fn kernel(self, plan: &AttentionPlan) -> Kernel {
        let kernel = match self.matrices {
            Some(matrices) => on_matrices(plan, matrices),
            None => plain(plan),
        };
        let kernel = call::declare_attending(kernel, plan, Some(self.least_queries));
        kernel.depth(likely_seen(plan) * KEY_WORK)
    }
}

pub fn suits_matrices(plan: &AttentionPlan) -> bool {
    let has_short_lines = plan.dim.max(plan.v_dim) <= MOST_MATRIX_DIM;
    plan.q.dtype != DType::F32 && plan.latent_queries.is_none() && has_short_lines
}

fn on_matrices(plan: &AttentionPlan, matrices: Matrices) -> Kernel {
    let size = Size { rows: MATRIX_ROWS, keys: MATRIX_KEYS, team_lines: 1 };
    declare_steps(size.kernel("attention/tiles/matrix", plan, THREADS), plan, matrices, size)
}

/// `decode.wgsl`, but for what it shares with `attend.wgsl`.
pub fn decode(plan: &AttentionPlan, matrices: Matrices, workgroups: usize) -> Kernel {
    let size = Size { rows: DECODE_ROWS, keys: DECODE_KEYS, team_lines: DECODE_TEAM_LINES };
    let kernel = size.declare(Kernel::new("attention/tiles/decode", workgroups, DECODE_THREADS), plan);
    declare_steps(kernel, plan, matrices.for_threads(DECODE_THREADS), size)
}

fn declare_steps(kernel: Kernel, plan: &AttentionPlan, matrices: Matrices, size: Size) -> Kernel {
    let panel_fragments = size.rows / FRAGMENT * size.keys / FRAGMENT;
    let most_loads = size.loads(kernel.threads, plan.dim.max(plan.v_dim));
    matrices
        .declare(kernel)
        .constant("MOST_LOADS", most_loads)
        .constant("QUERY_FRAGMENTS", plan.dim.div_ceil(FRAGMENT))
        .constant("STEP_FRAGMENTS", size.keys / FRAGMENT)
        .constant("OWN_FRAGMENTS", panel_fragments / matrices.subgroups)
        .constant("VALUE_PANELS", plan.v_dim.div_ceil(size.keys))
}

fn plain(plan: &AttentionPlan) -> Kernel {
    let lanes = plan.dim.max(plan.v_dim).div_ceil(PLAIN_OWN_DIMS).next_power_of_two();
    let fitting_keys = PLAIN_BYTES / ((plan.dim + plan.v_dim) * WORD);
    let size =
        Size { rows: PLAIN_THREADS / lanes, keys: MOST_PLAIN_KEYS.min(1 << fitting_keys.ilog2()), team_lines: 1 };
    size.kernel("attention/tiles/plain", plan, PLAIN_THREADS)
        .constant("KEY_EIGHTS", plan.dim.div_ceil(lanes * VALUES))
        .constant("VALUE_EIGHTS", plan.v_dim.div_ceil(lanes * VALUES))
}

/// The rows of a tile, and the keys of a step.
#[derive(Clone, Copy)]
struct Size {
    rows: usize,
    keys: usize,
    /// The keys that a team loads.
    team_lines: usize,
}

impl Size {
    /// The eights that a thread loads of a line of `dim`.
    fn loads(self, threads: usize, dim: usize) -> usize {
        let lanes = threads * self.team_lines / self.keys;
        dim.div_ceil(lanes * VALUES)
    }

    /// As `first_tile_of` deals them out.
    fn tiles(self, plan: &AttentionPlan) -> usize {
        if plan.options.query_offsets.is_some() {
            return plan.tokens * plan.ratio / self.rows + plan.sequences;
        }
        plan.sequences * (plan.max_queries * plan.ratio).div_ceil(self.rows)
    }

    /// A kernel that includes `prompts.wgsl`.
    fn kernel(self, name: &'static str, plan: &AttentionPlan, threads: usize) -> Kernel {
        let tiles = self.tiles(plan);
        let kernel = Kernel::new(name, tiles * plan.kv_heads, threads);
        self.declare(kernel, plan).arg("tiles", tiles).arg("kv_heads", plan.kv_heads)
    }

    /// Declares what `tile.wgsl` takes.
    fn declare(self, kernel: Kernel, plan: &AttentionPlan) -> Kernel {
        let threads = kernel.threads;
        kernel
            .constant("TILE_ROWS", self.rows)
            .constant("TILE_KEYS", self.keys)
            .constant("TEAM_LINES", self.team_lines)
            .constant("KEY_LOADS", self.loads(threads, plan.dim))
            .constant("VALUE_LOADS", self.loads(threads, plan.v_dim))
    }
}
