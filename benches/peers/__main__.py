"""Time tokwren and each installed peer, after checking that they agree.

Tables go to standard output, and each result to standard error. The exit status is 1 if tokwren fails on a case or a
peer disagrees with it. The peers are PyTorch's own kernels and, if vLLM is installed, those that it ships.
"""

import argparse
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from . import report
from .attention import attention
from .harness import CUDA, OURS, TOLERANCE, Problem, difference, microseconds
from .logits import softmax, softmax_topk
from .moe import moe
from .report import Row

ROOT = Path(__file__).parents[2]
CASES, DOCS = ROOT / "crates/tokwren-check/src/bench/cases.json", ROOT / "docs"
FAMILIES: dict[str, Callable[..., Problem]] = {f.__name__: f for f in (attention, moe, softmax, softmax_topk)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 -m benches.peers", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--cases", type=Path, default=CASES, metavar="FILE", help="as for `tokwren bench`")
    parser.add_argument("--case", metavar="NAME,…", help="only these cases")
    parser.add_argument("--peer", metavar="NAME,…", help="only these peers, as the tables name them")
    parser.add_argument("--check", action="store_true", help="time nothing; several at once fill the compilers' caches")
    parser.add_argument("--save", type=Path, metavar="FILE", help="add each result to this file, as a JSON line")
    parser.add_argument("--load", type=Path, metavar="FILE", help="report saved results instead of measuring")
    parser.add_argument("--write", action="store_true", help="rewrite the tables and the plot of docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()!r}")
    if arguments.write and (arguments.check or arguments.case or arguments.cases != CASES):
        parser.error("--write needs the times of all the built-in cases")
    return arguments


def measure(problem: Problem, arguments: argparse.Namespace) -> Iterator[Row]:
    expected = None
    for library in list(problem.makers):
        make, row = problem.makers.pop(library), dict[str, Any](library=library)
        if library != OURS and arguments.peer is not None and library not in arguments.peer.split(","):
            continue
        try:
            result = problem.comparable(make(0)())
        except RuntimeError as error:
            if library == OURS:
                raise
            yield row | {"refused": str(error)[:200]}
            continue
        expected = result if library == OURS else expected
        row["difference"] = difference(result, expected)
        row["agrees"] = row["difference"] <= TOLERANCE
        if row["agrees"] and not arguments.check:
            row["us"] = microseconds([make(index) for index in range(problem.calls())])
        yield row


def run(arguments: argparse.Namespace) -> Iterator[Row]:
    cases, device = json.loads(arguments.cases.read_text()), torch.cuda.get_device_name() if CUDA else "CPU"
    for family in arguments.families or FAMILIES:
        for case in cases.get(family, []):
            name, target = case.pop("name"), case.pop("target_us", None)
            if arguments.case and name not in arguments.case.split(","):
                continue
            known = inspect.signature(FAMILIES[family]).parameters
            if others := [field for field, value in case.items() if field not in known and value is not False]:
                print(f"{family} {name}: skipped, since only `tokwren bench` has {others[0]!r}", file=sys.stderr)
                continue
            torch.manual_seed(0)
            problem = FAMILIES[family](**{field: case[field] for field in known if field in case})
            shared = {"device": device, "bytes": problem.bytes, "flops": problem.flops, "target_us": target}
            for row in measure(problem, arguments):
                shown = (
                    f"{key}={value:.4g}" if type(value) is float else f"{key}={value}" for key, value in row.items()
                )
                print(family, name, *shown, file=sys.stderr)
                row = {"family": family, "case": name} | row | shared
                if arguments.save:
                    with arguments.save.open("a") as file:
                        print(json.dumps(row), file=file)
                yield row


def main() -> None:
    arguments = parse()
    torch._dynamo.config.recompile_limit = 1000
    rows = list(map(json.loads, arguments.load.read_text().splitlines()) if arguments.load else run(arguments))
    if not rows:
        sys.exit("no case was chosen")
    timed = {name: [row for row in rows if row["family"] == name and "us" in row] for name in FAMILIES}
    tables = {name: report.table(timed[name]) for name in arguments.families or FAMILIES if timed[name]}
    for family, table in tables.items():
        print(f"{family}\n\n{table}")
    if wrong := [f"{row['library']} on {row['case']}" for row in rows if row.get("agrees") is False]:
        sys.exit(f"these disagree with tokwren: {', '.join(wrong)}")
    if arguments.write:
        if other := {row["device"] for row in rows} - {report.CARD}:
            sys.exit(f"the page's figures are for an {report.CARD}, and these are for: {other.pop()}")
        report.rewrite(DOCS / "performance.md", tables)
        if "attention" in tables:
            report.plot(timed["attention"], DOCS / "attention.svg")


if __name__ == "__main__":
    main()
