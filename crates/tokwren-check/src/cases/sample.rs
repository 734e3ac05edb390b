//! Sampling.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType};

use super::top_k::random_logits;
use crate::{
    array::{Array, pick},
    placed::Layout,
    problems::{
        sample::{Sample, Settings},
        solve,
    },
    suite::Suite,
};

/// Pearson's test of many draws from one row against its exact distribution.
fn chi_squared<B: Backend>(backend: &B, rng: &mut Rng, settings: Settings) -> anyhow::Result<()> {
    const DRAWS: usize = 20_000;
    let logits = Array::normal(rng, DType::F32, &[40], 1.0);
    let kept = settings.kept(&logits.row(0), 0.0);
    let problem = Sample::new(rng, logits.reshaped(&[DRAWS, 40]), vec![settings]);
    let drawn = solve(backend, &problem, &[Layout::RowMajor], rng)?[0].row(0);

    let total = kept.iter().map(|kept| kept.1.exp()).sum::<f64>();
    let counts: Vec<_> = kept.iter().map(|kept| drawn.iter().filter(|&&id| id == kept.0 as f64).count()).collect();
    ensure!(
        counts.iter().sum::<usize>() == DRAWS && kept.len() > 1,
        "ids outside the {} that are kept were drawn",
        kept.len()
    );
    let expected = kept.iter().map(|kept| DRAWS as f64 * kept.1.exp() / total);
    let statistic =
        counts.iter().zip(expected).map(|(&count, expected)| (count as f64 - expected).powi(2) / expected).sum::<f64>();
    // The 99.9th percentile, by the cube-root approximation.
    let freedom = (kept.len() - 1) as f64;
    let limit = freedom * (1.0 - 2.0 / (9.0 * freedom) + 3.09 * (2.0 / (9.0 * freedom)).sqrt()).powi(3);
    ensure!(statistic < limit, "χ² is {statistic:.1} with {freedom} degrees of freedom, above {limit:.1}");
    Ok(())
}

fn random(rng: &mut Rng) -> Sample {
    let shape = [rng.usize(2..12), pick(rng, &[1, 50, 3000, 49_155])];
    let settings = |rng: &mut Rng| Settings {
        temperature: pick(rng, &[0.0, 0.3, 1.0, 1.0, 2.5]),
        top_k: pick(rng, &[0, 0, 0, -3, 1, 40, 1024, 2000, i32::MAX]),
        top_p: pick(rng, &[1.0, 1.0, 0.0, 0.05, 0.9]),
        min_p: pick(rng, &[0.0, 0.0, 0.02, 1.0]),
    };
    let (settings, logits) = ((0..shape[0]).map(|_| settings(rng)).collect(), random_logits(rng, &shape));
    Sample::new(rng, logits, settings)
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    let uncut = Settings::default();
    let cuts = [
        ("no-cut", uncut),
        ("temperature", Settings { temperature: 0.7, ..uncut }),
        ("top-k", Settings { top_k: 9, ..uncut }),
        ("top-p", Settings { top_p: 0.7, ..uncut }),
        ("min-p", Settings { min_p: 0.15, ..uncut }),
        ("every-cut", Settings { temperature: 1.5, top_k: 25, top_p: 0.9, min_p: 0.2 }),
    ];
    for (name, settings) in cuts {
        suite.custom(format!("sample/distribution-with-{name}"), move |backend, rng| {
            chi_squared(backend, rng, settings)
        });
        suite.case(format!("sample/vocabulary-with-{name}"), move |rng| {
            let logits = Array::normal(rng, DType::F32, &[3, 201_088], 3.0);
            Sample::new(rng, logits, vec![settings])
        });
    }
    suite.known(
        "sample/zero-temperature-is-the-first-arg-max",
        move |rng| {
            Sample::new(
                rng,
                Array::new(DType::BF16, &[2, 5000], [1.0, 7.0, 7.0, f64::NAN]),
                vec![Settings { temperature: 0.0, ..uncut }],
            )
        },
        |_| 1.0,
    );
    suite.random("sample", 12, random);
}
