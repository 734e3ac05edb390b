//! Runs the conformance cases that match its argument on the CPU. `.ci/neon` builds it for another architecture.

use std::ops::ControlFlow;

use tokwren::Cpu;

fn main() {
    let (filter, mut cases, mut failed) = (std::env::args().nth(1).unwrap_or_default(), 0, 0);
    let backends = [2, 3].map(|threads| Cpu::with_threads(threads).unwrap());
    tokwren_check::check(&backends, &filter, |outcome| {
        cases += 1;
        if !outcome.passed {
            failed += 1;
            eprintln!("{}: {}", outcome.case, outcome.error.unwrap_or_default());
        }
        ControlFlow::Continue(())
    });
    println!("NEON: {} passed, {failed} failed", cases - failed);
    assert!(cases > 0 && failed == 0);
}
