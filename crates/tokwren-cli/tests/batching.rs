//! The engine's own loop, on the tiny model: admission, pages and the kept cache.

mod support;

use std::collections::BTreeMap;

use tokwren::{Cpu, DType};
use tokwren_engine::{Checkpoint, Engine, Options, Request};

fn with_engine<T>(max_batch: usize, work: impl FnOnce(&mut Engine<Cpu>) -> T) -> T {
    let (model, mut cpu, mut options) = (support::model(), Cpu::with_threads(1).unwrap(), Options::default());
    (options.kv_dtype, options.context, options.max_batch, options.step_tokens) =
        (DType::F32, Some(256), max_batch, Some(48));
    work(&mut Engine::load(&mut cpu, &Checkpoint::open(model.path()).unwrap(), &options).unwrap())
}

/// The tokens of each request, in the order in which they were submitted.
fn finish(engine: &mut Engine<Cpu>, requests: impl IntoIterator<Item = Request>) -> Vec<Vec<u32>> {
    let mut answers: BTreeMap<_, _> =
        requests.into_iter().map(|request| (engine.submit(request).unwrap(), Vec::new())).collect();
    while !engine.is_idle() {
        engine.step().unwrap().iter().for_each(|token| answers.get_mut(&token.request).unwrap().push(token.id));
    }
    answers.into_values().collect()
}

fn random_ids(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..257)).collect()
}

#[test]
fn many_prompts_pass_through_a_small_cache_as_if_alone() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut request = |_| {
        let len = rng.usize(1..255).div_ceil(rng.usize(1..8));
        Request::new(random_ids(rng, len), rng.usize(1..12))
    };
    let requests: Vec<_> = (0..500).map(&mut request).collect();
    let together = with_engine(8, |engine| (finish(engine, requests.clone()), engine.pages_in_use()));
    assert_eq!(together, (with_engine(1, |engine| finish(engine, requests)), 0));
}

#[test]
fn a_kept_cache_rewinds_to_any_point() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let mut first = Request::new(random_ids(rng, 200), 5);
    first.keep_cache = true;
    // Before the window's pages were freed, within them, and the whole prompt.
    for shared in [0, 10, 150, 185, 195, 200] {
        let second = Request::new([&first.prompt[..shared], &random_ids(rng, 7)].concat(), 20);
        let resumed = with_engine(1, |engine| {
            finish(engine, [first.clone()]);
            assert!(engine.pages_in_use() <= 13 + 3, "a windowed layer keeps only its window");
            finish(engine, [second.clone()])
        });
        assert_eq!(resumed, with_engine(1, |engine| finish(engine, [second])), "{shared} shared tokens");
    }
}
