//! Attention, and latent attention.

mod drafts;
mod faults;
mod latent;
mod lone;
pub mod options;
mod ranges;
mod shapes;
mod spelled_out;

use tokwren::Backend;

use crate::suite::Suite;

pub fn add<B: Backend>(suite: &mut Suite<B>) {
    spelled_out::add(suite);
    faults::add(suite);
    shapes::add(suite);
    ranges::add(suite);
    options::add(suite);
    lone::add(suite);
    drafts::add(suite);
    latent::add(suite);
}
