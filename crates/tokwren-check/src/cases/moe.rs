//! The expert layer.

use fastrand::Rng;
use tokwren::{Backend, DType, ops::SwiGlu};

use super::product::random_tokens;
use crate::{
    array::{Array, FLOATS, pick},
    problems::moe::{Moe, Shape},
    suite::Suite,
};

fn random(rng: &mut Rng) -> Moe {
    let (experts, weights) =
        (pick(rng, &[1, 4, 32, 70]), pick(rng, &[None, None, Some(DType::BF16), Some(DType::F16)]));
    let [hidden, intermediate] =
        [(); 2].map(|()| if weights.is_none() { 32 * rng.usize(1..6) } else { rng.usize(20..150) });
    let shape =
        Shape { tokens: random_tokens(rng), experts, top_k: rng.usize(1..=experts.min(8)), hidden, intermediate };
    let dtype = pick(rng, &FLOATS);
    let mut problem = Moe {
        activation: pick(rng, &[SwiGlu::SILU, SwiGlu::GPT_OSS]),
        round_to: pick(rng, &[DType::F32, DType::BF16]),
        scale: pick(rng, &[1.0, 0.22]),
        out: pick(rng, &FLOATS),
        residual: rng.bool(),
        ..Moe::new(rng, shape, dtype, weights)
    };
    problem.inputs.retain(|name, _| !name.ends_with("bias") || rng.bool());
    if rng.bool() {
        problem.inputs.insert("gain", Array::normal(rng, DType::BF16, &[hidden], 1.0));
    }
    if rng.bool() { problem.routed(rng, |rng, _| rng.i32(-1..=experts as i32)) } else { problem }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    type Route = fn(&mut Rng, usize) -> i32;
    let routes: [(&str, Route); 4] = [
        ("all-to-one-expert", |_, _| 5),
        ("half-of-the-ids-negative", |_, slot| slot as i32 % 2 - 1),
        ("all-ids-negative", |_, _| -1),
        ("ids-of-any-value", |rng, _| rng.i32(..) >> rng.u32(..32)),
    ];
    for tokens in [1, 20, 300] {
        let shape = Shape { tokens, experts: 8, top_k: 2, hidden: 160, intermediate: 96 };
        for (name, route) in routes {
            suite.case(format!("moe/{name}-{tokens}-tokens"), move |rng| {
                Moe::new(rng, shape, DType::BF16, None).routed(rng, route)
            });
        }
    }
    for (experts, tokens) in [(32, 1), (32, 64), (32, 3000), (300, 50), (1024, 400)] {
        let shape = Shape { tokens, experts, top_k: 4, hidden: 64, intermediate: 32 };
        suite
            .case(format!("moe/{experts}-experts-{tokens}-tokens"), move |rng| Moe::new(rng, shape, DType::BF16, None));
    }
    for tokens in [1, 500] {
        let shape = Shape { tokens, experts: 4, top_k: 2, hidden: 2880, intermediate: 2880 };
        suite.case(format!("moe/gpt-oss-widths-{tokens}-tokens"), move |rng| Moe::new(rng, shape, DType::BF16, None));
    }
    suite.random("moe", 16, random);
}
