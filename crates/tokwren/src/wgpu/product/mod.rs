//! Dense and expert products, and the expert layer.
//!
//! A slot is one token's use of one expert, and a dense product has one expert and a slot for each token. Slots that
//! share an expert are dealt to workgroups in `groups`. Small groups `stream` their weights. Large ones are
//! multiplied on a `matrix` in f16, or are `tiled` in f32 where that cannot be, as their `path` says. All three take
//! their weights from one of the `decoders`, in the `pieces` that fit in a binding, and have the rest of the `call` in
//! common. A product that streams can also write its results `into_cache`.

mod call;
pub mod decoders;
pub mod experts;
mod groups;
pub mod into_cache;
mod matrix;
pub mod multiply;
mod path;
pub mod pieces;
mod sort_slots;
mod stream;
#[cfg(test)]
mod tests;
mod tiled;
