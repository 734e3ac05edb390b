//! The delta rule.

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokwren::{Backend, DType};

use crate::{
    host::{
        array::{Array, Arrays},
        random::{one_in, pick, pick_float},
    },
    problems::{
        Problem,
        delta_rule::{DeltaRule, Heads},
        solve::solve,
    },
    suite::Suite,
};

const SMALL: Heads = Heads { k_heads: 2, v_heads: 4, k_dim: 16, v_dim: 24 };
const PUBLISHED: Heads = Heads { k_heads: 16, v_heads: 32, k_dim: 128, v_dim: 128 };

fn with_raw_gates(rng: &mut Rng, mut problem: DeltaRule) -> DeltaRule {
    let heads = problem.heads.v_heads;
    let shape = [problem.tokens(), heads];
    for name in ["g", "beta"] {
        let dtype = pick_float(rng);
        problem.inputs.insert(name, Array::normal(rng, dtype, &shape, 3.0));
    }
    let dtype = pick_float(rng);
    problem.inputs.insert("rates", Array::from_fn(dtype, &[heads], |_| 16.0 * rng.f64().powi(3)));
    problem.inputs.insert("biases", Array::from_fn(DType::F32, &[heads], |_| -8.0 * rng.f64()));
    problem
}

fn with_gated_norm(rng: &mut Rng, mut problem: DeltaRule) -> DeltaRule {
    let Heads { v_heads, v_dim, .. } = problem.heads;
    for (name, shape) in [("gain", &[v_dim][..]), ("gates", &[problem.tokens(), v_heads, v_dim])] {
        let dtype = pick_float(rng);
        problem.inputs.insert(name, Array::normal(rng, dtype, shape, 2.0));
    }
    problem
}

/// As a layer of Qwen3.5 has it.
fn with_all_stages(rng: &mut Rng, problem: DeltaRule) -> DeltaRule {
    let problem = problem.with_convolution(rng, 4, DType::BF16);
    let problem = with_raw_gates(rng, problem);
    with_gated_norm(rng, problem)
}

/// Slots in any order, some out of range, with perhaps sources that several share, and copies.
fn with_random_slots(rng: &mut Rng, mut problem: DeltaRule) -> DeltaRule {
    let pool = problem.pool() as i32;
    let stray = |rng: &mut Rng| pick(rng, &[-1, pool, i32::MIN, i32::MAX]);
    let mut unused: Vec<i32> = (0..pool).collect();
    rng.shuffle(&mut unused);
    let read_only = unused.pop().expect("the pool has room to spare");
    let mut next_slot = |rng: &mut Rng, is_real: bool| if is_real { unused.pop().unwrap_or(-1) } else { stray(rng) };

    let mut slots = Vec::new();
    let mut sources = Vec::new();
    for _ in 0..problem.inputs["slots"].len() {
        let is_real = !one_in(rng, 6);
        let slot = next_slot(rng, is_real);
        let none = stray(rng);
        slots.push(slot);
        sources.push(pick(rng, &[slot, read_only, none]));
    }
    let mut copies = Vec::new();
    for _ in 0..problem.tokens() {
        let is_real = rng.usize(..problem.tokens()) < 4;
        copies.push(next_slot(rng, is_real));
    }
    problem.inputs.insert("slots", Array::ints(&slots));
    for (name, slots) in [("sources", sources), ("copies", copies)] {
        if !one_in(rng, 3) {
            problem.inputs.insert(name, Array::ints(&slots));
        }
    }
    problem
}

/// The first token and the last belong to no sequence.
fn with_padding(mut problem: DeltaRule) -> DeltaRule {
    let last = problem.tokens().saturating_sub(1).max(1) as f64;
    if let Some(offsets) = problem.inputs.get_mut("token_offsets") {
        *offsets = offsets.map(|_, offset| offset.clamp(1.0, last));
    }
    problem
}

fn random(rng: &mut Rng) -> DeltaRule {
    const SPARE_SLOTS: usize = 5;
    let k_heads = rng.usize(1..3);
    let v_heads = k_heads * rng.usize(1..4);
    let heads = Heads { k_heads, v_heads, k_dim: pick(rng, &[8, 40, 128, 256]), v_dim: pick(rng, &[8, 72, 128, 256]) };
    let mut lengths: Vec<usize> = (0..rng.usize(1..5)).map(|_| pick(rng, &[0, 1, 1, 2, 5, 37])).collect();
    lengths[0] += 1;
    if one_in(rng, 3) {
        lengths = vec![lengths[0]; lengths.len()];
    }
    let dtype = pick_float(rng);
    let mut problem = DeltaRule {
        cyclic_heads: rng.bool(),
        out: pick_float(rng),
        ..DeltaRule::new(rng, heads, &lengths, lengths.len() + SPARE_SLOTS, dtype)
    };
    problem = with_random_slots(rng, problem);
    if rng.bool() {
        problem = with_padding(problem);
    }
    if rng.bool() {
        problem = with_raw_gates(rng, problem);
    }
    if rng.bool() {
        let taps = pick(rng, &[2, 4, 4, 8]);
        let dtype = pick_float(rng);
        problem = problem.with_convolution(rng, taps, dtype);
    }
    if rng.bool() { with_gated_norm(rng, problem) } else { problem }
}

/// Each call goes on from the states that the last one left, and the end must be that of one call on all the tokens.
fn in_chunks<B: Backend>(backend: &B, rng: &mut Rng, chunks: &[usize]) -> Result<()> {
    const BY_TOKEN: [&str; 4] = ["qkv", "g", "beta", "gates"];
    let whole = DeltaRule::new(rng, SMALL, &[chunks.iter().sum()], 1, DType::F32);
    let whole = with_all_stages(rng, whole);
    let mut part = whole.clone();
    let mut first = 0;
    let mut outputs = Arrays::new();
    let mut out = Vec::new();
    for &count in chunks {
        for name in BY_TOKEN {
            let all = &whole.inputs[name];
            let width = all.len() / all.shape[0];
            let shape = [&[count], &all.shape[1..]].concat();
            part.inputs[name] = Array::from_fn(all.dtype, &shape, |index| all.get(first * width + index));
        }
        outputs = solve(backend, &part, rng)?;
        out.extend(outputs["out"].values());
        part.states = outputs["states"].clone();
        part.filter_states = Some(outputs["filter_states"].clone());
        first += count;
    }
    outputs["out"] = Array::new(whole.out, &[first, SMALL.v_heads, SMALL.v_dim], out);
    whole.verify(&outputs)
}

/// The second sequence has a NaN, which must reach no other.
fn nan_token<B: Backend>(backend: &B, rng: &mut Rng) -> Result<()> {
    let problem = DeltaRule::new(rng, SMALL, &[3, 3, 3], 3, DType::BF16);
    let mut problem = with_all_stages(rng, problem);
    problem.inputs["qkv"] = problem.inputs["qkv"].with_value(5 * SMALL.columns() - 1, f64::NAN);
    let outputs = solve(backend, &problem, rng)?;
    let row_len = SMALL.v_heads * SMALL.v_dim;
    let has_nan = |token: usize| outputs["out"].values().skip(token * row_len).take(row_len).any(f64::is_nan);
    ensure!((0..9).filter(|&token| has_nan(token)).eq([4, 5]), "the NaN is not in just the tokens after it");
    Ok(())
}

fn with_all(mut problem: DeltaRule, name: &str, value: f64) -> DeltaRule {
    problem.inputs[name] = problem.inputs[name].map(|_, _| value);
    problem
}

/// Runs that are long enough for a back end to take many tokens at once.
fn add_long_runs<B: Backend>(suite: &mut Suite<B>) {
    suite.case("delta_rule/long-published", |rng| {
        let heads = Heads { k_heads: 1, v_heads: 2, ..PUBLISHED };
        let problem = DeltaRule::new(rng, heads, &[1, 150, 63, 64], 9, DType::BF16);
        let mut problem = with_all_stages(rng, problem);
        let copy =
            |token| [17, 18, 80, 150, 277].iter().position(|&copied| copied == token).map(|index| 4 + index as i32);
        let copies: Vec<i32> = (0..problem.tokens()).map(|token| copy(token).unwrap_or(-1)).collect();
        problem.inputs.insert("copies", Array::ints(&copies));
        problem
    });
    suite.case("delta_rule/long-in-bf16", |rng| {
        DeltaRule::new(rng, Heads { k_heads: 1, v_heads: 2, ..PUBLISHED }, &[200, 70], 2, DType::BF16)
    });
    suite.random("delta_rule/long", 3, |rng| {
        let heads = Heads { k_heads: 2, v_heads: 4, k_dim: pick(rng, &[8, 40, 96]), v_dim: pick(rng, &[8, 72]) };
        let lengths: Vec<usize> = (0..4).map(|_| rng.usize(50..140)).collect();
        let dtype = pick_float(rng);
        let problem = DeltaRule { cyclic_heads: rng.bool(), ..DeltaRule::new(rng, heads, &lengths, 9, dtype) };
        with_padding(with_random_slots(rng, problem))
    });
    suite.case("delta_rule/long-with-one-key", |rng| {
        let mut problem = with_all(DeltaRule::new(rng, SMALL, &[100], 1, DType::F32), "beta", 1.0);
        let qkv = problem.inputs["qkv"].clone();
        let is_value = |index| index % SMALL.columns() >= 2 * SMALL.k_heads * SMALL.k_dim;
        problem.inputs["qkv"] =
            qkv.map(|index, old| if is_value(index) { old } else { qkv.get(index % SMALL.columns()) });
        problem
    });
    suite.case("delta_rule/long-with-sudden-decay", |rng| {
        let mut problem = DeltaRule::new(rng, SMALL, &[100], 1, DType::F32);
        problem.inputs["g"] = problem.inputs["g"].map(|_, g| if one_in(rng, 5) { -5000.0 } else { g });
        problem
    });
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for (name, chunks) in [("whole", vec![69]), ("in-chunks", vec![1, 3, 65]), ("token-by-token", vec![1; 69])] {
        suite.custom(format!("delta_rule/prompt-{name}"), move |backend, rng| in_chunks(backend, rng, &chunks));
    }
    suite.case("delta_rule/no-decay-for-8192-tokens", |rng| {
        let heads = Heads { k_heads: 1, v_heads: 1, ..SMALL };
        with_all(DeltaRule::new(rng, heads, &[8192], 1, DType::F32), "g", 0.0)
    });
    suite.case("delta_rule/total-decay", |rng| with_all(DeltaRule::new(rng, SMALL, &[20], 1, DType::F32), "g", -80.0));
    suite.case("delta_rule/queries-and-keys-of-zero", |rng| {
        let mut problem = DeltaRule::new(rng, SMALL, &[20], 1, DType::F32);
        let is_value = |index| index % SMALL.columns() >= 2 * SMALL.k_heads * SMALL.k_dim;
        problem.inputs["qkv"] = problem.inputs["qkv"].map(|index, old| if is_value(index) { old } else { 0.0 });
        problem
    });
    suite.case("delta_rule/new-sequence-in-a-slot-of-nan", |rng| {
        let problem = DeltaRule::new(rng, SMALL, &[1, 9], 3, DType::BF16);
        let mut problem = with_all_stages(rng, problem);
        problem.inputs.insert("sources", Array::ints(&[-1, -1]));
        problem.states = problem.states.map(|_, _| f64::NAN);
        problem.filter_states = problem.filter_states.map(|states| states.map(|_, _| f64::NAN));
        problem
    });
    suite.case("delta_rule/padding-of-nan-with-no-slot", |rng| {
        let problem = DeltaRule::new(rng, SMALL, &[2, 2], 2, DType::BF16);
        let mut problem = with_all_stages(rng, problem);
        problem.inputs.insert("slots", Array::ints(&[-1, 2]));
        problem.inputs.insert("copies", Array::ints(&[0, 1, -1, -1]));
        ["qkv", "g", "gates"].into_iter().fold(problem, |problem, name| with_all(problem, name, f64::NAN))
    });
    suite.case("delta_rule/a-copy-after-each-draft", |rng| {
        let problem = DeltaRule::new(rng, SMALL, &[5, 1], 6, DType::BF16);
        let mut problem = with_all_stages(rng, problem);
        problem.inputs.insert("copies", Array::ints(&[2, 3, 4, 5, -1, -1]));
        problem
    });
    suite.custom("delta_rule/nan-token", nan_token);
    for (name, lengths) in [("decode", &[1, 1][..]), ("ragged", &[1, 40])] {
        suite.case(format!("delta_rule/published-{name}"), move |rng| {
            let problem = DeltaRule::new(rng, PUBLISHED, lengths, 2, DType::BF16);
            with_all_stages(rng, problem)
        });
    }
    add_long_runs(suite);
    suite.case("delta_rule/no-tokens", |rng| DeltaRule::new(rng, SMALL, &[0], 1, DType::F32)).launches_no_kernel();
    suite.case("delta_rule/long-padding-and-no-sequences", |rng| {
        let mut problem = DeltaRule::new(rng, SMALL, &[70], 1, DType::BF16);
        problem.inputs.insert("slots", Array::ints(&[]));
        problem.inputs.insert("token_offsets", Array::ints(&[0]));
        problem
    });
    suite.random("delta_rule", 24, random);
}
