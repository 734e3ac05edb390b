//! Work that is queued or recorded must follow the values on the device as they change.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokwren::{Backend, Buffer, DType, Download, Recording};

use crate::{
    host::{array::Array, matrix::WeightFormat},
    problems::{
        Problem,
        attention::{self, Attention},
        delta_rule::{DeltaRule, Heads},
        latent_attention::LatentAttention,
        moe::{self, Moe},
        solve::Prepared,
    },
    suite::Suite,
};

/// Records a problem once, and then replays it while `change` rewrites the input of this `name` for each round.
fn replay_changing<B: Backend, P: Problem>(
    backend: &B,
    rng: &mut Rng,
    mut problem: P,
    name: &str,
    change: impl Fn(&mut Rng, &mut P, usize),
) -> Result<()> {
    const ROUNDS: usize = 6;
    let mut prepared = Prepared::new(backend, &problem, rng)?;
    let mut recording = Recording::default();
    for round in 0..ROUNDS {
        change(rng, &mut problem, round);
        backend.write(&problem.inputs()[name].bytes, prepared.inputs.get_mut(name))?;
        let call = prepared.call(backend);
        // SAFETY: every round makes the same call on the same memory, which outlives the recording.
        unsafe { backend.replay(&mut recording, || problem.run(call))? };
        problem.verify(&prepared.outputs.fetch(backend)?)?;
    }
    Ok(())
}

/// Lengths may be four times as long in each round, from 8 until they fill the cache.
fn growing_lengths<B: Backend>(backend: &B, rng: &mut Rng, batch_invariant: bool) -> Result<()> {
    let problem = Attention { batch_invariant, ..Attention::new(rng, &attention::Shape::decode(&[8192; 3])) };
    replay_changing(backend, rng, problem, "lengths", |rng, problem, round| {
        let longest = 8 * 4usize.pow(round as u32);
        problem.inputs["lengths"] = problem.inputs["lengths"].map(|_, _| rng.usize(..=longest) as f64);
    })
}

fn growing_latent_lengths<B: Backend>(backend: &B, rng: &mut Rng) -> Result<()> {
    let shape = attention::Shape { q_heads: 4, kv_heads: 1, dim: 24, ..attention::Shape::decode(&[2048; 3]) };
    let problem = LatentAttention::new(Attention { lse: true, ..Attention::new(rng, &shape) }, 16);
    replay_changing(backend, rng, problem, "lengths", |rng, problem, round| {
        let longest = 2 * 4usize.pow(round as u32);
        problem.set("lengths", problem.inputs()["lengths"].map(|_, _| rng.usize(..=longest) as f64));
    })
}

/// Each round favours one more expert.
fn changing_routes<B: Backend>(backend: &B, rng: &mut Rng, tokens: usize) -> Result<()> {
    let shape = moe::Shape { tokens, experts: 8, top_k: 2, hidden: 160, intermediate: 96 };
    let problem = Moe::new(rng, shape, DType::BF16, WeightFormat::Mxfp4);
    replay_changing(backend, rng, problem, "logits", |rng, problem, round| {
        problem.inputs["logits"] = problem.inputs["logits"].map(|index, _| {
            let favour = if index % shape.experts < round { 1.0 } else { 0.0 };
            rng.f64() + favour
        });
    })
}

/// The sequences go on from slots that none writes, so every round starts alike.
fn changing_lengths_of_states<B: Backend>(backend: &B, rng: &mut Rng) -> Result<()> {
    const TOKENS: i32 = 40;
    let heads = Heads { k_heads: 1, v_heads: 2, k_dim: 16, v_dim: 8 };
    let mut problem = DeltaRule::new(rng, heads, &[39, 1], 3, DType::BF16).with_convolution(rng, 4, DType::BF16);
    problem.inputs.insert("sources", Array::ints(&[2, -1]));
    replay_changing(backend, rng, problem, "token_offsets", |rng, problem, _| {
        problem.inputs["token_offsets"] = Array::ints(&[0, rng.i32(1..TOKENS - 2), TOKENS - rng.i32(0..2)]);
    })
}

/// A download holds what its view held when it was started.
fn downloads_keep_their_moment<B: Backend>(backend: &B, _: &mut Rng) -> Result<()> {
    const LONGEST: usize = 5000;
    let mut download = Download::new(backend, LONGEST * size_of::<i32>())?;
    for length in [2, 333, LONGEST] {
        let earlier = Vec::from_iter((0..length).map(|index| (index * length) as i32));
        let mut ids = Buffer::from_slice(backend, &earlier, &[length])?;
        download.start(ids.view())?;
        backend.write(&vec![-1i32; length], ids.view_mut())?;
        let mut read = vec![0i32; length];
        download.wait(&mut read)?;
        ensure!(read == earlier, "the download of {length} values holds others");
    }
    ensure!(download.wait(&mut [0i32; 3]).is_err(), "a slice of the wrong size was accepted");
    Ok(())
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for (name, batch_invariant) in [("replay/growing-lengths", false), ("replay/growing-lengths-invariant", true)] {
        suite.custom(name, move |backend, rng| growing_lengths(backend, rng, batch_invariant));
    }
    suite.custom("replay/growing-latent-lengths", growing_latent_lengths);
    for tokens in [2, 200] {
        let name = format!("replay/changing-routes-{tokens}-tokens");
        suite.custom(name, move |backend, rng| changing_routes(backend, rng, tokens));
    }
    suite.custom("replay/delta-rule-with-changing-offsets", changing_lengths_of_states);
    suite.custom("replay/downloads-keep-their-moment", downloads_keep_their_moment).launches_no_kernel();
}
