"""What a benchmark is, and how it is checked and timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]

CUDA: bool = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
OURS = "tokwren"
# Wide enough for peers that round to bf16 between kernels. A wrong layout or mask is off by about 1.
TOLERANCE = 0.05
# A graph replays twelve times, unless that would take longer than this.
MOST_US = 500_000


@dataclass
class Problem:
    """One case's data, and the libraries that can work on it."""

    bytes: int
    # Each library prepares the call of an index, on a copy of the data. Calls of one index must agree.
    makers: dict[str, Callable[[int], Call]]
    comparable: Callable[[Any], Tensor] = lambda result: result
    flops: int = 0
    least_calls: int = 1

    def copies(self) -> int:
        """So many that no cache serves a call: 400 MB in all, or 256."""
        return min(256, -(-400_000_000 // self.bytes))

    def calls(self) -> int:
        """Whole cycles of the copies."""
        return self.copies() * -(-self.least_calls // self.copies())


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@cache
def vllm_path(pattern: str) -> Path | None:
    """A part of vLLM, if that is installed. Its kernels are loaded alone, without its engine."""
    spec = find_spec("vllm") if CUDA else None
    folders = spec.submodule_search_locations or [] if spec else []
    return next((path for folder in folders for path in Path(folder).glob(pattern)), None)


@cache
def has_vllm_ops(pattern: str) -> bool:
    if path := vllm_path(pattern):
        torch.ops.load_library(path)
    return path is not None


def difference(theirs: Tensor, ours: Tensor) -> float:
    """The largest, as a share of the value plus its row's root mean square."""
    theirs, ours = theirs.float(), ours.float()
    return float(((theirs - ours).abs() / (ours.abs() + ours.square().mean(-1, keepdim=True).sqrt())).max())


def microseconds(calls: list[Call]) -> float:
    """A call's median time. On CUDA the calls replay as one graph, which leaves out the host's share."""
    calls = calls * -(-16 // len(calls))
    times: list[float] = []
    if CUDA:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = [call() for call in calls]  # held, so that they do not share one cached buffer
        while len(times) < 12 and sum(times) * len(calls) < MOST_US:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(outputs))
    else:
        for call in calls:
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
    return float(statistics.median(times[len(times) // 4 :]))
