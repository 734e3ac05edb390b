//! Calls in which every sequence has a few queries, as when drafts are checked, and those with very few KV heads. A GPU
//! shares each read of the keys among a sequence's rows, and splits the keys many ways.

use fastrand::Rng;
use tokwren::Backend;

use super::options::{random_shape, with_random_options};
use crate::{
    host::random::pick,
    problems::attention::{Attention, Sequence, Shape},
    suite::Suite,
};

/// Query heads for a KV head, and queries. They make from 17 to 35 rows.
const ROWS: [(usize, usize); 6] = [(1, 30), (5, 4), (8, 4), (3, 6), (7, 5), (17, 1)];

/// One sequence is long, so the call looks large and is still quick to check.
fn batch(rng: &mut Rng, most_queries: usize) -> Vec<Sequence> {
    const SHORT_SEQUENCES: usize = 31;
    let has_equal_queries = rng.bool();
    let mut sequences = vec![Sequence { length: rng.usize(2500..3500), queries: most_queries }];
    for _ in 0..SHORT_SEQUENCES {
        let queries = if has_equal_queries { most_queries } else { rng.usize(..=most_queries) };
        sequences.push(Sequence { length: rng.usize(..60), queries });
    }
    rng.shuffle(&mut sequences);
    sequences
}

fn random(rng: &mut Rng) -> Attention {
    let (q_heads, queries) = pick(rng, &ROWS);
    let dim = pick(rng, &[56, 64, 128, 256]);
    let shape = Shape { q_heads, kv_heads: 1, dim, sequences: batch(rng, queries), ..random_shape(rng) };
    with_random_options(rng, &shape)
}

fn one_kv_head(rng: &mut Rng, q_heads: usize, dim: usize, sequences: &[Sequence]) -> Attention {
    let shape = Shape { q_heads, kv_heads: 1, dim, ..Shape::new(sequences) };
    Attention { lse: true, ..Attention::new(rng, &shape) }.poisoned()
}

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    for (heads, queries) in ROWS {
        suite.case(format!("attention/drafts/{heads}-heads-{queries}-queries"), move |rng| {
            let sequences = batch(rng, queries);
            one_kv_head(rng, heads, 64, &sequences)
        });
    }
    suite.random("attention/drafts", 8, random);
    suite.case("attention/drafts/one-long-sequence", |rng| {
        one_kv_head(rng, 7, 128, &[Sequence { length: 30_001, queries: 4 }])
    });
    suite.case("attention/drafts/one-short-sequence", |rng| {
        let shape =
            Shape { q_heads: 32, kv_heads: 8, dim: 128, ..Shape::new(&[Sequence { length: 1030, queries: 5 }]) };
        Attention::new(rng, &shape).poisoned()
    });
    suite.case("attention/drafts/short-prompts", |rng| {
        one_kv_head(rng, 8, 64, &[Sequence { length: 90, queries: 90 }; 2])
    });
    suite.case("attention/one-kv-head/lone", |rng| one_kv_head(rng, 8, 256, &[Sequence { length: 9001, queries: 1 }]));
    suite.case("attention/one-kv-head/uneven", |rng| {
        let sequences = [6000, 0, 40, 1500].map(|length| Sequence { length, queries: 1 });
        one_kv_head(rng, 7, 200, &sequences)
    });
}
