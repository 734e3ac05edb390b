//! Attention: the cases that the contract spells out, and the shapes that take each path.

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, DType, Workspace, ops};

use crate::{
    array::{Array, FLOATS},
    placed::{Layout, Placed},
    problems::{
        Inputs, Problem,
        attention::{Attention, Shape},
        run_once, solve,
    },
    suite::Suite,
};

/// Every query is (1, 0, 0, …) with a scale of 1, so that `score` and `value` of a key are just those.
fn scripted(
    rng: &mut Rng,
    shape: &Shape,
    window: Option<usize>,
    score: impl Fn(usize) -> f64,
    value: impl Fn(usize) -> f64,
) -> Attention {
    let problem = Attention { scale: Some(1.0), window, ..Attention::new(rng, shape) };
    let q = problem.inputs["q"].map(|index, _| f64::from(index % shape.dim == 0));
    problem.with("q", q).fill("k", |key, _, _| score(key)).fill("v", |key, _, _| value(key))
}

fn small(lengths: &[usize]) -> Shape {
    Shape::decode(8, 2, 64, lengths)
}

fn spelled_out<B: Backend>(suite: &mut Suite<B>) {
    suite.known("attention/one-key-among-nan", |rng| scripted(rng, &small(&[1, 40]), None, |_| 0.5, |_| 3.0), |_| 3.0);
    suite.known(
        "attention/empty-sequence",
        |rng| scripted(rng, &small(&[3, 0]), None, |_| 0.5, |_| 3.0),
        |i| if i < 512 { 3.0 } else { 0.0 },
    );
    suite.known("attention/very-low-score", |rng| scripted(rng, &small(&[1]), None, |_| -1e5, |_| 1.0), |_| 1.0);
    for keys in [1, 16, 100, 600, 1000, 2500, 20_000] {
        let sinks = Array::filled(DType::F32, &[8], (keys as f64).ln());
        suite.known(
            format!("attention/sink-counts-once-{keys}"),
            move |rng| scripted(rng, &small(&[keys]), None, |_| 0.0, |_| 1.0).with("sinks", sinks),
            |_| 0.5,
        );
    }
    for (window, first) in [(None, 0), (Some(1500), 548)] {
        let edges =
            (0..=2048).step_by(128).chain([16, 1000, 1008]).flat_map(|edge: usize| [edge.saturating_sub(1), edge]);
        let places: Vec<_> = edges.chain([first]).filter(|place| (first..2048).contains(place)).collect();
        suite.custom(format!("attention/dominant-key-at-edges-from-{first}"), move |backend, rng| {
            places.into_iter().try_for_each(|place| {
                let problem = scripted(
                    rng,
                    &Shape::decode(4, 1, 64, &[2048]),
                    window,
                    |key| 60.0 * f64::from(key == place),
                    |key| (key % 251) as f64,
                );
                let value = solve(backend, &problem, &[Layout::RowMajor], rng)?[0].get(0);
                ensure!((value - (place % 251) as f64).abs() < 1e-6, "key {place} gave {value}");
                Ok(())
            })
        });
    }
    suite.known(
        "attention/window-edge",
        |rng| Attention {
            window: Some(128),
            ..scripted(rng, &small(&[129]), None, |_| 1.0, |key| f64::from(key == 0))
        },
        |_| 0.0,
    );
    suite.known(
        "attention/soft-cap-of-a-huge-score",
        |rng| Attention {
            soft_cap: Some(50.0),
            lse: true,
            ..scripted(rng, &small(&[2]), None, |key| 5000.0 + 3000.0 * key as f64, |key| key as f64)
        },
        |_| 0.5,
    );
    suite.known(
        "attention/long-f16-sum",
        |rng| scripted(rng, &Shape::decode(1, 1, 16, &[100_000]).of(DType::F16), None, |_| 2.0, |_| 1000.0),
        |_| 1000.0,
    );
    suite.custom("attention/packed-qkv-and-mixed-cache-orders", |backend, rng| {
        let problem = Attention::new(rng, &Shape { page: None, ..small(&[37, 37]) });
        let inputs = Inputs::place(
            backend,
            &problem.inputs,
            |name, _| if name == "k" { Layout::Swapped } else { Layout::RowMajor },
            rng,
        )?;
        let q = &problem.inputs["q"];
        let qkv = Array::from_fn(q.dtype, &[2, 12, 64], |i| {
            if i % 768 < 512 { q.get(i / 768 * 512 + i % 768) } else { f64::NAN }
        });
        let (qkv, mut out) = (
            Placed::new(backend, &qkv, Layout::RowMajor, rng)?,
            Placed::new(backend, &problem.outputs()[0], Layout::RowMajor, rng)?,
        );
        let op = ops::Attention::new(qkv.view().narrow(1, 0..8)?, inputs.get("k"), inputs.get("v"), out.view_mut());
        let mut workspace = Workspace::new(backend, &[op.need()])?;
        backend.attention(op, &mut workspace)?;
        problem.verify(&[out.fetch(backend)?])
    });
}

/// Whatever the device holds, only the sequence or row at fault may suffer.
fn faults<B: Backend>(suite: &mut Suite<B>) {
    for (path, queries) in [("decode", 1), ("prefill", 70)] {
        let three = move |rng: &mut Rng| Attention {
            lse: true,
            ..Attention::new(rng, &Shape { sequences: vec![(3000, queries); 3], ..small(&[]) })
        };
        let changed = |problem: Attention, name, at: usize, value: f64| {
            let array = problem.inputs[name].map(|index, old| if index == at { value } else { old });
            problem.with(name, array)
        };
        for (which, page) in [("negative", -1.0), ("too-high", 564.0)] {
            suite.case(format!("attention/{which}-page-in-{path}"), move |rng| {
                changed(three(rng), "page_table", 188 + 187, page)
            });
        }
        suite.case(format!("attention/length-past-the-table-in-{path}"), move |rng| {
            changed(three(rng), "lengths", 1, 3009.0)
        });
        suite.case(format!("attention/negative-length-in-{path}"), move |rng| changed(three(rng), "lengths", 1, -5.0));
        suite.case(format!("attention/nan-query-in-{path}"), move |rng| changed(three(rng), "q", 3, f64::NAN));
        suite.case(format!("attention/freed-page-outside-the-window-in-{path}"), move |rng| {
            Attention { window: Some(100), ..changed(three(rng), "page_table", 175, -1.0) }.poisoned()
        });
    }
    suite.custom("attention/rubbish-indices-stay-in-bounds", |backend, rng| {
        let mut problem =
            Attention::new(rng, &Shape { sequences: vec![(900, 1), (40, 30), (5, 2), (700, 3)], ..small(&[]) });
        problem.window = Some(50);
        for _ in 0..20 {
            let mut rubbish = |shape: &[usize]| {
                Array::from_fn(DType::I32, shape, |_| (rng.i32(..) >> [0, 22, 26][rng.usize(..3)]).into())
            };
            for (name, shape) in [
                ("lengths", &[4][..]),
                ("starts", &[4]),
                ("query_offsets", &[5]),
                ("query_positions", &[36]),
                ("page_table", &[4, 57]),
            ] {
                problem.inputs.insert(name, rubbish(shape));
            }
            run_once(backend, &problem, rng)?;
        }
        Ok(())
    });
}

fn shapes<B: Backend>(suite: &mut Suite<B>) {
    let mut add = |name: String, shape: Shape| {
        suite.case(format!("attention/{name}"), move |rng| Attention::new(rng, &shape).poisoned())
    };
    let mixed = vec![(700, 1), (150, 150), (0, 0), (33, 4), (2100, 1), (90, 19)];
    for ratio in [1, 5, 7, 16, 64] {
        add(
            format!("ratio-{ratio}"),
            Shape { sequences: vec![(1300, 1), (77, 2), (40, 17)], ..Shape::decode(2 * ratio, 2, 64, &[]) },
        );
    }
    for (dim, dtype) in [8, 40, 96, 128, 256].into_iter().flat_map(|dim| FLOATS.map(|dtype| (dim, dtype))) {
        add(
            format!("head-{dim}-{dtype}"),
            Shape { sequences: mixed.clone(), ..Shape::decode(4, 1, dim, &[]).of(dtype) },
        );
    }
    for page in [None, Some(1), Some(4), Some(256)] {
        add(format!("page-{}", page.unwrap_or(0)), Shape { page, sequences: mixed.clone(), ..small(&[]) });
    }
    for (dtype, cache) in
        [DType::F16, DType::BF16].into_iter().flat_map(|dtype| [(dtype, DType::E4M3), (dtype, DType::E5M2)])
    {
        add(format!("{cache}-under-{dtype}"), Shape { dtype, cache, sequences: mixed.clone(), ..small(&[]) });
    }
    for (dtype, cache) in [(DType::F32, DType::F32), (DType::F16, DType::F16), (DType::BF16, DType::E4M3)] {
        add(
            format!("key-packed-{cache}"),
            Shape { dtype, cache, key_packed: true, sequences: mixed.clone(), ..small(&[]) },
        );
    }
    for keys in [50, 700, 2500] {
        add(format!("eleven-kv-heads-{keys}-keys"), Shape::decode(22, 11, 32, &[keys]));
    }
    add("many-ragged-sequences".into(), small(&(0..300).map(|index| 6000 / (index + 1)).collect::<Vec<_>>()));
    add("no-tokens".into(), Shape { sequences: vec![(5, 0)], ..small(&[]) });
    for cache in [DType::E4M3, DType::E5M2] {
        suite.case(format!("attention/every-{cache}-code"), move |rng| {
            let problem = Attention::new(rng, &Shape { cache, page: None, ..Shape::decode(1, 1, 8, &[1; 256]) });
            let codes = Array {
                bytes: (0..=255).flat_map(|code| [code; 8]).collect::<Vec<_>>().into(),
                ..problem.inputs["v"].clone()
            };
            problem.with("v", codes)
        });
    }
}

pub(super) fn add<B: Backend>(suite: &mut Suite<B>) {
    spelled_out(suite);
    faults(suite);
    shapes(suite);
}
