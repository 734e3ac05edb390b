//! The forward pass, written once for every family and back end, and the memory that it works in.

use tokwren::{
    Backend, Buffer, DType, Need, Result, ViewMut, Workspace,
    ops::{Attention, Embedding, Moe, Product, RmsNorm, Rotation, Routing, Sample, Softmax},
};

use crate::{
    config::Config,
    inputs::{Shape, Views},
    model::Model,
    options::Sizes,
    pages::PAGE,
};

/// Rows whose logits can be held at once, even with a batch of one. Scoring takes a chunk's in runs of this many.
pub(crate) const LEAST_LOGIT_ROWS: usize = 32;

pub(crate) struct Forward<B: Backend> {
    pub model: Model<B>,
    /// For each layer, its pages of keys and then its pages of values.
    pub caches: Vec<Buffer<B>>,
    cos: Buffer<B>,
    sin: Buffer<B>,
    stream: Buffer<B>,
    qkv: Buffer<B>,
    attended: Buffer<B>,
    /// Router logits, or a dense layer's hidden activations.
    pub inner: Buffer<B>,
    last_stream: Buffer<B>,
    logits: Buffer<B>,
    workspace: Workspace<'static, B>,
}

fn first<B: Backend>(buffer: &mut Buffer<B>, rows: usize) -> Result<ViewMut<'_, B>> {
    buffer.view_mut().narrow(0, 0..rows)
}

/// The memory of a forward pass, before it is allocated.
pub(crate) struct Layout {
    /// Each layer's cache.
    caches: Vec<(DType, Vec<usize>)>,
    /// In the order of the fields of [`Forward`], from `stream` to `logits`.
    activations: [(DType, Vec<usize>); 6],
    needs: [Need; 5],
    context: usize,
}

impl Layout {
    pub fn new(config: &Config, sizes: &Sizes) -> Self {
        let &Config { hidden, intermediate, q_heads, kv_heads, head_dim, vocabulary, .. } = config;
        let (tokens, rows, dtype) = (sizes.step_tokens, sizes.max_batch.max(LEAST_LOGIT_ROWS), sizes.activations());
        let cache =
            |&windowed: &bool| (sizes.kv_dtype, vec![2 * sizes.pages[usize::from(windowed)], kv_heads, PAGE, head_dim]);
        Self {
            caches: config.windowed.iter().map(cache).collect(),
            activations: [
                (DType::F32, vec![tokens, hidden]),
                (dtype, vec![tokens, config.all_heads() * head_dim]),
                (dtype, vec![tokens, q_heads * head_dim]),
                if config.experts > 0 {
                    (DType::F32, vec![tokens, config.experts])
                } else {
                    (dtype, vec![tokens, intermediate])
                },
                (DType::F32, vec![rows, hidden]),
                (DType::F32, vec![rows, vocabulary]),
            ],
            needs: [
                Need::Attention { tokens, q_heads, head_dim },
                Need::Product { rows: tokens, inputs: hidden.max(intermediate).max(q_heads * head_dim) },
                Need::Moe { slots: tokens * config.top_k, hidden, intermediate },
                Need::Softmax { elements: rows * vocabulary },
                Need::TopK { rows, columns: vocabulary },
            ],
            context: sizes.context,
        }
    }

    pub fn bytes<B: Backend>(&self, backend: &B) -> Result<usize> {
        let buffers = self
            .caches
            .iter()
            .chain(&self.activations)
            .map(|(dtype, shape)| dtype.size() * shape.iter().product::<usize>());
        Ok(buffers.sum::<usize>() + Workspace::bytes(backend, &self.needs)?)
    }
}

impl<B: Backend> Forward<B> {
    pub fn new(backend: &B, model: Model<B>, layout: &Layout) -> Result<Self> {
        let zeros = |(dtype, shape): &(DType, Vec<usize>)| Buffer::zeros(backend, *dtype, shape);
        let [stream, qkv, attended, inner, last_stream, logits] = layout.activations.each_ref().map(zeros);
        let ((cos, sin), table_shape) =
            (model.config.rope.tables(layout.context), [layout.context, model.config.head_dim / 2]);
        Ok(Self {
            caches: layout.caches.iter().map(zeros).collect::<Result<_>>()?,
            cos: Buffer::from_slice(backend, &cos, &table_shape)?,
            sin: Buffer::from_slice(backend, &sin, &table_shape)?,
            stream: stream?,
            qkv: qkv?,
            attended: attended?,
            inner: inner?,
            last_stream: last_stream?,
            logits: logits?,
            workspace: Workspace::new(backend, &layout.needs)?,
            model,
        })
    }

    /// Takes a step's tokens through every layer, leaving them in the residual stream.
    pub fn layers(&mut self, backend: &B, shape: Shape, inputs: &Views<B>) -> Result<()> {
        let Self { model, workspace, cos, sin, .. } = self;
        let (config, tokens) = (&model.config, shape.tokens);
        let (mut stream, mut qkv) = (first(&mut self.stream, tokens)?, first(&mut self.qkv, tokens)?);
        let (mut attended, mut inner) = (first(&mut self.attended, tokens)?, first(&mut self.inner, tokens)?);
        let (precision, heads) = (qkv.dtype(), |heads| [tokens, heads, config.head_dim]);

        backend.embedding(
            Embedding::new(model.table()?, inputs.ids.view(), stream.reborrow()).scale(config.embedding_scale),
        )?;
        for ((layer, cache), &windowed) in model.layers.iter().zip(&mut self.caches).zip(&config.windowed) {
            let (kind, pages) = (usize::from(windowed), cache.view().shape()[0] / 2);
            let (mut k, mut v) = cache.view_mut().split(0, pages)?;
            let rotation = Rotation::new(cos.view(), sin.view(), inputs.positions).interleaved();
            let op = Product::dense(stream.view(), &layer.qkv.weights, qkv.reborrow())
                .norm(RmsNorm::new(layer.attention_gain.view(), config.epsilon))
                .bias(layer.qkv.bias())
                .write_cache(k.reborrow(), v.reborrow(), inputs.slots[kind], rotation);
            backend.product(op.round_to(precision), workspace)?;

            let q = qkv.view().reshape(&heads(config.all_heads()))?.narrow(1, 0..config.q_heads)?;
            let op = Attention::new(q, k.view(), v.view(), attended.reborrow().reshape(&heads(config.q_heads))?)
                .lengths(inputs.lengths)
                .page_table(inputs.tables[kind])
                .query_offsets((shape.max_queries * shape.rows != tokens).then_some(inputs.query_offsets))
                .max_queries(shape.max_queries)
                .scale(config.attention_scale)
                .window(config.window.filter(|_| windowed))
                .sinks(layer.sinks.as_ref().map(Buffer::view));
            backend.attention(op, workspace)?;

            let op =
                Product::dense(attended.view(), &layer.output.weights, stream.reborrow()).bias(layer.output.bias());
            backend.product(op.scale(config.residual_scale).accumulate(), workspace)?;

            let (norm, gate_up, down) =
                (|| RmsNorm::new(layer.mlp_gain.view(), config.epsilon), &layer.gate_up, &layer.down);
            if let Some(router) = &layer.router {
                let op =
                    Product::dense(stream.view(), &router.weights, inner.reborrow()).norm(norm()).bias(router.bias());
                backend.product(op.round_to(precision), workspace)?;
                let routing = Routing::top_k(inner.view(), config.top_k);
                let op = Moe::residual(stream.reborrow(), &gate_up.weights, &down.weights, config.activation, routing)
                    .norm(norm());
                let op = op.gate_up_bias(gate_up.bias()).down_bias(down.bias()).scale(config.residual_scale);
                backend.moe(op.round_to(precision), workspace)?;
            } else {
                let op =
                    Product::dense(stream.view(), &gate_up.weights, inner.reborrow()).norm(norm()).bias(gate_up.bias());
                backend.product(op.swiglu(config.activation).round_to(precision), workspace)?;
                let op = Product::dense(inner.view(), &down.weights, stream.reborrow()).bias(down.bias());
                backend.product(op.scale(config.residual_scale).accumulate(), workspace)?;
            }
        }
        Ok(())
    }

    /// The logits of `rows` rows of the residual stream from `from` on, or else of each sequence's last token.
    pub fn head(&mut self, backend: &B, from: Option<usize>, rows: usize) -> Result<()> {
        let (model, precision) = (&self.model, self.qkv.view().dtype());
        let x = if from.is_some() { &self.stream } else { &self.last_stream }.view().split(0, from.unwrap_or(0))?.1;
        let op = Product::dense(
            x.narrow(0, 0..rows)?,
            model.head.as_ref().unwrap_or(&model.embedding),
            first(&mut self.logits, rows)?,
        );
        let op = op.norm(RmsNorm::new(model.final_gain.view(), model.config.epsilon)).scale(model.config.logit_scale);
        backend.product(op.round_to(precision), &mut self.workspace)
    }

    /// A whole step, which ends by drawing each row's next id.
    pub fn step(&mut self, backend: &B, shape: Shape, inputs: Views<B>) -> Result<()> {
        self.layers(backend, shape, &inputs)?;
        let decoding = shape.max_queries == 1;
        if !decoding {
            backend.embedding(Embedding::new(
                self.stream.view(),
                inputs.last_tokens,
                first(&mut self.last_stream, shape.rows)?,
            ))?;
        }
        self.head(backend, decoding.then_some(0), shape.rows)?;
        let logits = self.logits.view().narrow(0, 0..shape.rows)?;
        let op = Sample::new(logits, inputs.seeds, inputs.lengths, inputs.ids.narrow(0, 0..shape.rows)?);
        let op = op.temperature(inputs.temperature).top_k(inputs.top_k).top_p(inputs.top_p).min_p(inputs.min_p);
        backend.sample(op, &mut self.workspace)
    }

    /// Turns the first rows of logits into log-probabilities.
    pub fn normalize(&mut self, backend: &B, rows: usize) -> Result<()> {
        backend.softmax(Softmax::in_place(first(&mut self.logits, rows)?, 1).log(), &mut self.workspace)
    }

    /// Waits for the device, and reads one of the logits.
    pub fn logit(&self, backend: &B, row: usize, id: u32) -> Result<f32> {
        let (mut value, id) = ([0f32], id as usize);
        backend.read(self.logits.view().narrow(0, row..row + 1)?.narrow(1, id..id + 1)?, &mut value)?;
        Ok(value[0])
    }
}
