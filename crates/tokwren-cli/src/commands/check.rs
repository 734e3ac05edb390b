//! `check`: the conformance suite.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use tokwren::Backend;

use crate::output::{describe, note, print, print_json};

pub fn check<B: Backend>(backends: &[B], filter: &str, json: bool) -> Result<()> {
    let (mut passed, mut failed, mut skipped, mut printed) = (0, 0, 0, Ok(()));
    tokwren_check::check(backends, filter, |outcome| {
        let (count, verdict) = match (outcome.passed, outcome.skipped) {
            (false, _) => (&mut failed, "FAILED"),
            (true, true) => (&mut skipped, "skipped"),
            (true, false) => (&mut passed, "ok"),
        };
        *count += 1;
        let reason = outcome.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        printed = if json { print_json(&outcome) } else { print(format!("{verdict:<8}{}{reason}\n", outcome.case)) };
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    printed?;
    ensure!(passed + failed + skipped > 0, "no case's name contains {filter:?}");
    note!("{}: {passed} passed, {failed} failed, {skipped} skipped", describe(&backends[0]));
    ensure!(failed == 0, "the conformance suite failed");
    Ok(())
}
