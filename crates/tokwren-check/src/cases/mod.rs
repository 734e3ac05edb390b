//! The conformance cases: those that the contract spells out, and seeded random ones.

mod attention;
mod attention_options;
mod cache;
mod moe;
mod product;
mod projection;
mod refusals;
mod replay;
mod rows;
mod sample;
mod softmax;
mod top_k;

use tokwren::Backend;

use crate::suite::Suite;

pub(crate) fn add_all<B: Backend>(suite: &mut Suite<B>) {
    attention::add(suite);
    attention_options::add(suite);
    cache::add(suite);
    product::add(suite);
    projection::add(suite);
    moe::add(suite);
    softmax::add(suite);
    top_k::add(suite);
    sample::add(suite);
    rows::add(suite);
    replay::add(suite);
    refusals::add(suite);
}
