"""Plot attention timings as a share of the H100's limit: plot.py OUT.svg RESULTS.jsonl...

A result is a line of `tokwren bench --json`, or such a line with the name of a `peer`.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LAUNCH_US, BYTES_PER_US = 1.5, 3.17e6


def main(out: str, *results: str) -> None:
    rows = [json.loads(line) for path in results for line in Path(path).read_text().splitlines()]
    rows = [row for row in rows if row["family"] == "attention"]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    names = list(dict.fromkeys(row.get("peer", "tokwren") for row in rows))

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        own = [row for row in rows if row.get("peer", "tokwren") == name]
        places = [cases.index(row["case"]) - 0.4 + (index + 0.5) * width for row in own]
        shares = [100 * (LAUNCH_US + row["bytes"] / BYTES_PER_US) / row["us"] for row in own]
        axes.bar(places, shares, width, label=name)
    axes.set_xticks(range(len(cases)), cases, rotation=35, ha="right")
    axes.set(ylabel="% of the hardware's limit", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(out)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
