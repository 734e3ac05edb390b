//! `check` and `bench` without the hub or a tokenizer: quick to build, and small enough to copy to a GPU host.

use std::{ops::ControlFlow, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use tokwren::{Backend, Cpu, Cuda, Wgpu};
use tokwren_check::bench::{CASES, Case};

#[derive(Parser)]
struct Arguments {
    /// Runs on the CPU instead of CUDA.
    #[arg(long, global = true)]
    cpu: bool,
    /// Runs on wgpu instead of CUDA.
    #[arg(long, global = true, conflicts_with = "cpu")]
    wgpu: bool,
    /// Only compiles the CUDA kernels that the command would use, for a compute capability such as 90. It needs no GPU.
    #[arg(long, global = true, conflicts_with_all = ["cpu", "wgpu"])]
    compile_for: Option<usize>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs the conformance cases that match, and prints those that fail.
    Check {
        #[arg(default_value = "")]
        filter: String,
        /// How many back ends share the cases.
        #[arg(long, default_value_t = 1)]
        jobs: usize,
    },
    /// Prints a JSON line for each case, and goes on past those that fail.
    Bench {
        families: Vec<String>,
        #[arg(long)]
        cases: Option<PathBuf>,
        #[arg(long, value_delimiter = ',')]
        case: Vec<String>,
    },
}

/// Prints the errors that `count`, and tells whether there were none.
fn run<B: Backend>(open: impl Fn() -> tokwren::Result<B>, command: Command, counts: fn(&str) -> bool) -> Result<bool> {
    let (mut cases, mut failed) = (0, 0);
    let mut tally = |error: Option<String>| {
        cases += 1;
        if let Some(error) = error.filter(|error| counts(error)) {
            failed += 1;
            eprintln!("{error}");
        }
    };
    match command {
        Command::Check { filter, jobs } => {
            let backends = (0..jobs).map(|_| open()).collect::<Result<Vec<_>, _>>()?;
            tokwren_check::check(&backends, &filter, |outcome| {
                match outcome.error.map(|error| format!("{}: {error}", outcome.case)) {
                    Some(reason) if outcome.skipped => eprintln!("skipped {reason}"),
                    error => tally(error),
                }
                ControlFlow::Continue(())
            });
        }
        Command::Bench { families, cases, case } => {
            let (json, mut backend) = (cases.map_or(Ok(CASES.into()), std::fs::read_to_string)?, open()?);
            for case in Case::select(&json, &families, &case)? {
                let line = case.time(&mut backend).and_then(|timing| Ok(serde_json::to_string(&timing)?));
                tally(line.map(|line| println!("{line}")).err().map(|error| format!("{error:#}")));
            }
        }
    }
    eprintln!("{} passed, {failed} failed", cases - failed);
    Ok(cases > 0 && failed == 0)
}

fn main() -> Result<ExitCode> {
    let Arguments { cpu, wgpu, compile_for, command } = Arguments::parse();
    let passed = match compile_for {
        // Nothing is computed, so every result is wrong, and only the compiler's errors count.
        Some(arch) => run(|| Cuda::compile_only(arch), command, |error| error.contains("did not compile"))?,
        None if cpu => run(Cpu::new, command, |_| true)?,
        None if wgpu => run(Wgpu::allowing_software, command, |_| true)?,
        None => run(|| Cuda::new(0), command, |_| true)?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
