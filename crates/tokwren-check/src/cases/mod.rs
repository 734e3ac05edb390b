//! The conformance cases: those that the contract spells out, and seeded random ones.

mod attention;
mod delta_rule;
mod formats;
mod guesses;
mod merge;
mod moe;
mod mxfp4;
mod product;
mod projection;
mod refusals;
mod replay;
mod rows;
mod sample;
mod softmax;
mod top_k;
mod write_cache;

use tokwren::Backend;

use crate::suite::{Case, Suite};

pub fn all<B: Backend>() -> Vec<Case<B>> {
    let mut suite = Suite { cases: Vec::new() };
    attention::add(&mut suite);
    merge::add(&mut suite);
    write_cache::add(&mut suite);
    delta_rule::add(&mut suite);
    mxfp4::add(&mut suite);
    product::add(&mut suite);
    projection::add(&mut suite);
    moe::add(&mut suite);
    formats::add(&mut suite);
    softmax::add(&mut suite);
    top_k::add(&mut suite);
    sample::add(&mut suite);
    rows::add(&mut suite);
    replay::add(&mut suite);
    guesses::add(&mut suite);
    refusals::add(&mut suite);
    suite.cases
}
