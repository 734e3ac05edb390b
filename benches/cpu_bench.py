"""What the comparisons on the CPU share: their options, and the timing of one case by `tokwren bench`."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

Case = dict[str, Any]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokwren", default="target/release/tokwren", help="the binary to time")
    parser.add_argument("--threads", type=int, required=True, help="for both sides; one for each core")
    parser.add_argument("--rounds", type=int, default=3, help="how often the sides alternate")
    return parser


def bench(tokwren: str, threads: int, family: str, case: Case) -> Case:
    with tempfile.TemporaryDirectory() as folder:
        cases = Path(folder, "cases.json")
        cases.write_text(json.dumps({family: [{"name": family, **case}]}))
        command = [tokwren, "bench", "--backend", "cpu", "--threads", str(threads), "--json", "--cases", str(cases)]
        timing: Case = json.loads(subprocess.check_output(command))
        return timing
