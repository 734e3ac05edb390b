//! Wrong calls are refused with a message that names the cause, and write nothing.

use anyhow::ensure;
use tokwren::{
    Backend, Buffer,
    DType::{self, BF16, E4M3, F16, F32, I32, U8, U64},
    Need, Result, View, ViewMut, Weights, Workspace,
    ops::*,
};

use crate::suite::Suite;

const BYTES: usize = 1 << 16;

/// Makes views of any dtype and shape: inputs of zeros, and outputs that are carved from marked memory.
struct Arena<'a, B: Backend> {
    backend: &'a B,
    inputs: &'a [Buffer<B>],
    outputs: Vec<Option<ViewMut<'a, B>>>,
    workspace: Workspace<'a, B>,
}

const DTYPES: [DType; 6] = [F32, F16, BF16, E4M3, I32, U64];

fn column(dtype: DType) -> usize {
    DTYPES.iter().position(|&known| known == dtype).unwrap_or(0)
}

impl<'a, B: Backend> Arena<'a, B> {
    fn input(&self, dtype: DType, shape: &[usize]) -> Result<View<'a, B>> {
        self.inputs[column(dtype)].view().narrow(0, 0..shape.iter().product())?.reshape(shape)
    }

    fn output(&mut self, dtype: DType, shape: &[usize]) -> Result<ViewMut<'a, B>> {
        let rest = self.outputs[column(dtype)].take().expect("what is left is always put back");
        let (taken, rest) = rest.split(0, shape.iter().product())?;
        self.outputs[column(dtype)] = Some(rest);
        taken.reshape(shape)
    }

    fn attend(
        &mut self,
        q: &[usize],
        (dtype, cache): (DType, &[usize]),
        set: impl FnOnce(Attention<'a, B>, &Self) -> Result<Attention<'a, B>>,
    ) -> Result<()> {
        let op = Attention::new(
            self.input(BF16, q)?,
            self.input(dtype, cache)?,
            self.input(dtype, cache)?,
            self.output(BF16, q)?,
        );
        self.backend.attention(set(op, self)?, &mut self.workspace)
    }

    fn top_k(&mut self, columns: usize, k: usize, temperature: f32) -> Result<()> {
        let op = TopK::new(self.input(F32, &[2, columns])?, self.output(F32, &[2, k])?, self.output(I32, &[2, k])?);
        self.backend.top_k(op.temperature(temperature), &mut self.workspace)
    }

    fn sample(&mut self, set: impl FnOnce(Sample<'a, B>) -> Sample<'a, B>) -> Result<()> {
        let op = Sample::new(
            self.input(F32, &[2, 2000])?,
            self.input(U64, &[2])?,
            self.input(I32, &[2])?,
            self.output(I32, &[2])?,
        );
        self.backend.sample(set(op), &mut self.workspace)
    }

    fn layer(&mut self, down: [usize; 3], top_k: usize) -> Result<()> {
        let (gate_up, down) =
            (Weights::borrow(self.input(BF16, &[4, 16, 32])?)?, Weights::borrow(self.input(BF16, &down)?)?);
        let routing = Routing::top_k(self.input(F32, &[2, 4])?, top_k);
        let op = Moe::residual(self.output(F32, &[2, 32])?, &gate_up, &down, SwiGlu::SILU, routing);
        self.backend.moe(op, &mut self.workspace)
    }

    fn packed(&self, code: u8, scale: u8) -> Result<()> {
        Weights::from_mxfp4(self.backend, &[2, 1, 64], &[code; 64], &[127, 127, 127, scale]).map(drop)
    }
}

type Refusal<B> = (&'static str, fn(&mut Arena<B>) -> Result<()>);

fn refusals<B: Backend>() -> Vec<Refusal<B>> {
    const Q: &[usize] = &[2, 4, 16];
    const CACHE: (DType, &[usize]) = (BF16, &[2, 2, 8, 16]);
    vec![
        ("attention: q has 3 heads, which is not a multiple of the cache's 2", |a| {
            a.attend(&[2, 3, 16], CACHE, |op, _| Ok(op))
        }),
        ("attention: q has 4 heads, which is not a multiple of the cache's 0", |a| {
            a.attend(Q, (BF16, &[2, 0, 8, 16]), |op, _| Ok(op))
        }),
        ("attention: q has shape [2, 4, 8], expected [2, 4, 16]", |a| a.attend(&[2, 4, 8], CACHE, |op, _| Ok(op))),
        ("attention: q has shape [8, 16], expected [tokens, heads, head_dim]", |a| {
            a.attend(&[8, 16], CACHE, |op, _| Ok(op))
        }),
        ("attention: head_dim is 12, expected a multiple of 8", |a| {
            a.attend(&[2, 4, 12], (BF16, &[2, 2, 8, 12]), |op, _| Ok(op))
        }),
        ("attention: head_dim is 264, and the limit is 256", |a| {
            a.attend(&[2, 4, 264], (BF16, &[2, 2, 8, 264]), |op, _| Ok(op))
        }),
        ("attention: q is bf16 and k is f16", |a| a.attend(Q, (F16, CACHE.1), |op, _| Ok(op))),
        ("attention: q has 3 tokens for 2 sequences", |a| a.attend(&[3, 4, 16], CACHE, |op, _| Ok(op))),
        ("attention: lengths is f32, expected i32", |a| {
            a.attend(Q, CACHE, |op, a| Ok(op.lengths(a.input(F32, &[2])?)))
        }),
        ("attention: sinks has shape [2], expected [4]", |a| {
            a.attend(Q, CACHE, |op, a| Ok(op.sinks(a.input(F32, &[2])?)))
        }),
        ("attention: k_scale is for an 8-bit cache", |a| {
            a.attend(Q, CACHE, |op, a| Ok(op.k_scale(a.input(F32, &[1])?)))
        }),
        ("attention: window is 0", |a| a.attend(Q, CACHE, |op, _| Ok(op.window(0)))),
        ("attention: soft_cap is -1", |a| a.attend(Q, CACHE, |op, _| Ok(op.soft_cap(-1.0)))),
        ("attention: scale is NaN", |a| a.attend(Q, CACHE, |op, _| Ok(op.scale(f32::NAN)))),
        ("attention: k has pages of 6 slots", |a| {
            a.attend(Q, (BF16, &[2, 2, 6, 16]), |op, a| Ok(op.page_table(a.input(I32, &[2, 1])?)))
        }),
        ("attention: workspace has", |a| a.attend(Q, CACHE, |op, _| Ok(op))),
        ("write_cache: slots has shape [3], expected [2]", |a| {
            let (new, k, v) = (a.input(BF16, &[2, 2, 16])?, a.output(E4M3, CACHE.1)?, a.output(E4M3, CACHE.1)?);
            a.backend.write_cache(WriteCache::new(new, new, k, v, a.input(I32, &[3])?))
        }),
        ("rotate: cos has 9 pairs, but a head of 16 has room for 8", |a| {
            let table = a.input(F32, &[5, 9])?;
            a.backend.rotate(a.output(F16, Q)?, Rotation::new(table, table, a.input(I32, &[2])?))
        }),
        ("product: x has stride 2 on its last axis, expected 1", |a| {
            let (weights, x) = (Weights::borrow(a.input(BF16, &[8, 32])?)?, a.input(F32, &[32, 2])?.transpose(0, 1)?);
            a.backend.product(Product::dense(x, &weights, a.output(F32, &[2, 8])?), &mut a.workspace)
        }),
        ("product: SwiGLU needs pairs of rows, but the weights have 7", |a| {
            let (weights, x) = (Weights::borrow(a.input(BF16, &[7, 32])?)?, a.input(F32, &[2, 32])?);
            a.backend
                .product(Product::dense(x, &weights, a.output(F32, &[2, 3])?).swiglu(SwiGlu::SILU), &mut a.workspace)
        }),
        ("moe: down has shape [4, 32, 16], but gate_up calls for [4, 32, 8]", |a| a.layer([4, 32, 16], 2)),
        ("moe: top_k is 5, but there are 4 experts", |a| a.layer([4, 32, 8], 5)),
        ("weights: scale 255 of expert 1, row 0, block 1 is NaN", |a| a.packed(0, 255)),
        ("weights: scale 253 of expert 1, row 0, block 1 makes a weight overflow f32", |a| a.packed(0x60, 253)),
        ("weights: rows of 48 weights are not a multiple of 32", |a| {
            Weights::from_mxfp4(a.backend, &[2, 48], &[0; 48], &[0; 3]).map(drop)
        }),
        ("weights: there are 10 bytes, but the shape and dtype need 12", |a| {
            Weights::from_bytes(a.backend, F16, &[2, 3], [0; 10]).map(drop)
        }),
        ("softmax: out has shape [2, 4], expected [2, 5] or longer on axis 1", |a| {
            a.backend.softmax(Softmax::new(a.input(F32, &[2, 5])?, 1, a.output(F32, &[2, 4])?), &mut a.workspace)
        }),
        ("softmax: axis is 2, but x has shape [2, 5]", |a| {
            a.backend.softmax(Softmax::in_place(a.output(F32, &[2, 5])?, 2), &mut a.workspace)
        }),
        ("top_k: k, the last axis of ids, is 9, expected 1 to 8", |a| a.top_k(8, 9, 1.0)),
        ("top_k: k, the last axis of ids, is 0", |a| a.top_k(8, 0, 1.0)),
        ("top_k: k is 1025, and the limit is 1024", |a| a.top_k(2000, 1025, 1.0)),
        ("top_k: temperature is 0", |a| a.top_k(8, 2, 0.0)),
        ("sample: top_p is 1.5, expected 0 to 1", |a| a.sample(|op| op.top_p(1.5))),
        ("sample: top_k is 1500, expected 0 to 1024", |a| a.sample(|op| op.top_k(1500))),
        ("workspace: Product { rows: 4194305, inputs: 1 } is past", |a| {
            Workspace::new(a.backend, &[Need::Product { rows: limits::ROWS + 1, inputs: 1 }]).map(drop)
        }),
        ("view: shape [18446744073709551615, 2]", |a| Buffer::zeros(a.backend, U8, &[usize::MAX, 2]).map(drop)),
        ("out of memory", |a| Buffer::zeros(a.backend, U8, &[1 << 60]).map(drop)),
    ]
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    for (index, (expected, call)) in refusals::<B>().into_iter().enumerate() {
        suite.custom(
            format!("refusal/{index}-{}", expected.split([':', ' ']).next().unwrap_or_default()),
            move |backend, _| {
                let buffers = || {
                    DTYPES
                        .iter()
                        .map(|&dtype| Buffer::zeros(backend, dtype, &[BYTES / dtype.size()]))
                        .collect::<Result<Vec<_>>>()
                };
                let (inputs, mut outputs, mut bytes) = (buffers()?, buffers()?, vec![0xa5u8; BYTES]);
                outputs.iter_mut().try_for_each(|output| backend.write(&bytes, output.view_mut()))?;
                let (views, workspace) =
                    (outputs.iter_mut().map(|output| Some(output.view_mut())).collect(), Workspace::new(backend, &[])?);
                let message = call(&mut Arena { backend, inputs: &inputs, outputs: views, workspace })
                    .err()
                    .map(|error| error.to_string());
                ensure!(
                    message.as_ref().is_some_and(|message| message.starts_with(expected)),
                    "got {message:?}, expected {expected:?}"
                );
                outputs.iter().try_for_each(|output| {
                    backend.read(output.view(), &mut bytes)?;
                    ensure!(bytes.iter().all(|&byte| byte == 0xa5), "the refused call wrote to its output");
                    Ok(())
                })
            },
        );
    }
}
