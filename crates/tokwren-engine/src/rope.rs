//! The frequencies of rotary embeddings, and their tables. Angles are f64, so that they hold at long positions.

use std::f64::consts::TAU;

use serde::Deserialize;

use crate::{Error, Result, error::require};

/// A config's `rope_scaling` or `rope_parameters`.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Parameters {
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of dimensions.
    frequencies: Vec<f64>,
    /// What cos and sin are multiplied by.
    amplitude: f64,
}

impl Rope {
    pub fn new(parameters: &Parameters, theta: f64, head_dim: usize, max_context: usize) -> Result<Self> {
        let kind = parameters.rope_type.as_deref().or(parameters.r#type.as_deref()).unwrap_or("default");
        let need = |name, value: Option<f64>| {
            value.ok_or_else(|| Error::Checkpoint(format!("rope type {kind:?} needs {name}")))
        };
        let (theta, dim) = (parameters.rope_theta.unwrap_or(theta), head_dim as f64);
        let original = parameters.original_max_position_embeddings.unwrap_or(max_context as f64);
        let partial = parameters.partial_rotary_factor.unwrap_or(1.0);
        require!(Checkpoint, partial == 1.0, "a partial_rotary_factor of {partial} is not supported");
        let plain = |pair: usize| theta.powf(-2.0 * pair as f64 / dim);

        // Every type slows each frequency by `factor` to some degree, from 0 (not at all) to 1.
        let (mut amplitude, factor) =
            (1.0, if kind == "default" { Ok(1.0) } else { need("factor", parameters.factor) });
        let degree: Box<dyn Fn(usize) -> f64> = match kind {
            "default" | "linear" => Box::new(|_| 1.0),
            "llama3" => {
                let (low, high) = (
                    need("low_freq_factor", parameters.low_freq_factor)?,
                    need("high_freq_factor", parameters.high_freq_factor)?,
                );
                Box::new(move |pair| (high - original * plain(pair) / TAU) / (high - low))
            }
            "yarn" => {
                let growth = |mscale: f64| 0.1 * mscale * parameters.factor.unwrap_or(1.0).max(1.0).ln() + 1.0;
                amplitude =
                    parameters.attention_factor.unwrap_or(match (parameters.mscale, parameters.mscale_all_dim) {
                        (Some(mscale), Some(all)) if mscale != 0.0 && all != 0.0 => growth(mscale) / growth(all),
                        _ => growth(1.0),
                    });
                let pair_with = |turns: f64| dim * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
                let (mut low, mut high) =
                    (pair_with(parameters.beta_fast.unwrap_or(32.0)), pair_with(parameters.beta_slow.unwrap_or(1.0)));
                if parameters.truncate.unwrap_or(true) {
                    (low, high) = (low.floor(), high.ceil());
                }
                let (low, high) = (low.max(0.0), high.min(dim - 1.0));
                Box::new(move |pair| (pair as f64 - low) / if high == low { 0.001 } else { high - low })
            }
            _ => {
                return Err(Error::Checkpoint(format!(
                    "rope type {kind:?} is not supported; default, linear, llama3 and yarn are"
                )));
            }
        };
        let slowing = 1.0 - factor?.recip();
        let frequencies: Vec<_> =
            (0..head_dim / 2).map(|pair| plain(pair) * (1.0 - degree(pair).clamp(0.0, 1.0) * slowing)).collect();
        require!(
            Checkpoint,
            frequencies.iter().chain([&amplitude]).all(|x| x.is_finite()),
            "the rope parameters give no finite angles"
        );
        Ok(Self { frequencies, amplitude })
    }

    /// cos and sin, as `[positions, head_dim / 2]`.
    pub fn tables(&self, positions: usize) -> (Vec<f32>, Vec<f32>) {
        let angles = (0..positions)
            .flat_map(|position| self.frequencies.iter().map(move |frequency| position as f64 * frequency));
        angles
            .map(f64::sin_cos)
            .map(|(sin, cos)| ((cos * self.amplitude) as f32, (sin * self.amplitude) as f32))
            .unzip()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarn_keeps_its_range_unrounded_and_its_angles_exact() {
        let json =
            r#"{"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}"#;
        let rope = Rope::new(&serde_json::from_str(json).unwrap(), 150_000.0, 64, 131_072).unwrap();
        for pair in [8, 9, 17, 18] {
            let degree = ((pair as f64 - 8.0928) / (17.3980 - 8.0928)).clamp(0.0, 1.0);
            let expected = 150_000f64.powf(pair as f64 / -32.0) * (1.0 - degree + degree / 32.0);
            assert!((rope.frequencies[pair] / expected - 1.0).abs() < 1e-4, "pair {pair}");
        }
        let (cos, _) = rope.tables(131_072);
        assert_eq!(cos[131_071 * 32], (131_071f64.cos() * (0.1 * 32f64.ln() + 1.0)) as f32);
    }
}
