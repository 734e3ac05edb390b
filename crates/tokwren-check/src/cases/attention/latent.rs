//! Latent attention. Its faults are with attention's.

use fastrand::Rng;
use tokwren::{Backend, DType};

use super::{
    options::{random_shape, shortened, with_padding_rows, with_scale},
    shapes::BRIEF,
};
use crate::{
    host::random::{one_in, pick, pick_float},
    problems::{
        attention::{Attention, Sequence, Shape},
        latent_attention::LatentAttention,
    },
    suite::Suite,
};

const LATENT: usize = 512;
const ROTARY: usize = 64;

/// The row of published models.
fn published(rng: &mut Rng, q_heads: usize, shape: Shape) -> LatentAttention {
    let shape = Shape { q_heads, kv_heads: 1, dim: LATENT + ROTARY, ..shape };
    LatentAttention::new(Attention { lse: true, ..Attention::new(rng, &shape) }.poisoned(), LATENT)
}

fn random(rng: &mut Rng) -> LatentAttention {
    let latent = pick(rng, &[8, 40, 128, 328, LATENT]);
    let rotary = pick(rng, &[8, 24, ROTARY]);
    let shape = Shape { kv_heads: 1, dim: latent + rotary, key_packed: false, ..shortened(random_shape(rng)) };
    let mut problem = Attention { out: pick_float(rng), lse: rng.bool(), ..Attention::new(rng, &shape) };
    problem = with_scale(rng, problem);
    if rng.bool() {
        problem = with_padding_rows(rng, problem);
    }
    if one_in(rng, 3) {
        problem.max_queries = Some(1);
    }
    LatentAttention::new(problem.poisoned(), latent)
}

/// Every row is all threes, and every slot that no sequence has is NaN.
fn equal_rows(rng: &mut Rng) -> LatentAttention {
    let shape = Shape { q_heads: 4, kv_heads: 1, dim: 24, ..Shape::decode(&[1, 0, 40]) };
    LatentAttention::new(Attention { lse: true, ..Attention::new(rng, &shape) }.fill("k", |_, _| 3.0), 16)
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    const ONE_TOKEN: usize = 4 * 16;
    let is_of_the_empty_sequence = |index| index / ONE_TOKEN == 1;
    suite.known("latent_attention/equal-rows-among-nan", equal_rows, move |index| {
        if is_of_the_empty_sequence(index) { 0.0 } else { 3.0 }
    });
    suite.case("latent_attention/20-heads", |rng| published(rng, 20, Shape::decode(&[2100, 1, 64])));
    suite.case("latent_attention/one-sequence", |rng| published(rng, 72, Shape::decode(&[1030])));
    suite.case("latent_attention/128-heads", |rng| published(rng, 128, Shape::decode(&[300, 17])));
    suite.case("latent_attention/16-heads-e4m3", |rng| {
        published(rng, 16, Shape { cache: DType::E4M3, ..Shape::new(BRIEF) })
    });
    suite.case("latent_attention/5-heads-f32", |rng| published(rng, 5, Shape::new(BRIEF).in_dtype(DType::F32)));
    suite
        .case("latent_attention/20-heads-prompt-f16", |rng| published(rng, 20, Shape::new(BRIEF).in_dtype(DType::F16)));
    suite.case("latent_attention/72-heads-contiguous", |rng| {
        published(rng, 72, Shape { page: None, ..Shape::decode(&[333, 0, 5]) })
    });
    // So many units that none is split, and each goes round its ring of stages.
    suite.case("latent_attention/long-chunk", |rng| {
        let sequences = [Sequence { length: 459, queries: 150 }];
        let shape = Shape { q_heads: 32, kv_heads: 1, dim: 64, page: Some(64), ..Shape::new(&sequences) };
        LatentAttention::new(Attention::new(rng, &shape).poisoned(), 40)
    });
    // More sequences than a block has threads.
    suite.case("latent_attention/400-sequences", |rng| {
        let lengths = Vec::from_iter((0..400).map(|_| rng.usize(..150)));
        let shape = Shape { q_heads: 2, kv_heads: 1, dim: 24, ..Shape::decode(&lengths) };
        LatentAttention::new(Attention::new(rng, &shape).poisoned(), 16)
    });
    suite.random("latent_attention", 4, random);
}
