//! A model's weights, on a device.

use tokwren::{Backend, Buffer, Result, View, Weights};

use crate::config::Config;

pub(crate) struct Linear<B: Backend> {
    pub weights: Weights<'static, B>,
    pub bias: Option<Buffer<B>>,
}

pub(crate) struct Layer<B: Backend> {
    pub attention_gain: Buffer<B>,
    /// Queries, keys and values, in one product.
    pub qkv: Linear<B>,
    pub sinks: Option<Buffer<B>>,
    pub output: Linear<B>,
    pub mlp_gain: Buffer<B>,
    /// Present if the next two are stacks of experts.
    pub router: Option<Linear<B>>,
    pub gate_up: Linear<B>,
    pub down: Linear<B>,
}

pub(crate) struct Model<B: Backend> {
    pub config: Config,
    pub embedding: Weights<'static, B>,
    pub layers: Vec<Layer<B>>,
    pub final_gain: Buffer<B>,
    /// Absent if it is the embedding.
    pub head: Option<Weights<'static, B>>,
}

impl<B: Backend> Linear<B> {
    pub fn bias(&self) -> Option<View<'_, B>> {
        self.bias.as_ref().map(Buffer::view)
    }
}

impl<B: Backend> Model<B> {
    /// The embedding, as `[vocabulary, hidden]`.
    pub fn table(&self) -> Result<View<'_, B>> {
        self.embedding.view().expect("an embedding is never packed").reshape(&self.embedding.shape()[1..])
    }
}
