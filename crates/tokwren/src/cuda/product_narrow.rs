//! Configures the dense product kernel for few rows.

use super::{
    device::Device,
    driver::Grid,
    launch::{Constants, constants},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Narrow {
    block_rows: usize,
    grid: Grid,
}

impl Narrow {
    /// `None` unless tiles of rows would leave most SMs idle, and a row has work for a block.
    pub fn choose(device: &Device, [tokens, rows, columns]: [usize; 3]) -> Option<Self> {
        let block_rows = if tokens * rows <= 2 * device.sms { 2 } else { 8 };
        let grid = Grid { blocks: [tokens, rows.div_ceil(block_rows)], ..Grid::new(0, 32 * columns.div_ceil(256)) };
        let few = rows <= device.tuned("narrow.rows", 2 * device.sms) && tokens * rows <= 32 * device.sms;
        (few && (512..=8192).contains(&columns)).then_some(Self { block_rows, grid })
    }

    pub fn launch(&self) -> (Constants, Grid) {
        (constants!(ROWS: self.block_rows, THREADS: self.grid.threads), self.grid)
    }
}
