//! Results go to standard output, and everything else to standard error. Neither panics if it has been closed.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use anyhow::Result;
use serde::Serialize;
use tokwren::Backend;

/// Prints a line on standard error.
macro_rules! note {
    ($($message:tt)+) => {{
        use std::io::Write;
        writeln!(std::io::stderr(), $($message)+).ok();
    }};
}
pub(crate) use note;

/// Standard output's reader has gone.
#[derive(Debug)]
pub struct Closed;

impl Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}

pub fn print(text: impl Display) -> Result<()> {
    let mut out = io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Closed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string(value)? + "\n")
}

/// An error and its causes, as one line.
pub fn one_line(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().map(str::trim).collect::<Vec<_>>().join(" ")
}

pub fn report(error: &anyhow::Error) {
    note!("error: {}", one_line(error));
}

pub fn describe(backend: &impl Backend) -> String {
    format!("{} ({})", backend.name(), backend.device())
}
