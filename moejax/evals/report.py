"""Evaluations and comparisons as lines and tables."""

import json
from collections.abc import Sequence
from typing import Any

from moejax.utils.display import Block


def evaluation(results: dict[str, Any]) -> list[Block]:
    model, metrics = results["model"], results["metrics"]
    rows = [["metric", "value", "stderr", "right", "wrong", "truncated"]]
    has_counts = any("right" in metric for metric in metrics.values())
    for name, metric in metrics.items():
        counts = [str(metric.get(key, "-")) for key in rows[0][3:] if has_counts]
        rows.append([name, _figure(metric["value"]), _figure(metric["stderr"]), *counts])
    lines: list[Block] = [
        f"{results['task']} on {model['source']} in {model['format']}: {results['items']:,} items",
        rows,
    ]
    if groups := results["groups"]:
        rows = [
            [name, str(group["items"]), *(_figure(group[metric]) for metric in metrics)]
            for name, group in groups.items()
        ]
        lines += ["", [["group", "items", *metrics], *rows]]
    if model["edited"]:
        lines.append("The model was edited after it was loaded.")
    if results["settings"]["reasoning"]:
        lines.append("The model reasoned, and only what followed its reasoning was graded.")
    if results["truncated"]:
        lines.append(f"Cut off by max_new_tokens: {results['truncated']:,}")
    if (rate := results.get("acceptance_rate")) is not None:
        lines.append(f"The draft's acceptance rate was {rate:.1%}.")
    for unit in ("block", "token"):
        if (share := results.get(f"dropped_{unit}_share")) is not None:
            note = "" if share else f", so this says nothing of the {unit} selection"
            lines.append(f"{share:.1%} of the sparse layers' queries dropped a {unit}{note}.")
    return lines


def comparison(results: dict[str, Any]) -> list[Block]:
    rows, flips = [["metric", "A", "B", "B - A", "95% interval", "p"]], []
    for name, metric in results["metrics"].items():
        interval = " to ".join(_figure(end, "+") for end in metric["interval"] or ()) or "-"
        p = "-" if metric["p"] is None else f"{metric['p']:.2g}"
        values = _figure(metric["a"]), _figure(metric["b"]), _figure(metric["difference"], "+")
        rows.append([name, *values, interval, p])
        for key, run in (("lost", "A"), ("gained", "B")):
            if ids := metric.get(key):
                flips.append(f"{name}, right in {run} alone ({len(ids)}): {_joined(ids)}")
    title = f"{results['task']}: {results['items']:,} items in both runs"
    if any(results["unpaired"]):
        title += "; {:,} of A and {:,} of B are left out".format(*results["unpaired"])
    lines: list[Block] = [title]
    for name, values in results["changed"].items():
        lines.append("{}: {} in A, {} in B".format(name, *map(json.dumps, values)))
    if edited := [run for run, flag in zip("AB", results["edited"], strict=True) if flag]:
        lines.append(f"The model of {' and of '.join(edited)} was edited after it was loaded.")
    lines += [rows, *flips]
    if any(results["truncated"]):
        lines.append(
            "Cut off by max_new_tokens: {:,} in A, {:,} in B".format(*results["truncated"])
        )
    return lines


def _joined(ids: Sequence[Any]) -> str:
    return ", ".join(map(str, ids))


def _figure(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.4{'f' if abs(value) < 1e9 else 'e'}}"
