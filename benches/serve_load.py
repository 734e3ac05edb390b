"""Throughput and latency of any server of the OpenAI API, at several numbers of streams.

    python3 benches/serve_load.py http://127.0.0.1:8000 --streams 1 32 256 --prompt 1024 --answer 256

Prompts are random ids, so no two share a prefix. Each stream sends its next request when its last has ended. Times are
in milliseconds. The last column is the mean time between tokens while every stream decodes, to set beside `bench step`.
"""

import argparse
import json
import random
import urllib.request
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from statistics import mean, median, quantiles

from http_client import Answer, Json, stream

# Ordinary tokens in every vocabulary.
IDS = range(1000, 30_000)
# One Python process cannot read chunks as fast as a GPU makes them.
PROCESSES = 8
# What follows a repeated prefix.
QUESTION_TOKENS = 32
REPEATS = 9


def completion(model: str, prompt: list[int], tokens: int) -> Json:
    return {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 1}


def run_stream(url: str, requests: list[Json]) -> list[Answer]:
    return [stream(url, request) for request in requests]


def run_streams(url: str, streams: list[list[Json]]) -> list[list[Answer]]:
    with ThreadPoolExecutor(len(streams)) as threads:
        return list(threads.map(partial(run_stream, url), streams))


def to_first_token(answer: Answer) -> float:
    return answer.arrivals[0] - answer.sent


def step_time(together: list[Answer]) -> float:
    """Over the time in which all of the answers had begun, and none had ended."""
    start = max(answer.arrivals[0] for answer in together)
    end = min(answer.arrivals[-1] for answer in together)
    tokens = mean(sum(start < arrival <= end for arrival in answer.arrivals) for answer in together)
    return (end - start) / tokens if tokens else float("nan")


def measure(options: argparse.Namespace, model: str, streams: int, processes: Executor) -> str:
    def request() -> Json:
        return completion(model, random.choices(IDS, k=options.prompt), options.answer)

    requests = [[request() for _ in range(options.rounds)] for _ in range(streams)]
    shares = [requests[first::PROCESSES] for first in range(min(PROCESSES, streams))]
    by_stream = list(chain(*processes.map(partial(run_streams, options.url), shares)))
    answers = list(chain(*by_stream))

    seconds = max(answer.arrivals[-1] for answer in answers) - min(answer.sent for answer in answers)
    speed = sum(answer.tokens for answer in answers) / seconds
    first = median(map(to_first_token, answers))
    gaps = [later - earlier for answer in answers for earlier, later in pairwise(answer.arrivals)]
    p99 = quantiles(gaps, n=100)[-1]
    step = step_time([of_stream[0] for of_stream in by_stream])
    return (
        f"{streams:7} {speed:9.1f} {first * 1e3:12.1f} {median(gaps) * 1e3:12.2f} {p99 * 1e3:7.2f} {step * 1e3:13.3f}"
    )


def after_repeated_prefix(url: str, model: str, length: int) -> float:
    """The median time to the first token."""
    prefix = random.choices(IDS, k=length)
    requests = [completion(model, prefix + random.choices(IDS, k=QUESTION_TOKENS), 1) for _ in range(1 + REPEATS)]
    return median(map(to_first_token, run_stream(url, requests)[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--prompt", type=int, default=1024, help="tokens")
    parser.add_argument("--answer", type=int, default=256, help="tokens")
    parser.add_argument("--rounds", type=int, default=3, help="requests for each stream")
    parser.add_argument("--prefix", type=int, help="also time the first token after a repeated prefix of this length")
    options = parser.parse_args()
    with urllib.request.urlopen(f"{options.url}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]

    print("streams  tokens/s  first token  gap, median     p99  all decoding")
    with ProcessPoolExecutor(PROCESSES) as processes:
        for streams in options.streams:
            print(measure(options, model, streams, processes), flush=True)
    if options.prefix:
        seconds = after_repeated_prefix(options.url, model, options.prefix)
        print(f"first token after a repeated prefix of {options.prefix}: {seconds * 1e3:.1f}")


if __name__ == "__main__":
    main()
