//! How much goes into one submission. A system may end one that keeps the GPU from the display for long, so each is
//! sized from how long the last ones took. This file is the rule alone: it has no clock, and touches no device.
//!
//! - What is expected to fit is one submission, and nobody waits for it.
//! - Anything longer is cut. The host times each submission but a short last one, and sizes the next by it.
//! - A long wait for results casts doubt on all that ran untimed before it. Each such kind is timed at its next use.

use std::collections::{HashMap, HashSet};

use super::grid::{Area, Grid};

/// What a submission should take. One that takes several times as long is still safe.
const TARGET_SECONDS: f64 = 0.1;
/// A shorter time may be mostly that of submitting and waiting.
const BRIEF_SECONDS: f64 = 0.005;
/// The seconds for a unit of work of a kind that has not been timed, which suit a very slow GPU.
const FIRST_GUESS: f64 = 1e-6;
/// A kind is trusted with at most this many times more work after each timing.
const MOST_GROWTH: f64 = 4.0;
/// A part of a column says less, since it may have only the short workgroups.
const MOST_GROWTH_WITHIN_A_COLUMN: f64 = 2.0;

/// Dispatches that take about the same time for a unit of work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pipeline: usize,
    depth_bits: u32,
}

/// What a dispatch asks of the device. Its workgroups are taken column by column of its grid.
#[derive(Clone, Copy)]
pub struct Load {
    kind: Kind,
    grid: Grid,
    /// The units of work in a workgroup.
    depth: f64,
}

impl Load {
    pub fn new(pipeline: usize, grid: Grid, depth: usize) -> Self {
        let depth = depth.max(1);
        Self { kind: Kind { pipeline, depth_bits: depth.ilog2() }, grid, depth: depth as f64 }
    }
}

/// A place in a list of dispatches.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Position {
    dispatch: usize,
    /// The workgroups of that dispatch that have been taken.
    done: usize,
}

/// Some workgroups of one dispatch.
pub struct Part {
    pub dispatch: usize,
    pub area: Area,
}

/// What one submission takes.
#[derive(Default)]
pub struct Batch {
    pub parts: Vec<Part>,
    /// Where the next one starts, if there is more.
    pub rest: Option<Position>,
    /// Whether the host must run it alone, wait for it, and tell its time.
    pub is_timed: bool,
    /// Whether what was expected of it is a reason that the work is cut.
    made_a_cut: bool,
    has_part_of_a_column: bool,
    kinds: HashSet<Kind>,
    expected_seconds: f64,
}

/// What is known of a device's speed.
#[derive(Default)]
pub struct Pace {
    /// For a unit of work.
    seconds: HashMap<Kind, f64>,
    /// What has been submitted without timing since the host last waited.
    untimed: HashSet<Kind>,
    doubted: HashSet<Kind>,
}

impl Pace {
    /// The submission that starts at `from`. A dispatch is cut only if it is too long for one of its own.
    pub fn batch(&self, loads: &[Load], from: Position) -> Batch {
        let mut batch = Batch::default();
        for (dispatch, load) in loads.iter().enumerate().skip(from.dispatch) {
            let done = if dispatch == from.dispatch { from.done } else { 0 };
            let left = load.grid.len() - done;
            let workgroup_seconds = self.unit_seconds(load.kind) * load.depth;
            let fitting = ((TARGET_SECONDS - batch.expected_seconds) / workgroup_seconds) as usize;
            if fitting < left && !batch.parts.is_empty() {
                batch.rest = Some(Position { dispatch, done });
                break;
            }
            let area = load.grid.area_after(done, fitting.max(1));
            let taken = area.len();
            batch.has_part_of_a_column |= area.rows.len() < load.grid.height;
            batch.parts.push(Part { dispatch, area });
            batch.kinds.insert(load.kind);
            batch.expected_seconds += taken as f64 * workgroup_seconds;
            if taken < left {
                batch.rest = Some(Position { dispatch, done: done + taken });
                break;
            }
        }
        // Otherwise a last dispatch that is expected to fill a submission would be cut off from the others for ever.
        let is_long_remainder = from != Position::default() && batch.expected_seconds > TARGET_SECONDS / 2.0;
        batch.made_a_cut = batch.rest.is_some() || is_long_remainder;
        batch.is_timed = batch.made_a_cut || !batch.kinds.is_disjoint(&self.doubted);
        batch
    }

    /// Takes note of a batch that nobody waits for.
    pub fn submitted(&mut self, batch: &Batch) {
        self.untimed.extend(&batch.kinds);
    }

    /// Takes note of a batch that ran alone. Its time cannot be divided among its kinds, so all change alike.
    pub fn timed(&mut self, batch: &Batch, seconds: f64) {
        let factor = correction(batch, seconds);
        for &kind in &batch.kinds {
            self.seconds.insert(kind, self.unit_seconds(kind) * factor);
            self.doubted.remove(&kind);
        }
    }

    /// Takes note of a wait for batches that were not timed.
    pub fn waited(&mut self, seconds: f64) {
        if seconds > TARGET_SECONDS {
            self.doubted.extend(&self.untimed);
        }
        self.untimed.clear();
    }

    fn unit_seconds(&self, kind: Kind) -> f64 {
        self.seconds.get(&kind).copied().unwrap_or(FIRST_GUESS)
    }
}

/// What to multiply the expectations for a batch by, once it has taken `seconds`.
fn correction(batch: &Batch, seconds: f64) -> f64 {
    if batch.expected_seconds == 0.0 {
        return 1.0;
    }
    let ratio = seconds / batch.expected_seconds;
    if ratio > 1.0 && seconds > BRIEF_SECONDS {
        return ratio;
    }
    // Caution costs nothing while the work fits, so it is given up only where it made a cut.
    if ratio < 1.0 && batch.made_a_cut {
        let most_growth = if batch.has_part_of_a_column { MOST_GROWTH_WITHIN_A_COLUMN } else { MOST_GROWTH };
        return ratio.max(1.0 / most_growth);
    }
    1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds for a unit of work on two devices.
    const FAST: f64 = 3e-11;
    const SLOW: f64 = 4e-6;
    /// What submitting and waiting add to a timing.
    const OVERHEAD_SECONDS: f64 = 2e-4;

    struct Submission {
        seconds: f64,
        is_timed: bool,
    }

    fn load(pipeline: usize, width: usize, height: usize, depth: usize) -> Load {
        Load::new(pipeline, Grid { width, height }, depth)
    }

    /// Runs the loads on a device that takes `unit_seconds` for each, and then waits for their results.
    fn run(pace: &mut Pace, loads: &[Load], unit_seconds: impl Fn(usize) -> f64) -> Vec<Submission> {
        let mut submissions = Vec::new();
        let mut done = vec![0; loads.len()];
        let mut next = Some(Position::default());
        while let Some(from) = next {
            let batch = pace.batch(loads, from);
            let mut seconds = 0.0;
            for Part { dispatch, area } in &batch.parts {
                let load = loads[*dispatch];
                assert_eq!(area.columns.start * load.grid.height + area.rows.start, done[*dispatch]);
                done[*dispatch] += area.len();
                seconds += area.len() as f64 * load.depth * unit_seconds(*dispatch);
            }
            if batch.is_timed {
                pace.timed(&batch, seconds + OVERHEAD_SECONDS);
            } else {
                pace.submitted(&batch);
                pace.waited(seconds);
            }
            submissions.push(Submission { seconds, is_timed: batch.is_timed });
            next = batch.rest;
        }
        assert!(done.into_iter().eq(loads.iter().map(|load| load.grid.len())));
        submissions
    }

    fn longest(submissions: &[Submission]) -> f64 {
        submissions.iter().map(|submission| submission.seconds).fold(0.0, f64::max)
    }

    fn is_one_untimed(submissions: &[Submission]) -> bool {
        matches!(submissions, [Submission { is_timed: false, .. }])
    }

    /// Thirty layers of seven kernels.
    fn decode_step() -> Vec<Load> {
        (0..210).map(|dispatch| load(dispatch % 7, 32, 4, 4096)).collect()
    }

    #[test]
    fn small_work_is_one_untimed_submission_from_the_start() {
        let small = [load(0, 8, 4, 256), load(1, 0, 1, 0)];
        assert!(is_one_untimed(&run(&mut Pace::default(), &small, |_| FAST)));
        assert!(is_one_untimed(&run(&mut Pace::default(), &[], |_| FAST)));
    }

    #[test]
    fn a_decode_step_on_a_fast_device_becomes_one_untimed_submission() {
        let mut pace = Pace::default();
        for _ in 0..4 {
            run(&mut pace, &decode_step(), |_| FAST);
        }
        for _ in 0..100 {
            assert!(is_one_untimed(&run(&mut pace, &decode_step(), |_| FAST)));
            // The long wait for a prompt is no reason to doubt the step.
            pace.submitted(&pace.batch(&[load(9, 1, 1, 1)], Position::default()));
            pace.waited(10.0 * TARGET_SECONDS);
        }
    }

    #[test]
    fn a_long_dispatch_is_cut_to_the_target_after_one_timing() {
        let submissions = run(&mut Pace::default(), &[load(0, 1000, 4, 1024)], |_| SLOW);
        assert!(longest(&submissions[1..]) <= TARGET_SECONDS);
        let total: f64 = submissions.iter().map(|submission| submission.seconds).sum();
        assert!(total / submissions.len() as f64 > 0.8 * TARGET_SECONDS);
    }

    #[test]
    fn a_step_of_fast_and_slow_kernels_settles() {
        let unit_seconds = |dispatch| if dispatch % 7 == 3 { SLOW } else { FAST };
        let mut pace = Pace::default();
        run(&mut pace, &decode_step(), unit_seconds);
        assert!(longest(&run(&mut pace, &decode_step(), unit_seconds)) < 2.0 * TARGET_SECONDS);
    }

    #[test]
    fn work_that_grows_unseen_is_timed_after_the_long_wait_for_it() {
        let attention = [load(0, 100, 4, 128)];
        let mut pace = Pace::default();
        assert!(is_one_untimed(&run(&mut pace, &attention, |_| FAST)));
        assert!(is_one_untimed(&run(&mut pace, &attention, |_| SLOW)));
        assert!(run(&mut pace, &attention, |_| SLOW)[0].is_timed);
        assert!(longest(&run(&mut pace, &attention, |_| SLOW)) <= TARGET_SECONDS);
    }

    #[test]
    fn one_quick_timing_is_trusted_only_so_far() {
        let submissions = run(&mut Pace::default(), &[load(0, 10_000, 1, 1000)], |_| FAST);
        assert!(submissions[1].seconds < 1.1 * MOST_GROWTH * submissions[0].seconds);
    }

    #[test]
    fn a_last_dispatch_that_is_expected_to_fill_a_submission_is_not_cut_off_for_ever() {
        // The guess for the second, once it has shrunk enough to fit, leaves no room for the first.
        let loads = [load(0, 1000, 4, 40_000), load(1, 6144, 4, 256)];
        let mut pace = Pace::default();
        for _ in 0..4 {
            run(&mut pace, &loads, |_| FAST);
        }
        assert!(is_one_untimed(&run(&mut pace, &loads, |_| FAST)));
    }

    #[test]
    fn a_column_that_is_longer_than_the_target_is_cut() {
        let workgroup_seconds = 0.4 * TARGET_SECONDS;
        let depth = (workgroup_seconds / SLOW) as usize;
        let submissions = run(&mut Pace::default(), &[load(0, 9, 5, depth)], |_| SLOW);
        assert!(longest(&submissions[1..]) <= TARGET_SECONDS);
    }

    #[test]
    fn a_short_workgroup_at_the_end_of_a_column_does_not_vouch_for_a_whole_one() {
        let loads = [load(0, 2, 4, (0.9 * TARGET_SECONDS / FIRST_GUESS) as usize)];
        let mut pace = Pace::default();
        let last_of_column = pace.batch(&loads, Position { dispatch: 0, done: 3 });
        pace.timed(&last_of_column, 0.01 * TARGET_SECONDS);
        let next = pace.batch(&loads, last_of_column.rest.unwrap());
        assert_eq!(next.parts[0].area.len(), 2);
    }

    #[test]
    fn a_workgroup_that_is_longer_than_the_target_runs_alone() {
        let loads = [load(0, 3, 4, 1 << 20), load(1, 1, 1, 1)];
        assert_eq!(run(&mut Pace::default(), &loads, |_| SLOW).len(), 3 * 4 + 1);
    }
}
