//! The choice among the kernels, on devices that are not at hand.

use super::path::{Method, Path};
use crate::{
    DType,
    instance::Owner,
    layout::RawView,
    ops::plans::ProductPlan,
    weights::{Matrix, Storage},
    wgpu::runtime::{Device, Matrices},
};

/// A product in bf16 over 4,096 columns, in which a token takes one expert in eight.
pub fn plan(tokens: usize, experts: usize, rows: usize) -> ProductPlan {
    let columns = 4096;
    let view = |shape: &[usize]| RawView::contiguous(0, DType::BF16, shape).unwrap();
    let storage = Storage::Plain(view(&[experts, rows, columns]));
    ProductPlan {
        x: view(&[tokens, 1, columns]),
        norm: None,
        precision: DType::BF16,
        weights: Matrix { experts, rows, columns, storage, owner: Owner::ANYONE, settled: true },
        bias: None,
        swiglu: None,
        scale: 1.0,
        soft_cap: None,
        accumulate: false,
        out: view(&[tokens, experts.div_ceil(8), rows]),
    }
}

fn method(side: Option<usize>, plan: ProductPlan) -> Method {
    let matrices = side.map(|side| Matrices { side, subgroups: 8 });
    Path::choose(&Device::imagined(32 << 10, matrices), &plan).method
}

#[test]
fn one_token_always_streams() {
    for side in [None, Some(8), Some(16)] {
        assert!(matches!(method(side, plan(1, 1, 200_000)), Method::Stream));
        assert!(matches!(method(side, plan(1, 32, 5760)), Method::Stream));
    }
}

#[test]
fn a_few_tokens_take_only_fast_matrices_and_only_for_many_weights() {
    assert!(matches!(method(Some(16), plan(8, 1, 14_336)), Method::Matrix(_)));
    assert!(matches!(method(Some(16), plan(8, 1, 256)), Method::Stream));
    assert!(matches!(method(Some(8), plan(8, 1, 14_336)), Method::Stream));
}

#[test]
fn many_tokens_take_matrices_unless_there_are_none_or_they_must_stay_f32() {
    let prompt = plan(512, 1, 256);
    assert!(matches!(method(Some(8), prompt), Method::Matrix(_)));
    assert!(matches!(method(None, prompt), Method::Tiled));
    assert!(matches!(method(Some(16), ProductPlan { precision: DType::F32, ..prompt }), Method::Tiled));
}
