"""Time tokwren's softmax and softmax + top-k beside PyTorch's on the CPU, over the built-in cases.

    python3 benches/cpu_softmax.py --threads 2

PyTorch is timed as tokwren is: into outputs that already exist, cycling through 400 MB of copies of its tensors.
"""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median

import torch

from cpu_bench import Case, bench, make_parser

CASES = Path(__file__).parents[1] / "crates/tokwren-check/src/bench/cases.json"
COLD_BYTES = 400_000_000


def softmax(x: torch.Tensor, _: Case) -> Callable[[], object]:
    x = x.squeeze(2)  # With an inner axis, even of one, PyTorch is several times slower.
    out = torch.zeros_like(x)
    return lambda: torch.softmax(x, 1, out=out)


def softmax_topk(x: torch.Tensor, case: Case) -> Callable[[], object]:
    probabilities = torch.zeros_like(x)
    best = torch.topk(x, case["k"])
    return lambda: torch.topk(torch.softmax(x, 1, out=probabilities), case["k"], out=tuple(best))


FAMILIES = {"softmax": softmax, "softmax_topk": softmax_topk}


def pytorch(family: str, case: Case, moved_bytes: int) -> float:
    """The median time of a call, in microseconds."""
    x = torch.randn(case.get("shape") or (case["rows"], case["columns"])).mul_(3).to(getattr(torch, case["dtype"]))
    calls = [FAMILIES[family](x.clone(), case) for _ in range(min(256, math.ceil(COLD_BYTES / moved_bytes)))]

    def sample() -> float:
        started = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - started) * 1e6 / len(calls)

    sample()
    return median(sample() for _ in range(3))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for family in options.families:
        ratios = []
        for case in json.loads(CASES.read_text())[family]:
            pairs = []
            for _ in range(options.rounds):
                timing = bench(options.tokwren, options.threads, family, case)
                pairs.append((timing["us"], pytorch(family, case, timing["bytes"])))
            ours, theirs = (median(times) for times in zip(*pairs, strict=True))
            ratios.append(median(theirs / ours for ours, theirs in pairs))
            print(f"{case['name']:12} tokwren {ours:9.0f} µs  PyTorch {theirs:9.0f} µs  {ratios[-1]:5.2f}×", flush=True)
        print(f"{family}: {geometric_mean(ratios):.2f}× by the geometric mean", flush=True)


if __name__ == "__main__":
    main()
