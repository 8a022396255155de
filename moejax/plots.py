"""Pictures of traces and divergence reports. Each function returns a Matplotlib figure."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moejax.analysis.divergence import Divergence
from moejax.probes.recording import Trace
from moejax_kernels.errors import ArgumentError, MoejaxError, check_integer

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise MoejaxError("plots need Matplotlib, which moejax's `notebooks` extra has") from error

__all__ = ["blocks", "divergence", "expert_load", "routes"]

_MAX_CELLS = 512  # Along each side of a plot of blocks.
_MAX_LABELS = 80  # Tokens whose texts fit along an axis.


class _Figure(Figure):
    """A figure that a notebook shows without pyplot, which would keep it alive."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def expert_load(traces: Trace | Sequence[Trace]) -> Figure:
    """The fraction of the tokens that chose each expert, by layer, over one trace or several."""
    traces = list(traces) if isinstance(traces, list | tuple) and traces else [traces]  # type: ignore[list-item]
    for trace in traces:
        _recorded(trace, "experts")
    loads, tokens = [trace.expert_load() for trace in traces], sum(map(len, traces))
    layers = list(loads[0])
    shares = np.array([sum(load[layer] for load in loads) for layer in layers]) / tokens
    figure, axes = _figure(8, 4)
    image = axes.imshow(shares, aspect="auto", interpolation="nearest", cmap="Blues", vmin=0)
    axes.set(xlabel="Expert", ylabel="Layer", title=f"Expert load over {tokens:,} tokens")
    step = -(-len(layers) // 12)
    axes.set_yticks(range(0, len(layers), step), layers[::step])
    figure.colorbar(image, label="Tokens that chose it", format=PercentFormatter(1))
    return figure


def routes(trace: Trace, layer: int, tokens: slice = slice(None)) -> Figure:
    """Each token's experts in one layer, shaded by their weights."""
    ids = _recorded(trace, "experts", layer)[layer]
    positions = np.arange(len(trace))[tokens] if isinstance(tokens, slice) else np.arange(0)
    if not positions.size:
        raise ArgumentError(f"tokens must be a slice with some of the {len(trace)}; got {tokens!r}")
    grid = np.full(((trace.expert_count or 0) + 1, len(positions)), np.nan)  # A last row for -1.
    columns = np.arange(len(positions))[:, None]
    grid[ids[positions], columns] = trace.expert_weights[layer][positions]
    figure, axes = _figure(max(6, min(len(positions), _MAX_LABELS) * 0.15 + 1.5), 4.5)
    image = axes.imshow(grid[:-1], aspect="auto", interpolation="nearest", cmap="viridis_r")
    axes.set(ylabel="Expert", title=f"Routes in layer {layer}")
    if len(positions) <= _MAX_LABELS:
        labels = [_label(trace.tokens[position]) for position in positions]
        style = {"rotation": 90, "fontsize": 8, "parse_math": False, "usetex": False}
        axes.set_xticks(range(len(positions)), labels, **style)
    else:
        step = -(-len(positions) // 8)
        axes.set_xticks(range(0, len(positions), step), trace.positions[positions[::step]])
        axes.set_xlabel("Position")
    figure.colorbar(image, label="Weight")
    return figure


def blocks(trace: Trace, layer: int, head: int | None = None) -> Figure:
    """Which blocks the queries of each block chose in one layer, for one KV head or for all.

    In a long trace of small blocks, or of single tokens, a cell is the mean over several.
    """
    starts, size = _recorded(trace, "blocks", layer)[layer], trace.block_size or 1
    per_cell = int(trace.positions.max()) // size // _MAX_CELLS + 1
    size *= per_cell
    if head is not None:
        check_integer("head", head, 0, starts.shape[1] - 1)
        starts = starts[:, head : head + 1]
    own, (rows, *_) = trace.positions // size, np.nonzero(starts >= 0)
    count = own.max() + 1
    chosen = np.zeros((count, count))
    np.add.at(chosen, (own[rows], starts[starts >= 0] // size), 1)
    queries = np.bincount(own) * starts.shape[1] * per_cell
    shares = chosen / np.where(queries, queries, np.nan)[:, None]
    shares[np.triu_indices(count, 1)] = np.nan
    figure, axes = _figure(6, 4.8)
    extent = (0, count * size, count * size, 0)
    image = axes.imshow(shares, extent=extent, interpolation="nearest", vmin=0, vmax=1)
    heads = "all KV heads" if head is None else f"KV head {head}"
    title = f"Blocks in layer {layer}, {heads}"
    title = f"Tokens in layer {layer}" if trace.block_size == 1 else title
    axes.set(xlabel="Key position", ylabel="Query position", title=title)
    figure.colorbar(image, label="Queries that chose it", format=PercentFormatter(1))
    return figure


def divergence(reports: Divergence | Mapping[str, Divergence]) -> Figure:
    """The error and the changed choices by layer, for one report or for several by name."""
    named = dict(reports) if isinstance(reports, Mapping) else {"": reports}
    if not named or not all(isinstance(report, Divergence) for report in named.values()):
        raise ArgumentError(f"divergence plots what moejax.diverge returns; got {reports!r:.60}")
    figure = _Figure(figsize=(10, 4 + len(named) / 4), layout="constrained")
    errors, choices = figure.subplots(1, 2)
    for number, (name, report) in enumerate(named.items()):
        for axes, kind, values, line in (
            (errors, "", report.error, "-"),
            (errors, "choices pinned", report.pinned_error, "--"),
            (choices, "experts", report.changed_experts, "-"),
            (choices, "blocks", report.changed_blocks, ":"),
        ):
            if not np.isnan(values).all():
                label = ", ".join(filter(None, (_label(str(name), 40), kind))) or "as it runs"
                axes.plot(values, line, color=f"C{number}", marker=".", label=label)
        if report.verdict == "fault" and report.layer is not None:
            errors.axvline(report.layer, color=f"C{number}", alpha=0.3, linewidth=6, label="fault")
    if all((report.pinned_error > 0).all() for report in named.values()):
        errors.set_yscale("log")
    errors.set(ylabel="Relative error", title="Residual stream after each layer")
    choices.set(ylabel="Fraction that changed", title="Choices", ylim=(0, None))
    choices.yaxis.set_major_formatter(PercentFormatter(1))
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15), "ncols": 2, "frameon": False}
    for axes in (errors, choices):
        axes.set_xlabel("Layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        for text in axes.legend(**below).get_texts() if axes.lines else ():
            text.set(parse_math=False, usetex=False)
    return figure


def _figure(width: float, height: float) -> tuple[Figure, Any]:
    figure = _Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    return figure, axes


def _recorded(trace: Any, name: str, layer: int | None = None) -> dict[int, np.ndarray]:
    if not isinstance(trace, Trace) or not getattr(trace, name):
        raise ArgumentError(f"this plot needs a trace made with moejax.Record({name}=True)")
    if layer is not None and layer not in getattr(trace, name):
        raise ArgumentError(f"the trace has no {name} for layer {layer!r}")
    return getattr(trace, name)


def _label(text: str, most: int = 16) -> str:
    """Spells out what would break a line or not show."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return text if len(text) <= most else text[: most - 1] + "…"
