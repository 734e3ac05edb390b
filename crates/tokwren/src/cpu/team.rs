//! The back end's own threads. A token is some 200 parallel regions of tens of microseconds each, which is about what
//! waking a thread costs, so a thread that must wait polls for a moment before it sleeps.
//!
//! The calling thread offers its job at each helper's seat, and works on it too. It then takes back the offers that
//! were not taken up, so it never waits for a helper that is asleep or has lost its core before starting.

use std::{
    hint, io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::*, fence},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    read_ahead::{Coming, Reader},
    simd::prefetch_bytes,
};
use crate::lock::lock;

/// How long a thread polls before it starts to offer its core to others, and before it sleeps.
const SPIN: Duration = Duration::from_micros(50);
const PATIENCE: Duration = Duration::from_micros(200);

/// What each worker runs, given its number.
pub(super) type Job<'a> = &'a (dyn Fn(usize) + Sync);

// The states of a seat. Any other value is the address of a job on offer.
const BUSY: usize = 0;
const IDLE: usize = 1;
const PANICKED: usize = 2;
const DISMISSED: usize = 3;

/// Where one helper and the caller meet. Processors fetch cache lines in pairs, so each seat has a pair.
#[repr(align(128))]
struct Seat {
    state: AtomicUsize,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    changed: Condvar,
}

/// Puts `seats` in a state, and wakes whoever sleeps on them.
fn announce(seats: &[Seat], state: usize) {
    seats.iter().for_each(|seat| seat.state.store(state, Release));
    // Either a thread on its way to sleep sees the state, or this one sees the sleeper.
    fence(SeqCst);
    for seat in seats.iter().filter(|seat| seat.sleepers.load(Relaxed) > 0) {
        drop(lock(&seat.bed));
        seat.changed.notify_all();
    }
}

impl Seat {
    fn new() -> Self {
        Self { state: IDLE.into(), sleepers: 0.into(), bed: Mutex::new(()), changed: Condvar::new() }
    }

    /// Waits for a state that is `wanted`, and returns it. Meanwhile it prefetches what `ahead` names.
    fn wait(&self, wanted: fn(usize) -> bool, mut ahead: impl FnMut() -> Option<Range<usize>>) -> usize {
        let (poll, mut started) = (|| Some(self.state.load(SeqCst)).filter(|&state| wanted(state)), None);
        loop {
            if let Some(state) = poll() {
                return state;
            }
            if let Some(piece) = ahead() {
                prefetch_bytes(piece.start, piece.len());
                continue;
            }
            match started.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => hint::spin_loop(),
                waited if waited < PATIENCE => thread::yield_now(),
                _ => {
                    let bed = lock(&self.bed);
                    self.sleepers.fetch_add(1, SeqCst);
                    drop(self.changed.wait_while(bed, |()| poll().is_none()));
                    self.sleepers.fetch_sub(1, Relaxed);
                }
            }
        }
    }

    fn serve(&self, worker: usize, mut ahead: impl FnMut() -> Option<Range<usize>>) {
        loop {
            let offer = self.wait(|state| state >= DISMISSED, &mut ahead);
            if offer == DISMISSED {
                return;
            }
            if self.state.compare_exchange(offer, BUSY, Acquire, Relaxed).is_ok() {
                // SAFETY: the job was on offer just now, and its caller does not return while this seat is busy.
                let job = unsafe { *ptr::with_exposed_provenance::<Job>(offer) };
                let ended = catch_unwind(AssertUnwindSafe(|| job(worker)));
                announce(std::slice::from_ref(self), if ended.is_ok() { IDLE } else { PANICKED });
            }
        }
    }

    /// Takes back the offer, or waits for the helper that took it. Returns whether that helper panicked.
    fn recall(&self, offer: usize) -> bool {
        let untaken = self.state.load(Relaxed) == offer;
        let taken_back = untaken && self.state.compare_exchange(offer, IDLE, Relaxed, Relaxed).is_ok();
        !taken_back && self.wait(|state| state != BUSY, || None) == PANICKED
    }
}

pub(super) struct Team {
    seats: Arc<[Seat]>,
    /// What idle helpers read ahead.
    pub coming: Arc<Coming>,
    /// Callers have the helpers in turn.
    turn: Mutex<()>,
}

impl Team {
    /// A team of `threads`, of which one is whichever thread calls.
    pub fn new(threads: usize) -> io::Result<Self> {
        let seats = (1..threads).map(|_| Seat::new()).collect();
        let team = Self { seats, coming: Arc::default(), turn: Mutex::new(()) };
        for worker in 1..threads {
            let (seats, coming, mut reader) = (team.seats.clone(), team.coming.clone(), Reader::new(worker, threads));
            let serve = move || seats[worker - 1].serve(worker, || reader.next(&coming));
            thread::Builder::new().name(format!("tokwren-{worker}")).spawn(serve)?;
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        1 + self.seats.len()
    }

    /// Calls `job(0)` on this thread, and meanwhile `job(worker)` on those of the other `workers` that come in time.
    pub fn run(&self, workers: usize, job: Job) {
        let (_turn, seats, offer) =
            (lock(&self.turn), &self.seats[..workers - 1], (&raw const job).expose_provenance());
        announce(seats, offer);
        let ended = catch_unwind(AssertUnwindSafe(|| job(0)));
        let panics = seats.iter().filter(|seat| seat.recall(offer)).count();
        ended.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(panics == 0, "a kernel panicked on another thread");
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        announce(&self.seats, DISMISSED);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn sleepers_wake_on_both_sides() {
        let (team, all) = (Team::new(3).unwrap(), Barrier::new(3));
        for _ in 0..3 {
            let finished = AtomicUsize::new(0);
            thread::sleep(5 * PATIENCE);
            team.run(3, &|worker| {
                all.wait();
                thread::sleep(5 * PATIENCE * worker as u32);
                finished.fetch_add(1 << worker, Relaxed);
            });
            assert_eq!(finished.into_inner(), 0b111);
        }
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller_and_spares_the_team() {
        let (team, both) = (Team::new(2).unwrap(), Barrier::new(2));
        for culprit in [1, 0, 2] {
            let job = |worker| {
                both.wait();
                assert_ne!(worker, culprit);
            };
            assert_eq!(catch_unwind(AssertUnwindSafe(|| team.run(2, &job))).is_err(), culprit < 2);
        }
    }

    #[test]
    fn the_helpers_end_with_the_team() {
        let seats = Arc::downgrade(&Team::new(4).unwrap().seats);
        for _ in (0..60_000).take_while(|_| seats.strong_count() > 0) {
            thread::sleep(Duration::from_millis(1));
        }
        assert!(seats.upgrade().is_none());
    }
}
