//! Benchmarks. docs/performance.md has the method, and the format of a file of cases.

mod bandwidth;
mod kernels;
mod model;
mod timing;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use tokwren::Backend;

/// The cases that are built in, as JSON.
pub const CASES: &str = include_str!("cases.json");

const FAMILIES: [&str; 10] =
    ["attention", "moe", "dense", "pack", "softmax", "softmax_topk", "sample", "step", "prompt", "bandwidth"];

/// One case of one family.
pub struct Case {
    family: &'static str,
    name: String,
    fields: Value,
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

/// What a family measures.
#[derive(Default)]
struct Measured {
    us: f64,
    bytes: usize,
    tokens: Option<usize>,
    experts_touched: Option<f64>,
}

impl Case {
    /// The cases in `json` that are of one of `families` and have one of `names`. An empty list allows all.
    pub fn select(json: &str, families: &[String], names: &[String]) -> Result<Vec<Self>> {
        let mut all: serde_json::Map<String, Value> =
            serde_json::from_str(json).context("the cases are not a JSON object")?;
        if let Some(unknown) = families.iter().chain(all.keys()).find(|family| !FAMILIES.contains(&family.as_str())) {
            bail!("there is no benchmark family {unknown:?}; there are {}", FAMILIES.join(", "));
        }
        let mut cases = Vec::new();
        for family in
            FAMILIES.into_iter().filter(|family| families.is_empty() || families.iter().any(|wanted| wanted == family))
        {
            let listed: Option<Vec<Value>> =
                serde_json::from_value(all.remove(family).unwrap_or_default()).context(family)?;
            for fields in listed.unwrap_or_default() {
                let name =
                    fields["name"].as_str().with_context(|| format!("a case of {family} has no name"))?.to_owned();
                cases.extend((names.is_empty() || names.contains(&name)).then_some(Self { family, name, fields }));
            }
        }
        if let Some(missing) = names.iter().find(|name| cases.iter().all(|case| &case.name != *name)) {
            bail!("there is no case {missing:?} in the chosen families");
        }
        ensure!(!cases.is_empty(), "there are no cases in the chosen families");
        Ok(cases)
    }

    /// Checks the case against its reference, and then times it.
    pub fn time<B: Backend>(&self, backend: &mut B) -> Result<Timing> {
        let fields = self.fields.clone();
        let measured = match self.family {
            "attention" => kernels::attention(backend, fields),
            "moe" => kernels::moe(backend, fields),
            "dense" => kernels::dense(backend, fields),
            "pack" => kernels::pack(backend, fields),
            "softmax" => kernels::softmax(backend, fields),
            "softmax_topk" => kernels::top_k(backend, fields),
            "sample" => kernels::sample(backend, fields),
            "bandwidth" => bandwidth::host(fields),
            "step" => model::step(backend, fields),
            _ => model::prompt(backend, fields),
        };
        let Measured { us, bytes, tokens, experts_touched } =
            measured.with_context(|| format!("{} {}", self.family, self.name))?;
        Ok(Timing {
            family: self.family,
            case: self.name.clone(),
            backend: backend.name(),
            device: backend.device(),
            us: (us * 100.0).round() / 100.0,
            bytes,
            tokens_per_s: tokens.map(|tokens| (tokens as f64 * 1e7 / us).round() / 10.0),
            experts_touched,
        })
    }
}
