"""Tables and a plot from results. The targets and the limit are those of one card, and are shown only for it."""

import re
from pathlib import Path
from typing import Any

from .harness import OURS

Row = dict[str, Any]

CARD = "NVIDIA H100 80GB HBM3"
LAUNCH_US, READ_PER_US, COPY_PER_US, FLOPS_PER_US = 1.5, 3.17e6, 3.05e6, 798e6


def _limit(row: Row) -> float:
    moving = row["bytes"] / (COPY_PER_US if row["family"] == "softmax" else READ_PER_US)
    return float(max(LAUNCH_US + moving, row["flops"] / FLOPS_PER_US))


def _time(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:,.0f}"


def _target(ours: Row, best_peer: float | None) -> str:
    if (target := ours["target_us"]) is None:
        return ""
    level = best_peer and _limit(ours) / target > 0.9 and ours["us"] <= 1.03 * best_peer
    return f"{target:,}" + ("" if ours["us"] <= target else " †" if level else " ✗")


def _by_case(rows: list[Row]) -> tuple[list[str], dict[str, dict[str, Row]]]:
    """The libraries' names, and the timed rows of each case that tokwren has a time for."""
    timed = [row for row in rows if "us" in row]
    cases: dict[str, dict[str, Row]] = {row["case"]: {} for row in timed if row["library"] == OURS}
    for row in timed:
        cases.get(row["case"], {})[row["library"]] = row
    return list(dict.fromkeys([OURS, *(row["library"] for row in timed)])), cases


def table(rows: list[Row]) -> str:
    """One family's results, in Markdown."""
    (_, *peers), cases = _by_case(rows)
    known = all(row["device"] == CARD for row in rows)
    lines = [["Case", OURS, *(["Target", "Of the limit"] if known else []), *peers, "Speed-up"]]
    for case, own in cases.items():
        ours, best = own[OURS], min((own[peer]["us"] for peer in peers if peer in own), default=None)
        against_limit = [_target(ours, best), f"{_limit(ours) / ours['us']:.0%}"] if known else []
        times = [_time(own[peer]["us"]) if peer in own else "" for peer in peers]
        speed_up = f"{best / ours['us']:.2f}×" if best else ""
        lines.append([f"`{case}`", _time(ours["us"]), *against_limit, *times, speed_up])
    header, *body = (f"| {' | '.join(cells)} |\n" for cells in lines)
    return "".join([header, "|---" + "|--:" * (len(lines[0]) - 1) + "|\n", *body])


def rewrite(page: Path, tables: dict[str, str]) -> None:
    """Replaces what stands between `<!-- peers:FAMILY -->` and `<!-- /peers -->`."""
    text = page.read_text(encoding="utf-8")
    for family, new in tables.items():
        if not (found := re.search(f"<!-- peers:{family} -->\n(.*?)<!-- /peers -->", text, re.DOTALL)):
            raise ValueError(f"{page} has no <!-- peers:{family} --> with a <!-- /peers --> after it")
        text = f"{text[: found.start(1)]}\n{new}\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def plot(rows: list[Row], path: Path) -> None:
    """One family's results, as shares of the limit."""
    import matplotlib.pyplot as plt

    names, cases = _by_case(rows)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS})
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        own = {place: case[name] for place, case in enumerate(cases.values()) if name in case}
        places = [place - 0.4 + (index + 0.5) * width for place in own]
        axes.bar(places, [100 * _limit(row) / row["us"] for row in own.values()], width, label=name)
    axes.set_xticks(range(len(cases)), list(cases), rotation=35, ha="right")
    axes.set(ylabel="% of the hardware's limit", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, metadata={"Date": None})
