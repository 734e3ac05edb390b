"""Time decoding with drafts beside decoding without, on real weights.

    python3 benches/drafts.py HuggingFaceTB/SmolLM2-360M-Instruct --draft ngram -- --backend cpu --threads 2

Two servers take turns at each prompt, so that a machine's drift falls on both. Speed is that of the tokens after the
first. With --streams, that many clients each send one prompt after another, and speed is that of the whole.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, cycle, islice

from draft_tasks import TASKS
from http_client import Json, chat, metrics, serving, stream

# In a round. The last ones leave streams idle.
PROMPTS_PER_STREAM = 4


@dataclass
class Side:
    url: str
    tokens: int = 0
    seconds: float = 0
    texts: list[str] = field(default_factory=list)

    def run(self, requests: list[Json], streams: int) -> None:
        if len(requests) == 1:
            answers = [stream(self.url, requests[0])]
            started = answers[0].arrivals[0]
        else:
            started = time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                answers = list(pool.map(partial(chat, self.url), requests))
        self.seconds += max(answer.arrivals[-1] for answer in answers) - started
        self.tokens += sum(answer.tokens - 1 for answer in answers)
        self.texts += [answer.text for answer in answers]


def compare(name: str, batches: list[list[str]], urls: list[str], options: argparse.Namespace) -> None:
    plain, drafted = sides = [Side(url) for url in urls]
    settings = {"max_tokens": options.max_tokens, "temperature": options.temperature}
    before = metrics(drafted.url)
    for index, batch in enumerate(batches):
        requests = []
        for seed, prompt in enumerate(batch):
            requests.append({"messages": [{"role": "user", "content": prompt}], "seed": index + seed} | settings)
        for side in sides if index % 2 == 0 else reversed(sides):
            side.run(requests, options.streams)

    after = metrics(drafted.url)
    checked, accepted = (
        after[f"{kind}_tokens_total"] - before[f"{kind}_tokens_total"] for kind in ("drafted", "accepted")
    )
    without, with_drafts = (side.tokens / side.seconds for side in sides)
    same = sum(ours == theirs for ours, theirs in zip(plain.texts, drafted.texts, strict=True))
    print(
        f"{name:6} {without:7.1f} -> {with_drafts:7.1f} tokens/s, {with_drafts / without:.2f}x; {accepted:.0f} of"
        f" {checked:.0f} drafts accepted, in {drafted.tokens} tokens; {same} of {len(plain.texts)} answers the same",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for both servers")
    parser.add_argument("--tokwren", default="target/release/tokwren")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_intermixed_args()

    flags = ["--model", options.model, f"--batch={options.streams}", "--cache-tokens=32768", *options.flags]
    with (
        serving(options.tokwren, *flags) as (plain, _),
        serving(options.tokwren, *flags, "--draft", options.draft) as (drafted, _),
    ):
        for url in (plain, drafted):
            stream(url, {"prompt": "To touch the weights and compile the kernels:", "max_tokens": 8})
        if options.streams > 1:
            all_prompts = cycle(chain(*(TASKS[task] for task in options.tasks)))
            prompts = list(islice(all_prompts, options.streams * PROMPTS_PER_STREAM))
            # Each size of batch is recorded at its first step.
            compare("warm", [prompts], [plain, drafted], options)
            compare("mixed", [prompts] * options.rounds, [plain, drafted], options)
        else:
            for task in options.tasks:
                compare(task, [[prompt] for prompt in TASKS[task]] * options.rounds, [plain, drafted], options)


if __name__ == "__main__":
    main()
