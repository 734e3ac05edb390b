//! Benchmarks. docs/performance.md has the method, and the format of a file of cases.

// A family reads a case's `fields`, and is a `benchmark`. Those of single ops leave the rest to `timing`.
mod benchmark;
mod families;
mod fields;
mod file;
mod timing;
mod warm_up;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use tokwren::Backend;

pub use self::families::FAMILIES;
use self::{benchmark::Measured, file::Fields, timing::WrongResult};
use crate::outcome::Outcome;

/// The cases that are built in, as JSON.
pub const CASES: &str = include_str!("cases.json");

/// One case of one family.
pub struct Case {
    family: &'static str,
    name: String,
    fields: Fields,
}

/// The time of one case.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The kind of work.
    pub family: &'static str,
    /// The case's name.
    pub case: String,
    /// The back end's name.
    pub backend: &'static str,
    /// The hardware.
    pub device: String,
    /// The median time of one call, in microseconds.
    pub us: f64,
    /// The least that a call must read and write.
    pub bytes: usize,
    /// For a model: the tokens of one call, over its time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_s: Option<f64>,
    /// For a decode step: the distinct experts that a layer touched, on average.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts_touched: Option<f64>,
}

/// Whether a list of what is wanted allows `name`. An empty one allows all.
fn allows(wanted: &[String], name: &str) -> bool {
    wanted.is_empty() || wanted.iter().any(|wanted| wanted == name)
}

fn round_to_decimals(value: f64, decimals: i32) -> f64 {
    let factor = 10f64.powi(decimals);
    (value * factor).round() / factor
}

impl Case {
    /// The cases in `json` that are of one of `families` and have one of `names`. An empty list allows all.
    ///
    /// A case's fields are read only when it is timed, so that a wrong one fails alone.
    pub fn select(json: &str, families: &[String], names: &[String]) -> Result<Vec<Self>> {
        let mut file = file::read(json)?;
        for family in families.iter().chain(file.keys()) {
            if !FAMILIES.contains(&family.as_str()) {
                bail!("there is no benchmark family {family:?}; there are {}", FAMILIES.join(", "));
            }
        }

        let mut cases = Vec::new();
        for &family in FAMILIES.iter().filter(|family| allows(families, family)) {
            for fields in file.remove(family).unwrap_or_default() {
                let name = fields.name().with_context(|| format!("a case of {family} has no name"))?;
                if allows(names, name) {
                    cases.push(Self { family, name: name.to_owned(), fields });
                }
            }
        }

        for name in names {
            ensure!(cases.iter().any(|case| case.name == *name), "there is no case {name:?} in the chosen families");
        }
        ensure!(!cases.is_empty(), "there are no cases in the chosen families");
        Ok(cases)
    }

    /// Checks the case against its reference, and then times it.
    ///
    /// A field that its family doesn't know is an error, and so is a value that it can't honour.
    pub fn time<B: Backend>(&self, backend: &mut B) -> Result<Timing> {
        let measured = self.measure(backend).with_context(|| format!("{} {}", self.family, self.name))?;
        let seconds = measured.us / 1e6;
        Ok(Timing {
            family: self.family,
            case: self.name.clone(),
            backend: backend.name(),
            device: backend.device(),
            us: round_to_decimals(measured.us, 2),
            bytes: measured.bytes,
            tokens_per_s: measured.tokens.map(|tokens| round_to_decimals(tokens as f64 / seconds, 1)),
            experts_touched: measured.experts_touched,
        })
    }

    /// As [`check_compiling`](crate::check_compiling), for a benchmark.
    #[doc(hidden)]
    pub fn compile<B: Backend>(&self, backend: &mut B, launches: fn(&B) -> usize) -> Outcome {
        let name = format!("{} {}", self.family, self.name);
        let benchmark = match families::read(self.family, &self.fields) {
            Ok(benchmark) => benchmark,
            Err(error) => return Outcome::of_compiling(&name, 0, Some(error)),
        };
        if !benchmark.launches_kernels() {
            return Outcome::without_kernels(&name);
        }
        let launches_before = launches(backend);
        let error = benchmark.measure(backend).err().filter(|error| !error.is::<WrongResult>());
        Outcome::of_compiling(&name, launches(backend) - launches_before, error)
    }

    fn measure<B: Backend>(&self, backend: &mut B) -> Result<Measured> {
        families::read(self.family, &self.fields)?.measure(backend)
    }
}

#[cfg(test)]
mod tests {
    use tokwren::Cpu;

    use super::*;

    #[test]
    fn every_built_in_case_is_valid() {
        for case in Case::select(CASES, &[], &[]).unwrap() {
            if let Err(error) = families::read::<Cpu>(case.family, &case.fields) {
                panic!("{} {}: {error:#}", case.family, case.name);
            }
        }
    }
}
