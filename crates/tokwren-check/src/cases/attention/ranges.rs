//! Prompts whose bf16 inputs lie outside f16's range, which a back end may compute in.

use fastrand::Rng;
use tokwren::Backend;

use super::spelled_out::with_scores;
use crate::{
    problems::attention::{Attention, Sequence, Shape},
    suite::Suite,
};

/// It is beside another sequence, since a GPU may decode a lone prompt that is so short.
fn prompt(rng: &mut Rng) -> Attention {
    let shape = Shape::new(&[Sequence { length: 330, queries: 130 }, Sequence { length: 5, queries: 1 }]);
    Attention { lse: true, ..Attention::new(rng, &shape) }
}

/// Multiplies each head of an input by what `factor` gives for its number.
fn scaled(problem: Attention, input: &'static str, factor: impl Fn(usize) -> f64) -> Attention {
    let array = &problem.inputs[input];
    let array = array.map(|index, value| value * factor(index / array.width()));
    problem.with(input, array)
}

/// The scores stay as they were.
fn all_scaled(rng: &mut Rng, factor: f64) -> Attention {
    let problem = scaled(prompt(rng), "q", |_| 1.0 / factor);
    let problem = scaled(problem, "k", |_| factor);
    scaled(problem, "v", |_| factor)
}

/// Values from 1e-20 to 1e20, so that one with a tiny weight may make the result.
fn uneven_values(rng: &mut Rng) -> Attention {
    scaled(prompt(rng), "v", |head| 10f64.powi((head * 7 % 41) as i32 - 20))
}

/// A row's maximum rises by more than f16's range, again and again.
fn rising_scores(rng: &mut Rng) -> Attention {
    with_scores(prompt(rng), |key| key as f64 / 4.0)
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    suite.case("attention/range/huge-cache", |rng| all_scaled(rng, 1e25));
    suite.case("attention/range/tiny-cache", |rng| all_scaled(rng, 1e-25));
    suite.case("attention/range/uneven-values", uneven_values);
    suite.case("attention/range/rising-scores", rising_scores);
}
