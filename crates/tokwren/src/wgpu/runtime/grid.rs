//! A kernel has one line of workgroups, which is folded into rows that a device can take.

use std::ops::Range;

use super::{device::Device, kernel::Kernel};
use crate::{Result, error::require};

/// A long dispatch is taken column by column. With several rows, each part has workgroups from all along the line, so
/// its time says what the next will take, though a prompt's first tokens see few keys and the last groups may be empty.
const LEAST_ROWS: usize = 4;

/// It may end with workgroups to spare, which do nothing.
#[derive(Clone, Copy)]
pub struct Grid {
    pub width: usize,
    pub height: usize,
}

impl Grid {
    pub fn fold(device: &Device, kernel: &Kernel) -> Result<Self> {
        let workgroups = kernel.workgroups;
        let most = device.grid_width.pow(2).min(i32::MAX as usize);
        require!(kernel.name, workgroups <= most, "the call needs {workgroups} workgroups, and the limit is {most}");
        let least_rows = LEAST_ROWS.min(workgroups).min(device.grid_width).max(1);
        let height = workgroups.div_ceil(device.grid_width).max(least_rows);
        Ok(Self { width: workgroups.div_ceil(height), height })
    }

    pub fn len(self) -> usize {
        self.width * self.height
    }

    /// Up to `most` of the workgroups that follow the first `done`, column by column. They are whole columns if they
    /// can be, or else some of one.
    pub fn area_after(self, done: usize, most: usize) -> Area {
        let column = done / self.height;
        let row = done % self.height;
        if row == 0 && most >= self.height {
            let end = self.width.min(column + most / self.height);
            return Area { columns: column..end, rows: 0..self.height };
        }
        let rows = most.min(self.height - row);
        Area { columns: column..column + 1, rows: row..row + rows }
    }

    /// The index of an area's first workgroup.
    pub fn first_of(self, area: &Area) -> usize {
        area.rows.start * self.width + area.columns.start
    }
}

/// A rectangle of a grid, which one dispatch can take.
pub struct Area {
    pub columns: Range<usize>,
    pub rows: Range<usize>,
}

impl Area {
    pub fn len(&self) -> usize {
        self.columns.len() * self.rows.len()
    }
}
