//! Embedding and RMS norm.

use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    array::{Array, FLOATS, pick},
    problems::{Arrays, rows::Rows},
    suite::Suite,
};

fn random(rng: &mut Rng, second: &'static str) -> Rows {
    let (rows, width, [x, gain, out]) =
        (rng.usize(1..40), pick(rng, &[1, 63, 576, 2880, 5000]), [(); 3].map(|()| pick(rng, &FLOATS)));
    let (array, scale) = match second {
        "ids" => (Array::from_fn(DType::I32, &[rng.usize(1..30)], |_| rng.i32(-2..rows as i32 + 2).into()), 12.0),
        _ => (Array::normal(rng, gain, &[width], 1.0), 1.0),
    };
    Rows { inputs: Arrays::from([("x", Array::normal(rng, x, &[rows, width], 300.0)), (second, array)]), out, scale }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    suite.random("embedding", 6, |rng| random(rng, "ids"));
    suite.random("rms_norm", 8, |rng| random(rng, "gain"));
}
