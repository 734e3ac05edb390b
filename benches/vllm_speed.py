"""vLLM's tokens/s with the plugin and without, on one GPU.

    python3 benches/random_checkpoint.py gpt-oss-20b /tmp/gpt-oss-20b
    python3 -m benches.vllm_speed /tmp/gpt-oss-20b

Prompts are random tokens, and answers are sampled, so that routing varies. A decode figure is timed over the engine's
steps once every prompt has been read. Each figure is a median, after one run that warms up.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benches.vllm_engines import memory_options, plugin_options, with_engine

BATCHES = [1, 32]
CONTEXT = 1024
STEPS = 256
PROMPT = 8192
RUNS = 5
CACHE_GIB = 4
# The most that vLLM allows. A random checkpoint's head favours a few tokens, and equal tokens share their experts.
TEMPERATURE = 2.0


def add_requests(llm: Any, count: int, length: int, new_tokens: int) -> list[str]:
    from vllm import SamplingParams

    vocabulary = range(llm.llm_engine.model_config.get_vocab_size())
    sampling = SamplingParams(temperature=TEMPERATURE, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    names = [str(random.random()) for _ in range(count)]
    for name in names:
        llm.llm_engine.add_request(name, {"prompt_token_ids": random.choices(vocabulary, k=length)}, sampling)
    return names


def decode_speed(llm: Any, batch: int) -> float:
    engine = llm.llm_engine
    # No request may end while the later ones' prompts are being read.
    names = add_requests(llm, batch, CONTEXT, new_tokens=2 * STEPS)
    answering: set[str] = set()
    while len(answering) < batch:
        answering.update(output.request_id for output in engine.step())

    # A step gives an output for each request that has a new token.
    tokens = 0
    started = time.perf_counter()
    while tokens < batch * STEPS:
        tokens += len(engine.step())
    seconds = time.perf_counter() - started
    engine.abort_request(names)
    return tokens / seconds


def prompt_speed(llm: Any) -> float:
    add_requests(llm, 1, PROMPT, new_tokens=1)
    started = time.perf_counter()
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
    return PROMPT / (time.perf_counter() - started)


def median_of_runs(run: Callable[[], float]) -> float:
    run()
    return statistics.median(run() for _ in range(RUNS))


def measure(llm: Any) -> dict[str, float]:
    random.seed(0)
    speeds = {f"Decode, a batch of {batch}": median_of_runs(partial(decode_speed, llm, batch)) for batch in BATCHES}
    speeds[f"A prompt of {PROMPT:,}"] = median_of_runs(partial(prompt_speed, llm))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the hub")
    model = parser.parse_args().model

    options = {
        "max_model_len": PROMPT + STEPS,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": BATCHES},
        **memory_options(CACHE_GIB),
    }
    theirs = with_engine(measure, model, **options)
    ours = with_engine(measure, model, **options, **plugin_options(model))

    print("| Tokens/s | vLLM | With tokwren | Ratio |\n|---|--:|--:|--:|")
    for case in theirs:
        print(f"| {case} | {theirs[case]:,.0f} | {ours[case]:,.0f} | {ours[case] / theirs[case]:.2f}× |")


if __name__ == "__main__":
    main()
