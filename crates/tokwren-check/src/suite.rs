//! Running the conformance cases.

use std::{ops::ControlFlow, sync::Mutex};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde::Serialize;
use tokwren::Backend;

use crate::{
    cases,
    placed::Layout,
    problems::{Problem, solve},
};

/// How one case ended.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The case's name, as `op/what it shows`.
    pub case: String,
    /// False only if the case failed.
    pub passed: bool,
    /// Why it failed, or why it was skipped.
    pub error: Option<String>,
    /// The case is past the device's memory or its limits.
    pub skipped: bool,
}

type Run<B> = Box<dyn FnOnce(&B, &mut Rng) -> Result<()> + Send>;

/// Named cases, each with a random generator seeded by its name.
pub(crate) struct Suite<B>(Vec<(String, Run<B>)>);

impl<B: Backend> Suite<B> {
    pub fn custom(&mut self, name: impl Into<String>, run: impl FnOnce(&B, &mut Rng) -> Result<()> + Send + 'static) {
        self.0.push((name.into(), Box::new(run)));
    }

    /// A problem against its reference, in row-major memory.
    pub fn case<P: Problem>(&mut self, name: impl Into<String>, make: impl FnOnce(&mut Rng) -> P + Send + 'static) {
        self.custom(name, |backend, rng| solve(backend, &make(rng), &[Layout::RowMajor], rng).map(drop));
    }

    /// The same, for a problem whose first output the contract spells out: `expected` of each flat index.
    pub fn known<P: Problem>(
        &mut self,
        name: impl Into<String>,
        make: impl FnOnce(&mut Rng) -> P + Send + 'static,
        expected: impl Fn(usize) -> f64 + Send + 'static,
    ) {
        self.custom(name, move |backend, rng| {
            let out = &solve(backend, &make(rng), &[Layout::RowMajor], rng)?[0];
            (0..out.len()).try_for_each(|index| {
                let (actual, wanted) = (out.get(index), expected(index));
                ensure!(
                    crate::compare::near(actual, wanted, 4e-3 * wanted.abs()),
                    "element {index} is {actual}, expected {wanted}"
                );
                Ok(())
            })
        });
    }

    /// `count` random problems, in random layouts.
    pub fn random<P: Problem + 'static>(&mut self, op: &str, count: usize, make: fn(&mut Rng) -> P) {
        for seed in 0..count {
            self.custom(format!("{op}/random-{seed}"), move |backend, rng| {
                // Mostly aligned throughout, since one unaligned argument takes a call off its fast path.
                let layouts = &Layout::RANDOM[..if seed % 4 == 3 { 4 } else { 3 }];
                solve(backend, &make(rng), layouts, rng).map(drop)
            });
        }
    }
}

fn matches(filter: &str, name: &str) -> bool {
    let (unwanted, wanted): (Vec<_>, Vec<_>) = filter.split(',').partition(|part| part.starts_with('!'));
    (wanted.is_empty() || wanted.iter().any(|part| name.contains(part)))
        && !unwanted.iter().any(|part| name.contains(&part[1..]))
}

/// Runs the cases whose names contain any of the comma-separated parts of `filter`, but none of those marked with a
/// leading `!`. It reports each as it ends, until `report` breaks.
///
/// Each of `backends` gets a thread, which is how compiling kernels is spread over the cores.
pub fn check<B: Backend>(backends: &[B], filter: &str, report: impl FnMut(Outcome) -> ControlFlow<()> + Send) {
    let mut suite = Suite(Vec::new());
    cases::add_all(&mut suite);
    let wanted = suite.0.into_iter().filter(|(name, _)| matches(filter, name));
    let (wanted, report) = (Mutex::new(wanted), Mutex::new(report));
    let next = || wanted.lock().ok()?.next();
    std::thread::scope(|scope| {
        for backend in backends {
            scope.spawn(|| {
                while let Some((case, run)) = next() {
                    let seed = case.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
                    let error = run(backend, &mut Rng::with_seed(seed)).err();
                    let skipped = matches!(
                        error.as_ref().and_then(|error| error.downcast_ref()),
                        Some(tokwren::Error::OutOfMemory { .. } | tokwren::Error::DeviceLimit { .. })
                    );
                    let outcome = Outcome {
                        case,
                        passed: error.is_none() || skipped,
                        error: error.map(|error| format!("{error:#}")),
                        skipped,
                    };
                    if !report.lock().is_ok_and(|mut report| report(outcome).is_continue()) {
                        break;
                    }
                }
            });
        }
    });
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_filter_takes_any_of_its_parts_but_for_those_that_it_excludes() {
        let chosen = |filter| ["moe/small", "moe/large", "top_k/large"].map(|name| matches(filter, name));
        assert_eq!(chosen(""), [true; 3]);
        assert_eq!(chosen("small,top_k/"), [true, false, true]);
        assert_eq!(chosen("moe/,!large"), [true, false, false]);
        assert_eq!(chosen("!moe/large"), [true, false, true]);
    }
}
