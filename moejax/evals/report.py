"""Evaluations and comparisons as plain text."""

import json
from collections.abc import Sequence
from typing import Any

from moejax.terminal import plain


def evaluation(results: dict[str, Any]) -> str:
    model, metrics = results["model"], results["metrics"]
    rows = [["metric", "value", "stderr", "right", "wrong", "truncated"]]
    for name, metric in metrics.items():
        counts = [str(metric[key]) for key in rows[0][3:] if key in metric]
        rows.append([name, _figure(metric["value"]), _figure(metric["stderr"]), *counts])
    lines = [
        f"{results['task']} on {model['source']} in {model['format']}: {results['items']:,} items",
        *_table(rows),
    ]
    if groups := results["groups"]:
        rows = [
            [name, str(group["items"]), *(_figure(group[metric]) for metric in metrics)]
            for name, group in groups.items()
        ]
        lines += ["", *_table([["group", "items", *metrics], *rows])]
    if results["truncated"]:
        lines.append(f"Cut off by max_new_tokens: {results['truncated']:,}")
    if (rate := results.get("acceptance_rate")) is not None:
        lines.append(f"The draft's acceptance rate was {rate:.1%}.")
    if (share := results["dropped_block_share"]) is not None:
        note = "" if share else ", so this says nothing of the block selection"
        lines.append(f"{share:.1%} of the sparse layers' queries dropped a block{note}.")
    return plain("\n".join(lines))


def comparison(results: dict[str, Any]) -> str:
    rows, flips = [["metric", "A", "B", "B - A", "95% interval", "p"]], []
    for name, metric in results["metrics"].items():
        interval = " to ".join(f"{end:+.4f}" for end in metric["interval"] or ()) or "-"
        p = "-" if metric["p"] is None else f"{metric['p']:.2g}"
        values = _figure(metric["a"]), _figure(metric["b"]), f"{metric['difference']:+.4f}"
        rows.append([name, *values, interval, p])
        for key, run in (("lost", "A"), ("gained", "B")):
            if ids := metric.get(key):
                flips.append(f"{name}, right in {run} alone ({len(ids)}): {_joined(ids)}")
    lines = [f"{results['task']}: {results['items']:,} items in both runs"]
    if any(results["unpaired"]):
        lines[0] += "; {:,} of A and {:,} of B are left out".format(*results["unpaired"])
    for name, values in results["changed"].items():
        lines.append("{}: {} in A, {} in B".format(name, *map(json.dumps, values)))
    lines += _table(rows) + flips
    if any(results["truncated"]):
        lines.append(
            "Cut off by max_new_tokens: {:,} in A, {:,} in B".format(*results["truncated"])
        )
    return plain("\n".join(lines))


def _joined(ids: Sequence[Any]) -> str:
    return ", ".join(map(str, ids))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Only the columns that every row has. The first is set left, and the others right."""
    first, *others = zip(*rows, strict=False)
    columns = [[cell.ljust(max(map(len, first))) for cell in first]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in others]
    return list(map("  ".join, zip(*columns, strict=True)))
