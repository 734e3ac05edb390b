//! `bench`: times cases, and goes on past those that fail.

use anyhow::{Result, ensure};
use tokwren::Backend;
use tokwren_check::bench::{CASES, Case, Timing};

use crate::{
    arguments::Bench,
    files::read_text,
    output::{describe, note, print, print_json, report},
};

pub fn bench<B: Backend>(backend: &mut B, arguments: &Bench, json: bool) -> Result<()> {
    let file = arguments.cases.as_deref().map(read_text).transpose()?;
    let (cases, mut failed) =
        (Case::select(file.as_deref().unwrap_or(CASES), &arguments.families, &arguments.case)?, 0);
    note!("{}", describe(backend));
    for case in &cases {
        match case.time(backend) {
            Ok(timing) if json => print_json(&timing)?,
            Ok(Timing { family, case, us, bytes, tokens_per_s, .. }) => {
                let speed = tokens_per_s.map(|speed| format!(" {speed:>9.1} tokens/s")).unwrap_or_default();
                print(format!("{family:<13} {case:<20} {us:>12.2} µs {:>8.1} GB/s{speed}\n", bytes as f64 / us / 1e3))?;
            }
            Err(error) if cases.len() == 1 => return Err(error),
            Err(error) => {
                failed += 1;
                report(&error);
            }
        }
    }
    ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
    Ok(())
}
