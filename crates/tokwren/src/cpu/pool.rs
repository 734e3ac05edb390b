//! Dividing an op's tasks among threads. Each worker has a contiguous share, so it reads memory in order and seldom
//! meets another. One that has finished its share goes on to what is left of the others'.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rayon::ThreadPool;

use super::team::{Job, Team};

pub(super) enum Pool {
    Own(Team),
    Lent(Arc<ThreadPool>),
}

/// Past this many workers, several have one share.
const SHARES: usize = 64;

/// How many tasks of a share have been taken.
#[repr(align(128))]
struct Taken(AtomicUsize);

/// Calls `job` once for each of `workers`, in parallel as far as threads are free. Unlike a scope, it never allocates.
fn fork(workers: Range<usize>, job: Job) {
    if workers.len() == 1 {
        return job(workers.start);
    }
    let middle = workers.start + workers.len() / 2;
    rayon::join(|| fork(workers.start..middle, job), || fork(middle..workers.end, job));
}

impl Pool {
    pub fn threads(&self) -> usize {
        match self {
            Self::Own(team) => team.threads(),
            Self::Lent(pool) => pool.current_num_threads(),
        }
    }

    /// Runs a series of ops. Entering a lent pool once spares each of them a hand-over from the calling thread.
    pub fn enter<T: Send>(&self, ops: impl FnOnce() -> T + Send) -> T {
        match self {
            Self::Own(_) => ops(),
            Self::Lent(pool) => pool.install(ops),
        }
    }

    /// Has idle helpers read ahead in `matrix`. A lent pool's idle threads are not ours to use.
    pub fn read_ahead(&self, matrix: &Range<usize>) {
        if let Self::Own(team) = self {
            team.coming.show(matrix);
        }
    }

    /// Calls `run(worker, tasks)` with ranges that cover `0..count` once, `grain` tasks at a time. `worker` is below
    /// [`Self::threads`], and no two calls have the same one at the same time.
    ///
    /// Work of no more than one grain stays on the calling thread.
    pub fn for_ranges(&self, count: usize, grain: usize, run: &(dyn Fn(usize, Range<usize>) + Sync)) {
        let grain = grain.max(1);
        let grains = count.div_ceil(grain);
        let workers = self.threads().min(grains);
        if workers <= 1 {
            return run(0, 0..count);
        }
        let (shares, taken) = (workers.min(SHARES), [const { Taken(AtomicUsize::new(0)) }; SHARES]);
        let job = |worker: usize| {
            for share in (worker..worker + shares).map(|share| share % shares) {
                let (first, end, taken) = (grains * share / shares, grains * (share + 1) / shares, &taken[share].0);
                // Looking first leaves a finished share's cache line where it is.
                while first + taken.load(Relaxed) < end
                    && let next = first + taken.fetch_add(1, Relaxed)
                    && next < end
                {
                    run(worker, next * grain..count.min((next + 1) * grain));
                }
            }
        };
        match self {
            Self::Own(team) => team.run(workers, &job),
            Self::Lent(pool) => pool.install(|| fork(0..workers, &job)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_is_dealt_once_even_to_callers_that_overlap() {
        let lent = Arc::new(rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap());
        let own = |threads| Pool::Own(Team::new(threads).unwrap());
        for pool in [own(1), own(3), own(SHARES + 3), Pool::Lent(lent)] {
            let call = || {
                for (count, grain) in (0..300).step_by(7).flat_map(|count| [(count, 0), (count, 5)]) {
                    let counters = |len| (0..len).map(|_| AtomicUsize::new(0)).collect::<Vec<_>>();
                    let (runs, inside) = (counters(count), counters(pool.threads()));
                    pool.for_ranges(count, grain, &|worker, tasks| {
                        assert_eq!(inside[worker].fetch_add(1, Relaxed), 0);
                        tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed));
                        inside[worker].fetch_sub(1, Relaxed);
                    });
                    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
                }
            };
            std::thread::scope(|scope| {
                scope.spawn(call);
                call();
            });
        }
    }
}
