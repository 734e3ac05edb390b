//! From named tensors to a model: what each family calls its weights, and how it lays them out.

use tokwren::{Backend, Buffer, DType, View, Weights, mxfp4};

use crate::{
    Error, Quantize, Result,
    config::{Config, Family},
    model::{Layer, Linear, Model},
    tensor::{Source, Tensor},
};

/// One of a layer's two stacks of experts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Projection {
    GateUp,
    Down,
}

pub(crate) struct Loader<'a, B> {
    pub backend: &'a B,
    pub source: &'a dyn Source,
    pub config: &'a Config,
    pub quantize: Option<Quantize>,
}

/// MXFP4 blocks and scales, each with a row for each row of `tensor`.
fn quantized(tensor: &Tensor) -> tokwren::Result<[Tensor; 2]> {
    // A file's tensors need not be aligned.
    let aligned = tensor.as_ref().as_ptr().addr().is_multiple_of(tensor.dtype.size());
    let copy: Vec<u32> = if aligned { Vec::new() } else { bytemuck::pod_collect_to_vec(tensor.as_ref()) };
    let bytes = if aligned { tensor.as_ref() } else { &bytemuck::cast_slice(&copy)[..tensor.as_ref().len()] };
    let weights = match tensor.dtype {
        DType::F32 => View::from_slice::<f32>(bytemuck::cast_slice(bytes), &tensor.shape)?,
        dtype => View::from_slice::<half::bf16>(bytemuck::cast_slice(bytes), &tensor.shape)?.cast(dtype)?,
    };
    let (experts, rows) = (tensor.shape[0], tensor.shape[1]);
    let by_row = |bytes: Vec<u8>| {
        let shape = [experts, rows, bytes.len() / (experts * rows)];
        Tensor::new(bytes, DType::U8, &shape)
    };
    Ok(<[_; 2]>::from(mxfp4::quantize(weights)?).map(by_row))
}

impl<B: Backend> Loader<'_, B> {
    fn buffer(&self, tensor: Tensor) -> Result<Buffer<B>> {
        let mut buffer = Buffer::zeros(self.backend, tensor.dtype, &tensor.shape)?;
        self.backend.write(tensor.as_ref(), buffer.view_mut())?;
        Ok(buffer)
    }

    fn vector(&self, name: &str, shape: &[usize]) -> Result<Buffer<B>> {
        self.buffer(self.source.tensor(name, shape)?)
    }

    fn matrix(&self, tensor: Tensor) -> Result<Weights<'static, B>> {
        Ok(Weights::from_bytes(self.backend, tensor.dtype, &tensor.shape.clone(), tensor)?)
    }

    /// One product from projections of the same input, given by name and rows. `join` makes one matrix of their
    /// weights, and one vector of their biases.
    fn joined<const N: usize>(
        &self,
        prefix: &str,
        parts: [(&str, usize); N],
        columns: usize,
        bias: bool,
        join: impl Fn(&[Tensor; N]) -> Result<Tensor>,
    ) -> Result<Linear<B>> {
        let whole = |suffix: &str, rest: &[usize]| {
            let part =
                |(name, rows)| self.source.tensor(&format!("{prefix}.{name}.{suffix}"), &[&[rows], rest].concat());
            join(&parts.map(part).into_iter().collect::<Result<Vec<_>>>()?.as_chunks().0[0])
        };
        let bias = bias.then(|| self.buffer(whole("bias", &[])?)).transpose()?;
        Ok(Linear { weights: self.matrix(whole("weight", &[columns])?)?, bias })
    }

    fn linear(&self, prefix: &str, name: &str, [rows, columns]: [usize; 2], bias: bool) -> Result<Linear<B>> {
        self.joined(prefix, [(name, rows)], columns, bias, |[only]| Ok(only.clone()))
    }

    /// The experts of the layer at `prefix`.
    pub fn experts(&self, prefix: &str, projection: Projection) -> Result<Weights<'static, B>> {
        let Config { experts, hidden, intermediate, family, .. } = *self.config;
        let (shape @ [_, rows, columns], oss_name, granite_name) = match projection {
            Projection::GateUp => ([experts, 2 * intermediate, hidden], "gate_up_proj", "input_linear"),
            Projection::Down => ([experts, hidden, intermediate], "down_proj", "output_linear"),
        };
        let name = match family {
            Family::GptOss => format!("{prefix}.mlp.experts.{oss_name}"),
            _ => format!("{prefix}.block_sparse_moe.{granite_name}.weight"),
        };
        let named = |error| match error {
            tokwren::Error::Invalid { message, .. } => {
                Error::Checkpoint(format!("tensor {name} cannot be MXFP4: {message}"))
            }
            other => other.into(),
        };
        let paired = |tensor: Tensor| {
            if family == Family::GraniteMoe && projection == Projection::GateUp {
                tensor.pair_halves(1, rows)
            } else {
                tensor
            }
        };

        let [blocks, scales] = if self.source.has(&format!("{name}_blocks")) {
            let by_block = [experts, rows, columns / mxfp4::BLOCK, mxfp4::BLOCK / 2];
            [
                self.source.tensor(&format!("{name}_blocks"), &by_block)?,
                self.source.tensor(&format!("{name}_scales"), &by_block[..3])?,
            ]
        } else {
            let tensor = match family {
                Family::GptOss => self.source.tensor(&name, &[experts, columns, rows])?.transposed(),
                _ => self.source.tensor(&name, &shape)?,
            };
            match self.quantize {
                None => return self.matrix(paired(tensor)),
                Some(Quantize::Mxfp4) => quantized(&tensor).map_err(named)?.map(paired),
            }
        };
        Weights::from_mxfp4(self.backend, &shape, blocks.as_ref(), scales.as_ref()).map_err(named)
    }

    fn layer(
        &self,
        prefix: &str,
        experts: &impl Fn(&str, Projection) -> Result<Weights<'static, B>>,
    ) -> Result<Layer<B>> {
        let Config { hidden, intermediate, q_heads, kv_heads, head_dim, attention_bias, mlp_bias, family, .. } =
            *self.config;
        let (attention, oss) = (format!("{prefix}.self_attn"), family == Family::GptOss);
        let (router, gate_up, down) = if family == Family::Llama {
            let parts = [("mlp.gate_proj", intermediate), ("mlp.up_proj", intermediate)];
            let paired = |both: &[Tensor; 2]| Ok(Tensor::stack(both)?.pair_halves(0, 2 * intermediate));
            let gate_up = self.joined(prefix, parts, hidden, mlp_bias, paired)?;
            (None, gate_up, self.linear(prefix, "mlp.down_proj", [hidden, intermediate], mlp_bias)?)
        } else {
            let stack = |projection, bias: &str, rows| -> Result<_> {
                let bias = oss
                    .then(|| self.vector(&format!("{prefix}.mlp.experts.{bias}"), &[self.config.experts, rows]))
                    .transpose()?;
                Ok(Linear { weights: experts(prefix, projection)?, bias })
            };
            let router = if oss { "mlp.router" } else { "block_sparse_moe.router.layer" };
            (
                Some(self.linear(prefix, router, [self.config.experts, hidden], oss)?),
                stack(Projection::GateUp, "gate_up_proj_bias", 2 * intermediate)?,
                stack(Projection::Down, "down_proj_bias", hidden)?,
            )
        };
        let qkv = [("q_proj", q_heads * head_dim), ("k_proj", kv_heads * head_dim), ("v_proj", kv_heads * head_dim)];
        // The dimensions that rotate together are made adjacent, so that the product which makes them can rotate them.
        let rotatable = |[q, k, v]: &[Tensor; 3]| {
            Tensor::stack(&[q.pair_halves(0, head_dim), k.pair_halves(0, head_dim), v.clone()])
        };
        Ok(Layer {
            attention_gain: self.vector(&format!("{prefix}.input_layernorm.weight"), &[hidden])?,
            qkv: self.joined(&attention, qkv, hidden, attention_bias, rotatable)?,
            sinks: oss.then(|| self.vector(&format!("{attention}.sinks"), &[q_heads])).transpose()?,
            output: self.linear(&attention, "o_proj", [hidden, q_heads * head_dim], attention_bias)?,
            mlp_gain: self.vector(&format!("{prefix}.post_attention_layernorm.weight"), &[hidden])?,
            router,
            gate_up,
            down,
        })
    }

    /// The whole model, with `experts` in the place of [`Self::experts`].
    pub fn model(&self, experts: impl Fn(&str, Projection) -> Result<Weights<'static, B>>) -> Result<Model<B>> {
        let table = |name| self.matrix(self.source.tensor(name, &[self.config.vocabulary, self.config.hidden])?);
        Ok(Model {
            config: self.config.clone(),
            embedding: table("model.embed_tokens.weight")?,
            layers: (0..self.config.layers())
                .map(|index| self.layer(&format!("model.layers.{index}"), &experts))
                .collect::<Result<_>>()?,
            final_gain: self.vector("model.norm.weight", &[self.config.hidden])?,
            head: (!self.config.tied).then(|| table("lm_head.weight")).transpose()?,
        })
    }

    /// About how much of the device's memory the weights will take.
    pub fn bytes(&self) -> Result<usize> {
        let Config { vocabulary, hidden, experts, tied, .. } = *self.config;
        let size = self.source.tensor("model.norm.weight", &[hidden])?.dtype.size();
        let packed = self.quantize.is_some() || self.source.has("model.layers.0.mlp.experts.down_proj_blocks");
        let (dense, per_expert) = self.config.parameters();
        Ok((dense + usize::from(!tied) * vocabulary * hidden) * size
            + experts * if packed { per_expert * 17 / 32 } else { per_expert * size })
    }
}
