"""Finds the backend of each of a model's operations, by tracing it while dispatch records."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moejax.engine.runner.limits import PREFILL_CHUNK
from moejax.utils import progress
from moejax_kernels import RaggedBatch, devices, dispatch
from moejax_kernels.dispatch import Choice
from moejax_models.cache import pages_for
from moejax_models.decoder import LayerStack
from moejax_models.parallel.mesh import AXES

STEP_SIZES = [2**n for n in range(14)]  # The numbers of tokens that a step can have.


def trace_choices(
    shards: Sequence[LayerStack], sizes: Iterable[int], context: int
) -> dict[int, list[Choice]]:
    """What dispatch picks in a step of each size, for an abstract model and any abstract draft.

    It raises if a backend that the user named cannot run an operation.
    """
    model, *drafts = shards
    model = copy.copy(model)
    distinct = {(jax.tree.structure(one), *jax.tree.leaves(one)): one for one in model.layers}
    model.layers = nnx.List(distinct.values())

    def step(tokens: int, model: Any, drafts: Any) -> None:
        ids, one = jnp.zeros(tokens, jnp.int32), jnp.ones(2, jnp.int32)
        batch = RaggedBatch(one, one[:1], jnp.zeros((1, pages_for(context)), jnp.int32), tokens)
        output = model(ids, batch, model.empty_cache(1))
        output = output._replace(points=output.points[:1] * (len(model.config.layers) + 1))
        for draft in drafts:
            draft(model, ids, draft.features(output), batch, draft.empty_cache(1))

    parallel, found = model.options.parallel, {}
    mesh = list(zip(AXES, (parallel.expert, parallel.tensor), strict=True))
    for tokens in sizes:
        with dispatch.recording(dry_run=True) as found[tokens]:
            jax.make_jaxpr(functools.partial(step, tokens), axis_env=mesh)(model, drafts)
    return found


def by_operation(choices: Iterable[Choice]) -> dict[str, Choice]:
    """The choices by name. A GEMM has one name for each weight, with its shape and format."""
    return {
        f"{choice.operation} {weight}".strip(): choice
        for choice in choices
        for weight in choice.weights or [""]
    }


def warn_of_slow_kernels(shard: LayerStack, context: int) -> None:
    """Says on stderr why a GPU's experts or attention run on `xla`, unless that was asked for."""
    if (unused := devices.unused_gpu()) is not None:
        _say_once(unused)
    if devices.gpu() is None:
        return
    reasons: dict[str, str] = {}
    for choices in trace_choices([shard], (1, PREFILL_CHUNK), context).values():
        for choice in sorted(choices, key=lambda choice: choice.operation != "experts"):
            is_minor = choice.operation in ("linear", "norm", "routing", "absorption")
            if choice.backend == "xla" and choice.reason != dispatch.ASKED_FOR and not is_minor:
                part = "the experts" if choice.operation == "experts" else "attention"
                reasons.setdefault(part, choice.reason)
    if reasons:
        why = "; ".join(dict.fromkeys(reasons.values()))
        _say_once(f"the slower xla backend runs {' and '.join(reasons)} ({why})")


@functools.cache
def _say_once(message: str) -> None:
    progress.say(f"moejax: {message}")
