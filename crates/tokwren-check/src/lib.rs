//! The conformance suite and the benchmarks of tokwren, for any back end.
//!
//! Both are made of problems: one call of an op, with its inputs on the host and an f64 reference for its outputs.
//! [`check`] runs the contract's cases and seeded random ones, and [`bench`](mod@bench) times large ones once they
//! have passed.

mod array;
pub mod bench;
mod cases;
mod compare;
mod matrix;
mod placed;
mod problems;
mod suite;

pub use suite::{Outcome, check};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct ReadmeExample;
