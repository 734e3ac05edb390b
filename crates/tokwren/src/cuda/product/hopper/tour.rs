//! Chooses the size of a dense product's groups, and how workers share its units. `tour.cuh` follows the result.

use super::{INPUT_ROW_BYTES, Shape, UNIT_ROWS, WIDEST, cost};
use crate::cuda::{
    product::{call::Tour, tile::TILE_ROWS},
    runtime::Device,
};

/// One way to run a product.
#[derive(Clone, Copy, Debug)]
pub struct Division {
    pub group_size: usize,
    /// The blocks of a worker.
    pub cluster: usize,
    pub workers: usize,
    pub tour: Tour,
}

/// Two blocks share their inputs once those are a large part of what they read.
pub fn cluster_for(device: &Device, slots: usize) -> usize {
    const UNSHARED_SLOTS: usize = 64;
    let wanted = if slots > UNSHARED_SLOTS { 2 } else { 1 };
    device.tuned("hopper.cluster", wanted).min(device.largest_cluster).min(device.sms)
}

/// A dense product.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dense {
    pub shape: Shape,
    pub tokens: usize,
}

impl Dense {
    /// The cheapest, of every width of loop and every useful cut.
    pub fn divide(self, device: &Device) -> Division {
        let step = self.shape.width_step();
        let widest = self.shape.width(self.tokens).min(WIDEST);
        let widths = device.tuned("hopper.width", step)..=device.tuned("hopper.width", widest);
        let divisions = widths.step_by(step).flat_map(|width| self.divisions(device, width));
        let costed = divisions.map(|division| (cost::cycles(self, &division), division));
        let (_, cheapest) = costed.min_by_key(|&(cycles, _)| cycles).expect("there is a loop for any tokens");
        cheapest
    }

    pub fn stages(self) -> usize {
        self.shape.operands.column_tiles()
    }

    pub fn weight_bytes(self) -> usize {
        let operands = self.shape.operands;
        operands.row_tiles * self.stages() * operands.decoder.tile_bytes()
    }

    pub fn input_bytes(self) -> usize {
        self.tokens * self.stages() * INPUT_ROW_BYTES
    }

    /// For groups of up to `width`: with the last wave's units each in one or more equal parts, and in equal shares.
    fn divisions(self, device: &Device, width: usize) -> impl Iterator<Item = Division> {
        const MOST_PARTS: usize = 16;
        /// So many groups run together that a wave covers about as many tokens as rows.
        const BAND_TOKENS: usize = 2048;
        /// Workers with equal shares are at different columns, and so find in L2 only what stays there.
        const KEPT_BYTES: usize = 24 << 20;
        let cluster = cluster_for(device, self.tokens);
        let room = device.sms / cluster;
        let stages = self.stages();
        // Groups are equal, since bulk copies are slow past the last token.
        let groups = self.tokens.div_ceil(width);
        let group_size = self.tokens.div_ceil(groups).next_multiple_of(cluster);
        let units = groups * (self.shape.operands.row_tiles * TILE_ROWS).div_ceil(cluster * UNIT_ROWS);
        let lined_units = units % room;
        let with_shares = move |share: usize, span: usize| Division {
            group_size,
            cluster,
            workers: if units >= room { room } else { (lined_units * span).div_ceil(share) },
            tour: Tour {
                whole_units: (units - lined_units) as u32,
                lined_units: lined_units as u32,
                share: share as u32,
                span: span as u32,
                band: BAND_TOKENS.div_ceil(width) as u32,
                ..Tour::default()
            },
        };

        let most_parts = (room / lined_units.max(1)).min(MOST_PARTS);
        let parts =
            device.tuned("hopper.parts", 1).min(most_parts)..=device.tuned("hopper.parts", MOST_PARTS).min(most_parts);
        let in_parts = parts.map(move |parts| {
            let share = stages.div_ceil(parts);
            with_shares(share, stages.next_multiple_of(share))
        });
        let equal_share = (lined_units * stages).div_ceil(room).max(stages.div_ceil(MOST_PARTS));
        let reread_bytes = self.input_bytes() + if groups > 1 { self.weight_bytes() } else { 0 };
        let allows_shares = reread_bytes <= KEPT_BYTES && device.allows("hopper.shares");
        in_parts.chain(allows_shares.then(|| with_shares(equal_share, stages)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::product::operands::Operands;

    /// Walks the line as `DenseTour` does.
    fn assert_covers(Division { workers, tour, .. }: Division, stages: u32) {
        let mut covered = vec![0; tour.lined_units as usize];
        for worker in 0..workers as u32 {
            let mut position = worker * tour.share;
            let end = ((worker + 1) * tour.share).min(tour.lined_units * tour.span);
            while position < end {
                let unit = position / tour.span;
                let first = position % tour.span;
                assert!(first < stages && covered[unit as usize] == first, "{tour:?}");
                covered[unit as usize] += (end - position).min(stages - first);
                position = (unit + 1) * tour.span;
            }
        }
        assert!(covered.iter().all(|&count| count == stages), "{tour:?}");
    }

    #[test]
    fn workers_take_every_stage_of_every_unit_once() {
        let device = Device::typical(90);
        for operands in Operands::of_every_kind() {
            for tokens in [1, 17, 64, 300, 2048, 5000] {
                let dense = Dense { shape: Shape { operands, is_bulk: true }, tokens };
                for division in dense.divisions(&device, 96) {
                    let Division { group_size, cluster, workers, tour } = division;
                    let row_units = (operands.row_tiles * TILE_ROWS).div_ceil(cluster * UNIT_ROWS);
                    let units = (tour.whole_units + tour.lined_units) as usize;
                    assert_eq!(units, tokens.div_ceil(group_size) * row_units, "{division:?}");
                    assert!(workers * cluster <= device.sms && tour.share <= tour.span, "{division:?}");
                    assert_covers(division, dense.stages() as u32);
                }
            }
        }
    }
}
