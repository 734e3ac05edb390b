//! Sampling. The reference computes the same noise, so it checks the very id that was drawn.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType, Need, Result, ops};

use super::{Arrays, Call, Problem, softmax, top_k::ranked};
use crate::{array::Array, compare};

#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default)]
pub struct Settings {
    pub temperature: f32,
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
}

impl Default for Settings {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 }
    }
}

impl Settings {
    /// The ids that are kept, with their log-probabilities before the cuts, if the cuts are looser by `slack`.
    pub fn kept(self, logits: &[f64], slack: f64) -> Vec<(usize, f64)> {
        let (ids, logs) = (ranked(logits), softmax::reference(logits, self.temperature.into()));
        if self.temperature <= 0.0 || !logs[ids[0]].is_finite() {
            return vec![(ids[0], 0.0)];
        }
        let k = if (1..ids.len() as i32).contains(&self.top_k) { self.top_k.min(1024) as usize } else { ids.len() };
        let top_p = if self.top_p < 1.0 { f64::from(self.top_p) + slack } else { f64::INFINITY };
        let (enough, mut mass) = (top_p * ids[..k].iter().map(|&id| logs[id].exp()).sum::<f64>(), 0.0);
        let kept = ids[..k].iter().take_while(|&&id| {
            let within = mass < enough && logs[id] - logs[ids[0]] >= f64::from(self.min_p).ln() - slack;
            mass += logs[id].exp();
            within || id == ids[0]
        });
        kept.map(|&id| (id, logs[id])).collect()
    }
}

fn gumbel(seed: u64, position: u32, id: u32) -> f64 {
    let stir = |x: u64, (shift, factor): (u32, u64)| (x ^ x >> shift).wrapping_mul(factor);
    let mix64 = |x| [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)].into_iter().fold(x, stir);
    let mix32 = |x: u32| {
        [(16, 0x7feb_352d), (15, 0x846c_a68b), (16, 1)].into_iter().fold(x, |x, step| stir(x.into(), step) as u32)
    };
    let stream = mix64(mix64(seed).wrapping_add((u64::from(position) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    let bits = mix32(mix32(id ^ stream as u32).wrapping_add((stream >> 32) as u32));
    -(-(-(f64::from(bits) + 0.5) / 2f64.powi(32)).ln_1p()).ln()
}

pub struct Sample {
    inputs: Arrays,
    /// One for all rows, which is passed by value, or one for each.
    settings: Vec<Settings>,
}

impl Sample {
    pub fn new(rng: &mut Rng, logits: Array, settings: Vec<Settings>) -> Self {
        let rows = [logits.shape[0]];
        let mut inputs = Arrays::from([
            ("logits", logits),
            // Few seeds and near positions, as in real use, which is the harder test of the noise.
            ("seeds", Array::from_fn(DType::U64, &rows, |row| (row % 7) as f64)),
            ("positions", Array::new(DType::I32, &rows, (7 * rng.u32(..1000)..).map(|row| f64::from(row / 7)))),
        ]);
        if settings.len() > 1 {
            let each = |dtype, field: fn(&Settings) -> f64| Array::new(dtype, &rows, settings.iter().map(field));
            inputs.insert("temperature", each(DType::F32, |settings| settings.temperature.into()));
            inputs.insert("top_k", each(DType::I32, |settings| settings.top_k.into()));
            inputs.insert("top_p", each(DType::F32, |settings| settings.top_p.into()));
            inputs.insert("min_p", each(DType::F32, |settings| settings.min_p.into()));
        }
        Self { inputs, settings }
    }
}

impl Problem for Sample {
    fn inputs(&self) -> &Arrays {
        &self.inputs
    }

    fn outputs(&self) -> Vec<Array> {
        vec![Array::poisoned(DType::I32, &self.inputs["seeds"].shape)]
    }

    fn need(&self) -> Option<Need> {
        Some(Need::TopK { rows: self.inputs["seeds"].len(), columns: self.inputs["logits"].width() })
    }

    fn run<B: Backend>(&self, Call { backend, inputs, mut outputs, workspace, .. }: Call<B>) -> Result<()> {
        let op = ops::Sample::new(inputs.get("logits"), inputs.get("seeds"), inputs.get("positions"), outputs.take());
        let op = match self.settings[..] {
            [all] => op.temperature(all.temperature).top_k(all.top_k).top_p(all.top_p).min_p(all.min_p),
            _ => op
                .temperature(inputs.get("temperature"))
                .top_k(inputs.get("top_k"))
                .top_p(inputs.get("top_p"))
                .min_p(inputs.get("min_p")),
        };
        backend.sample(op, workspace)
    }

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()> {
        // What f32 may move a cut or a score by.
        const SLACK: f64 = 1e-4;
        let logits = &self.inputs["logits"];
        compare::sampled(outputs[0].len(), 60 * logits.width(), |row| {
            let (settings, values, drawn) =
                (self.settings[row % self.settings.len()], logits.row(row), outputs[0].int(row) as usize);
            let (seed, position) = (self.inputs["seeds"].int(row) as u64, self.inputs["positions"].int(row) as u32);
            let score = |&(id, log): &(usize, f64)| log + gumbel(seed, position, id as u32);
            let best = settings.kept(&values, -SLACK).iter().map(score).fold(f64::MIN, f64::max);
            let actual = settings.kept(&values, SLACK).iter().find(|kept| kept.0 == drawn).map(score);
            ensure!(
                actual.is_some_and(|score| score >= best - SLACK),
                "row {row} drew id {drawn} with score {actual:?}, and the best is {best}"
            );
            Ok(())
        })
    }
}
