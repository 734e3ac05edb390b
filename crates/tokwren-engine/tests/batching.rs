//! The engine's loop on each back end: admission, pages, running ahead, cancelling and reusing the cache.

mod support;
mod tiny;

use fastrand::Rng;
use support::*;
use tiny::{HIDDEN, Tiny};
use tokwren::Backend;
use tokwren_engine::{Checkpoint, Engine, Finish, Request};

const PAGE: usize = 16;

fn mixed_requests(count: usize) -> Vec<Request> {
    let mut rng = Rng::with_seed(1);
    let mut requests = Vec::new();
    for _ in 0..count {
        let len = rng.usize(1..CONTEXT - 1).div_ceil(rng.usize(1..8));
        requests.push(Request::new(random_ids(&mut rng, len), rng.usize(1..40)));
    }
    requests
}

fn many_prompts_pass_through_a_small_cache_as_if_alone<B: Backend>(backend: &mut B) {
    pass_through_a_small_cache(backend, &Tiny::new().open());
}

fn prompts_with_states_do_so_too<B: Backend>(backend: &mut B) {
    pass_through_a_small_cache(backend, &Tiny::with_states().open());
}

fn prompts_with_latents_do_so_too<B: Backend>(backend: &mut B) {
    pass_through_a_small_cache(backend, &Tiny::with_latents().open());
}

fn pass_through_a_small_cache<B: Backend>(backend: &mut B, checkpoint: &Checkpoint) {
    let requests = mixed_requests(count(backend, 200));
    let alone = answer(&mut Engine::load(backend, checkpoint, &options(1)).unwrap(), &requests);
    let mut engine = Engine::load(backend, checkpoint, &options(8)).unwrap();
    engine.run_ahead(true);
    let together = answer(&mut engine, &requests);
    assert_eq!(together.ids(), alone.ids());
    assert!(together.steps_ahead > requests.len(), "only {} steps ran ahead", together.steps_ahead);
    assert_eq!(engine.pages_in_use(), 0);
}

fn log_probabilities_are_those_of_scoring<B: Backend>(backend: &mut B) {
    let mut requests = mixed_requests(count(backend, 50));
    for request in &mut requests {
        request.log_probabilities = true;
    }
    let mut engine = load(backend, &options(8), true);
    let answers = answer(&mut engine, &requests);
    for (request, tokens) in requests.iter().zip(&answers.tokens) {
        let scores = engine.score(&[request.prompt.clone(), ids(tokens)].concat(), false).unwrap();
        for (token, score) in tokens.iter().zip(&scores[request.prompt.len() - 1..]) {
            assert!((token.log_probability.unwrap() - score).abs() < 1e-3, "{token:?} against {score}");
        }
    }
}

fn running_ahead_changes_no_answer_when_stop_ids_come<B: Backend>(backend: &mut B) {
    let mut rng = Rng::with_seed(3);
    let mut requests = Vec::new();
    for seed in 0..count(backend, 100) {
        let len = rng.usize(1..60);
        let mut request = Request::new(random_ids(&mut rng, len), rng.usize(1..40));
        request.sampling.temperature = 2.0;
        request.sampling.seed = seed as u64;
        request.stop_ids = random_ids(&mut rng, 20);
        requests.push(request);
    }
    for max_batch in [1, 4] {
        let waiting = answer(&mut load(backend, &options(max_batch), false), &requests);
        let stopped = waiting.tokens.iter().flatten().filter(|token| token.finish == Some(Finish::Stop)).count();
        assert!(stopped > requests.len() / 3, "only {stopped} stopped early");

        let mut engine = load(backend, &options(max_batch), true);
        let ahead = answer(&mut engine, &requests);
        assert!(ahead.steps_ahead > requests.len(), "only {} steps ran ahead", ahead.steps_ahead);
        assert_eq!(ahead.tokens, waiting.tokens);
        assert_eq!(engine.pages_in_use(), 0);
    }
}

fn a_cancelled_request_frees_its_pages_and_leaves_the_others_alone<B: Backend>(backend: &mut B) {
    let mut rng = Rng::with_seed(4);
    let request = Request::new(random_ids(&mut rng, 30), 30);
    let mut engine = load(backend, &options(2), true);
    let expected = ids(&answer_one(&mut engine, &request));

    let running = engine.submit(Request::new(random_ids(&mut rng, 10), 100)).unwrap();
    let survivor = engine.submit(request).unwrap();
    let queued = engine.submit(Request::new(vec![1], 100)).unwrap();
    let mut tokens = Vec::new();
    for _ in 0..5 {
        tokens.extend(engine.step().unwrap().iter().filter(|token| token.request == survivor));
    }
    assert!(engine.is_ahead());
    assert!(engine.cancel(running) && engine.cancel(queued));
    assert!(!engine.cancel(running));
    while !engine.is_idle() {
        tokens.extend(engine.step().unwrap());
    }
    assert_eq!(ids(&tokens), expected);
    assert_eq!(engine.pages_in_use(), 0);
}

fn a_kept_cache_rewinds_to_any_point<B: Backend>(backend: &mut B) {
    let mut rng = Rng::with_seed(2);
    let mut engine = load(backend, &options(1), false);
    let mut first = Request::new(random_ids(&mut rng, 200), 50);
    let unstopped = ids(&answer_one(&mut engine, &first));
    let all = [&first.prompt[..], &unstopped].concat();
    first.keep_cache = true;
    first.stop_ids = vec![unstopped[4]];

    // The first three are before what the window still holds. The last is past the stop.
    for (shared, resumes) in [(0, false), (10, false), (150, false), (195, true), (200, true), (208, true)] {
        let second = Request::new([&all[..shared], &random_ids(&mut rng, 7)].concat(), 20);
        let fresh = ids(&answer_one(&mut engine, &second));
        for run_ahead in [false, true] {
            engine.run_ahead(run_ahead);
            answer_one(&mut engine, &first);
            assert!(engine.pages_in_use() <= 205usize.div_ceil(PAGE) + 3, "a windowed layer keeps only its window");
            let resumed = answer_one(&mut engine, &second);
            assert_eq!(ids(&resumed), fresh, "{shared} shared tokens");
            assert_eq!(resumed[0].cached_tokens > 0, resumes, "{shared} shared tokens");
        }
    }
}

fn the_prefix_cache_changes_no_answer<B: Backend>(backend: &mut B) {
    let mut rng = Rng::with_seed(5);
    let opening = random_ids(&mut rng, 100);
    let mut requests = Vec::new();
    for _ in 0..count(backend, 40) {
        let len = rng.usize(1..40);
        requests.push(Request::new([opening.clone(), random_ids(&mut rng, len)].concat(), 20));
    }
    let expected = answer(&mut load(backend, &options(1), false), &requests);

    let mut options = options(4);
    options.prefix_cache = true;
    options.cache_tokens = 8 * CONTEXT;
    let mut engine = load(backend, &options, true);
    let answers = answer(&mut engine, &requests);
    assert_eq!(answers.ids(), expected.ids());
    assert_eq!(answers.tokens.last().unwrap()[0].cached_tokens, 100 / PAGE * PAGE);
    assert_eq!(engine.pages_in_use(), 0);
}

/// Each turn drops the last answer, and the end of the prompt before it.
fn a_chat_goes_on_from_a_state_that_its_turns_share<B: Backend>(backend: &mut B) {
    let checkpoint = Tiny::with_states().open();
    let history = random_ids(&mut Rng::with_seed(6), 200);
    let mut turns = [62, 110, 115, 190].map(|len| Request::new([&history[..len], &[1, 2, 3]].concat(), 20));
    let expected = answer(&mut Engine::load(backend, &checkpoint, &options(1)).unwrap(), &turns).ids();

    for prefix_cache in [false, true] {
        let mut options = options(1);
        options.prefix_cache = prefix_cache;
        let mut engine = Engine::load(backend, &checkpoint, &options).unwrap();
        engine.run_ahead(true);
        let mut reused = Vec::new();
        for (turn, expected) in turns.iter_mut().zip(&expected) {
            turn.keep_cache = true;
            let tokens = answer_one(&mut engine, turn);
            assert_eq!(&ids(&tokens), expected);
            reused.push(tokens[0].cached_tokens);
        }
        assert_eq!(reused, [0, 48, 96, 96]);
    }
}

fn logits_that_are_not_finite_end_only_their_request<B: Backend>(backend: &mut B) {
    const POISONED: u32 = 256;
    let mut tiny = Tiny::new();
    tiny.tensors.get_mut("model.embed_tokens.weight").unwrap().values[POISONED as usize * HIDDEN] = f32::NAN;
    // Its logit is then never the largest, so no sound request comes to draw it.
    tiny.tensors.get_mut("lm_head.weight").unwrap().values[POISONED as usize * HIDDEN..].fill(0.0);
    let folder = tiny.save();
    let mut engine = Engine::load(backend, &Checkpoint::open(folder.path()).unwrap(), &options(3)).unwrap();
    let sound = Request::new(vec![1, 2, 3], 30);
    let alone = answer_one(&mut engine, &sound);

    for run_ahead in [false, true] {
        engine.run_ahead(run_ahead);
        let answers = answer(&mut engine, &[sound.clone(), Request::new(vec![4, POISONED, 5], 30), sound.clone()]);
        let finishes: Vec<_> = answers.tokens[1].iter().map(|token| token.finish).collect();
        assert_eq!(finishes, [Some(Finish::NotFinite)]);
        assert_eq!(ids(&answers.tokens[0]), ids(&alone));
        assert_eq!(ids(&answers.tokens[2]), ids(&alone));
        assert_eq!(engine.pages_in_use(), 0);
    }
    // The NaN that was left in the cache reaches nobody who gets those pages.
    let later = answer(&mut engine, &[sound.clone(), sound.clone(), sound]);
    assert_eq!(later.ids(), vec![ids(&alone); 3]);
}

#[test]
fn a_cache_that_fills_the_memory_has_the_models_whole_context() {
    let mut options = options(2);
    options.context = None;
    options.prefix_cache = true;
    options.fill_memory = true;
    let mut cpu = tokwren::Cpu::with_threads(1).unwrap();
    let engine = load(&mut cpu, &options, false);
    assert_eq!(engine.context(), 512);
    assert!(engine.cache_tokens() > 100 * engine.context());
}

#[test]
fn a_sequence_outgrows_each_short_page_table() {
    const LONG_CONTEXT: usize = 3200;
    let mut tiny = Tiny::new();
    tiny.config["max_position_embeddings"] = LONG_CONTEXT.into();
    let mut options = options(1);
    options.context = Some(LONG_CONTEXT);
    let mut cpu = tokwren::Cpu::with_threads(1).unwrap();
    let mut engine = Engine::load(&mut cpu, &tiny.open(), &options).unwrap();
    let tokens = random_ids(&mut Rng::with_seed(1), LONG_CONTEXT - 1);
    let in_chunks = engine.score(&tokens, false).unwrap();
    let stepwise = engine.score(&tokens, true).unwrap();
    for (position, (step, chunk)) in stepwise.iter().zip(&in_chunks).enumerate() {
        assert!((step - chunk).abs() < 1e-3, "at {position}, {step} against {chunk}");
    }
}

on_each_back_end! {
    many_prompts_pass_through_a_small_cache_as_if_alone,
    prompts_with_states_do_so_too,
    prompts_with_latents_do_so_too,
    log_probabilities_are_those_of_scoring,
    running_ahead_changes_no_answer_when_stop_ids_come,
    a_cancelled_request_frees_its_pages_and_leaves_the_others_alone,
    a_kept_cache_rewinds_to_any_point,
    the_prefix_cache_changes_no_answer,
    a_chat_goes_on_from_a_state_that_its_turns_share,
    logits_that_are_not_finite_end_only_their_request,
}
