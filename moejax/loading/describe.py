"""A model's description, for `lm.describe()` and `moejax info`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moejax.engine.runner.limits import Limits
from moejax.loading.abstract_model import AbstractModel
from moejax.loading.backends import STEP_SIZES, by_operation, trace_choices
from moejax.loading.folding import format_names
from moejax.loading.plan import ModelPlan
from moejax.utils import memory
from moejax.utils.memory import show_bytes
from moejax_kernels.quantization.formats import fp8_inputs
from moejax_models import sizes
from moejax_models.cache import PAGE_SIZE
from moejax_models.config import LayerConfig, MoeConfig
from moejax_models.decoder import LayerStack
from moejax_models.eagle import Draft
from moejax_models.weights.specs import size_in_bytes


class _Text(str):
    """A string that a notebook shows as it is, not quoted."""

    def __repr__(self) -> str:
        return str(self)


def describe(name: str, plan: ModelPlan, sampling: Mapping[str, Any]) -> str:
    lines = [f"{label:<12} {value}" for label, value in rows(name, plan, sampling)]
    return _Text("\n".join([*lines, "Backends", *_backends(plan.shards, plan.limits.max_context)]))


def rows(name: str, plan: ModelPlan, sampling: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Every row of the description except the backends, each with its label."""
    model, limits, parallel = plan.target.whole, plan.limits, plan.target.options.parallel
    each = f"each of {parallel.devices} x " * (parallel.devices > 1)
    on_device = size_in_bytes(plan.shards)
    config, weights = model.config, size_in_bytes(model)
    specs = [spec for spec in plan.target.specs if spec.role == "matrix"]
    rounds = fp8_inputs(list(map(plan.target.abstract, specs)), model.options.activations)
    fp8 = format_names(plan.target, itertools.compress(specs, rounds))
    total, active = sizes.parameters(model), sizes.active_parameters(model)
    dimensions = f"hidden size {config.hidden_size}, vocabulary {config.vocab_size}"
    context = f"{limits.max_context:,} (the model allows {config.max_context:,})"
    settings = ", ".join(f"{key} {value!a:.20}" for key, value in sampling.items())
    return [
        ("Model", name),
        ("Family", f"{config.family}, {dimensions}"),
        *(("Layers", f"{n} x {_layer(layer)}") for layer, n in Counter(config.layers).items()),
        ("Parameters", f"{_count(total)}, of which {_count(active)} are active for a token"),
        ("Weights", f"{show_bytes(weights)}, matrices in {format_names(plan.target, specs)}"),
        ("Activations", model.dtype + (f", rounded to FP8 for the {fp8} matrices" if fp8 else "")),
        ("Cache", _cache(limits) + (", in FP8" if model.options.kv_cache == "fp8" else "")),
        *_sharding(plan),
        *([("Draft", _draft(plan.draft))] if plan.draft else []),
        ("Memory", f"{show_bytes(on_device + limits.cache_bytes)} on {each}{memory.device_name()}"),
        ("Limits", f"max_context {context}, max_batch {limits.max_batch}"),
        *[("Sampling", f"greedy by default; its makers recommend {settings}")] * bool(sampling),
    ]


def _cache(limits: Limits) -> str:
    size, each = show_bytes(limits.cache_bytes), show_bytes(limits.page_bytes // PAGE_SIZE)
    parts = [f"{limits.pages * PAGE_SIZE:,} tokens, {each} each"] * bool(limits.page_bytes)
    if limits.slot_bytes:
        parts += [f"{limits.state_slots} recurrent states, {show_bytes(limits.slot_bytes)} each"]
    return f"{'up to ' * limits.per_call}{size} for {', and '.join(parts)}"


def _layer(layer: LayerConfig) -> str:
    attention, mlp = layer.attention.describe(), layer.feed_forward
    if isinstance(mlp, MoeConfig):
        shared = " and a shared one" if mlp.shared_width else ""
        experts = f"top {mlp.routing.top_k} of {mlp.experts} experts of width {mlp.width:,}"
        return f"{attention}; {experts}{shared}"
    return f"{attention}; an MLP of width {mlp.width:,}"


def _sharding(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    """The rows on what each device holds, padding included."""
    shard, parallel = plan.target.shard, plan.target.options.parallel
    if parallel.devices == 1:
        return
    weights, cache = show_bytes(size_in_bytes(plan.shards)), show_bytes(plan.limits.cache_bytes)
    yield "Mesh", f"{parallel}: a device holds {weights} of weights and {cache} of cache"
    for layer, count in Counter(one.local_config for one in shard.layers).items():
        yield "Its layers", f"{count} x {_layer(layer)}"


def _draft(draft: AbstractModel[Draft]) -> str:
    taps = draft.whole.draft_config.taps
    kind = f"Eagle3 on the inputs of layers {', '.join(map(str, taps))}" if taps else "Eagle"
    size, formats = show_bytes(size_in_bytes(draft.whole)), format_names(draft, draft.specs)
    return f"{kind}: {size}, matrices in {formats}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.2f} B" if parameters >= 1e8 else f"{parameters:,}"


def _backends(shards: Sequence[LayerStack], context: int) -> list[str]:
    """A line for each operation and range of step sizes that has a choice of its own.

    Some operations run only in small steps, and others only in large ones.
    """
    picks = {n: by_operation(one) for n, one in trace_choices(shards, STEP_SIZES, context).items()}
    lines = []
    for operation in sorted(set().union(*picks.values())):
        backend_at = {n: own[operation].backend for n, own in picks.items() if operation in own}
        for backend, run in itertools.groupby(backend_at, backend_at.__getitem__):
            sizes = list(run)
            span = f"{sizes[0]}-{sizes[-1]}" if sizes[1:] else str(sizes[0])
            why = "; ".join(dict.fromkeys(picks[n][operation].reason for n in sizes))
            lines.append(f"  {operation:<32} {span + ' tokens':<17} {backend:<7} {why}")
    return lines
