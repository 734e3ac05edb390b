//! The engine's own loop, on the tiny model: admission, pages and the kept cache.

mod support;

use std::collections::BTreeMap;

use tokwren::{Cpu, DType};
use tokwren_engine::{Checkpoint, Engine, Options, Request, Token};

/// The two ways to run: waiting for each step's tokens, and a step ahead of them, as on a GPU.
const AHEAD: [bool; 2] = [false, true];

fn with_engine<T>(max_batch: usize, ahead: bool, work: impl FnOnce(&mut Engine<Cpu>) -> T) -> T {
    let (model, mut cpu, mut options) = (support::model(), Cpu::with_threads(1).unwrap(), Options::default());
    (options.kv_dtype, options.context, options.max_batch, options.step_tokens) =
        (DType::F32, Some(256), max_batch, Some(48));
    let mut engine = Engine::load(&mut cpu, &Checkpoint::open(model.path()).unwrap(), &options).unwrap();
    engine.run_ahead(ahead);
    work(&mut engine)
}

/// The tokens of each request, in the order in which they were submitted.
fn tokens(engine: &mut Engine<Cpu>, requests: impl IntoIterator<Item = Request>) -> Vec<Vec<Token>> {
    let mut answers: BTreeMap<_, _> =
        requests.into_iter().map(|request| (engine.submit(request).unwrap(), Vec::new())).collect();
    while !engine.is_idle() {
        engine.step().unwrap().iter().for_each(|&token| answers.get_mut(&token.request).unwrap().push(token));
    }
    answers.into_values().collect()
}

fn finish(engine: &mut Engine<Cpu>, requests: impl IntoIterator<Item = Request>) -> Vec<Vec<u32>> {
    tokens(engine, requests).iter().map(|answer| answer.iter().map(|token| token.id).collect()).collect()
}

fn random_ids(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..257)).collect()
}

#[test]
fn many_prompts_pass_through_a_small_cache_as_if_alone() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut request = |_| {
        let len = rng.usize(1..255).div_ceil(rng.usize(1..8));
        let mut request = Request::new(random_ids(rng, len), rng.usize(1..12));
        request.log_probabilities = true;
        request
    };
    let requests: Vec<_> = (0..500).map(&mut request).collect();
    let (together, pages) = with_engine(8, true, |engine| (tokens(engine, requests.clone()), engine.pages_in_use()));
    assert_eq!(pages, 0);
    with_engine(1, false, |engine| {
        for (request, answer) in requests.into_iter().zip(together) {
            let ids: Vec<_> = answer.iter().map(|token| token.id).collect();
            let alone = engine.score(&[&request.prompt[..], &ids].concat(), false).unwrap();
            for (token, alone) in answer.iter().zip(&alone[request.prompt.len() - 1..]) {
                assert!((token.log_probability.unwrap() - alone).abs() < 1e-3, "{token:?} against {alone}");
            }
            assert_eq!(finish(engine, [request]), [ids]);
        }
    });
}

#[test]
fn running_ahead_changes_no_answer_when_stop_ids_come() {
    let rng = &mut fastrand::Rng::with_seed(3);
    let mut request = |seed| {
        let len = rng.usize(1..60);
        let mut request = Request::new(random_ids(rng, len), rng.usize(1..40));
        (request.sampling.temperature, request.sampling.seed, request.stop_ids) = (2.0, seed, random_ids(rng, 20));
        request.log_probabilities = seed % 20 == 0;
        request
    };
    let requests: Vec<_> = (0..100).map(&mut request).collect();
    for max_batch in [1, 4] {
        let run = |engine: &mut Engine<Cpu>| (finish(engine, requests.clone()), engine.pages_in_use());
        let [waiting, ahead] = AHEAD.map(|ahead| with_engine(max_batch, ahead, run));
        let stopped = waiting.0.iter().zip(&requests).filter(|(ids, request)| ids.len() < request.max_tokens).count();
        assert!(stopped > 30 && waiting.1 == 0, "{stopped} stopped early, and {} pages are held", waiting.1);
        assert_eq!(ahead, waiting);
    }
}

#[test]
fn a_kept_cache_rewinds_to_any_point() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let mut first = Request::new(random_ids(rng, 200), 50);
    let answer = with_engine(1, false, |engine| finish(engine, [first.clone()])).remove(0);
    (first.keep_cache, first.stop_ids) = (true, vec![answer[4]]);
    let all = [&first.prompt[..], &answer].concat();
    // Before the window's pages were freed, within them, the whole prompt, and past the stop.
    for (shared, ahead) in [0, 10, 150, 185, 195, 200, 208].into_iter().flat_map(|shared| AHEAD.map(|on| (shared, on)))
    {
        let second = Request::new([&all[..shared], &random_ids(rng, 7)].concat(), 20);
        let resumed = with_engine(1, ahead, |engine| {
            finish(engine, [first.clone()]);
            assert!(engine.pages_in_use() <= 13 + 3, "a windowed layer keeps only its window");
            finish(engine, [second.clone()])
        });
        assert_eq!(resumed, with_engine(1, false, |engine| finish(engine, [second])), "{shared} shared tokens");
    }
}
