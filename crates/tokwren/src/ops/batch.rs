//! Reduces any number of strided batch axes to the one that a kernel walks.

use crate::{MAX_RANK, Result, view::RawView};

/// An axis that `N` views share: its length, and its stride in each.
pub(super) type Axis<const N: usize> = (usize, [usize; N]);

/// The axes over which an op repeats, outermost first, merged wherever every view allows it.
pub(super) struct Batch<const N: usize> {
    axes: [Axis<N>; MAX_RANK],
    count: usize,
}

impl<const N: usize> Batch<N> {
    pub fn new(views: [&RawView; N], axes: impl Iterator<Item = usize>) -> Self {
        let mut batch = Self { axes: [(1, [0; N]); MAX_RANK], count: 0 };
        for axis in axes {
            let (size, strides) = (views[0].axis(axis).0, views.map(|view| view.strides[axis]));
            match batch.axes[..batch.count].last_mut() {
                _ if size == 1 => {}
                Some(outer) if outer.1 == strides.map(|stride| stride * size) => *outer = (outer.0 * size, strides),
                _ => {
                    batch.axes[batch.count] = (size, strides);
                    batch.count += 1;
                }
            }
        }
        batch
    }

    /// Removes the axis that is contiguous in every view, and returns its length: 1 if there is none.
    pub fn take_contiguous(&mut self) -> usize {
        let contiguous = self.axes.iter_mut().find(|(_, strides)| *strides == [1; N]);
        contiguous.map_or(1, |(size, _)| std::mem::replace(size, 1))
    }

    /// Calls `run` with the longest axis, once for each index of the others, with the views moved to that index.
    pub fn for_each(
        mut self,
        views: [&RawView; N],
        mut run: impl FnMut(Axis<N>, [RawView; N]) -> Result<()>,
    ) -> Result<()> {
        self.axes.sort_unstable_by_key(|&(size, _)| size);
        let [others @ .., longest] = self.axes;
        (0..others.iter().map(|&(size, _)| size).product()).try_for_each(|mut index: usize| {
            let mut moved = views.map(|view| *view);
            for (size, strides) in others {
                for (view, stride) in moved.iter_mut().zip(strides) {
                    view.address += index % size * stride * view.dtype.size();
                }
                index /= size;
            }
            run(longest, moved)
        })
    }
}
