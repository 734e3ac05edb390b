//! Calls with one sequence, which a GPU spreads over many workers.

use fastrand::Rng;
use tokwren::Backend;

use super::options::{MEANINGS, random_shape};
use crate::{
    host::{array::Array, random::pick},
    problems::attention::{Attention, Sequence, Shape},
    suite::Suite,
};

fn random(rng: &mut Rng) -> Attention {
    let longest = pick(rng, &[100, 1500, 1500, 6000]);
    let sequence = Sequence { length: rng.usize(longest / 2..longest), queries: pick(rng, &[1, 1, 3]) };
    let shape = Shape { sequences: vec![sequence], ..random_shape(rng) };
    let problem = Attention { lse: true, ..Attention::new(rng, &shape) };
    (pick(rng, &MEANINGS).set)(rng, problem).poisoned()
}

/// A sequence that has `length` keys, and `room` for more or fewer.
fn in_room(rng: &mut Rng, length: i32, room: usize) -> Attention {
    Attention::new(rng, &Shape::decode(&[room])).with("lengths", Array::ints(&[length]))
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    suite.random("attention/lone", 12, random);
    for room in [1200, 9000] {
        for length in [0, 17, 700, 9001] {
            suite.case(format!("attention/lone/{length}-keys-in-{room}"), move |rng| in_room(rng, length, room));
        }
    }
    suite.case("attention/lone/gated-heads-of-256", |rng| {
        let shape = Shape { q_heads: 16, dim: 256, ..Shape::decode(&[1100]) };
        let gates = Array::normal(rng, shape.dtype, &[1, shape.q_heads, shape.dim], 2.0);
        Attention::new(rng, &shape).with("gates", gates).poisoned()
    });
}
