//! Dividing an op's tasks among the threads of a rayon pool.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rayon::ThreadPool;

pub(super) struct Pool(pub Arc<ThreadPool>);

/// Calls `work` once for each of `workers`, in parallel as far as threads are free. Unlike a scope, it never allocates.
fn fork(workers: Range<usize>, work: &(dyn Fn(usize) + Sync)) {
    if workers.len() == 1 {
        return work(workers.start);
    }
    let middle = workers.start + workers.len() / 2;
    rayon::join(|| fork(workers.start..middle, work), || fork(middle..workers.end, work));
}

impl Pool {
    pub fn threads(&self) -> usize {
        self.0.current_num_threads()
    }

    /// Calls `run(worker, tasks)` with ranges that cover `0..count` once. `worker` is below [`Self::threads`], and no
    /// two calls have the same one at the same time.
    ///
    /// Ranges start long, so that memory is read in order, and shrink to `least`, so that threads finish together.
    /// Work of no more than `least` tasks stays on the calling thread.
    pub fn for_ranges(&self, count: usize, least: usize, run: &(dyn Fn(usize, Range<usize>) + Sync)) {
        self.deal(count, least, usize::MAX, run);
    }

    /// Calls `run` with each task, one at a time, for tasks that differ in cost.
    pub fn for_each(&self, count: usize, run: &(dyn Fn(usize) + Sync)) {
        self.deal(count, 1, 1, &|_, tasks| tasks.for_each(run));
    }

    fn deal(&self, count: usize, least: usize, most: usize, run: &(dyn Fn(usize, Range<usize>) + Sync)) {
        let least = least.max(1);
        let workers = self.threads().min(count.div_ceil(least));
        if workers <= 1 {
            return run(0, 0..count);
        }
        let next = AtomicUsize::new(0);
        let end = |start: usize| count.min(start + ((count - start) / (2 * workers)).clamp(least, most));
        let work = |worker| {
            while let Ok(start) = next.fetch_update(Relaxed, Relaxed, |start| (start < count).then(|| end(start))) {
                run(worker, start..end(start));
            }
        };
        self.0.install(|| fork(0..workers, &work));
    }
}
