"""Finds the GEMMs of a model, or of one expert shape, that have kernels to tune."""

import functools
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from moejax.bench.moe import SHAPES
from moejax.bench.workloads import weight_specs
from moejax.loading import folding
from moejax.loading.backends import trace_choices
from moejax.loading.options import LoadOptions
from moejax.loading.plan import abstract_target, open_source, precision_for
from moejax.utils.arguments import check_positive
from moejax_kernels import dispatch, experts
from moejax_kernels.errors import ArgumentError, check_choice
from moejax_kernels.gemm.plans import GemmProblem
from moejax_kernels.gemm.tuning import bucket
from moejax_kernels.quantization.formats import fp8_inputs
from moejax_models import sizes
from moejax_models.presets import PRESETS


def problems_of(
    name: str, options: LoadOptions, tokens: Sequence[int], only: str | None
) -> tuple[list[GemmProblem], list[str]]:
    """Returns the distinct problems, and a line about each GEMM that must stay on xla."""
    if only is not None:
        check_choice("only", only, ("linear", "experts"))
    check_positive(tokens=tokens)
    is_shape = name in SHAPES and name not in PRESETS and not os.path.isdir(name)
    choices = (_shape_choices if is_shape else _model_choices)(name, options, tokens)
    gemms = [one for one in choices if one.problem and only in (None, one.operation)]
    gemms.sort(key=lambda one: one.problem.shape)  # So that each shape's weights are made once.
    problems = [bucket(one.problem) for one in gemms if not one.obstacles["triton"]]
    left = [
        f"{one.weights[0].split()[0]} stays on xla: {one.obstacles['triton']}"
        for one in gemms
        if one.obstacles["triton"]
    ]
    if not problems:
        raise ArgumentError("; ".join(["there is nothing to tune", *left[:1]]))
    return list(dict.fromkeys(problems)), list(dict.fromkeys(left))


def _model_choices(name: str, options: LoadOptions, tokens: Sequence[int]) -> list[dispatch.Choice]:
    model = abstract_target(open_source(name, options), options)
    model.precision.check_patterns(model.specs)
    fp8_inputs(sizes.matrices(model.whole), options.activations)  # Raises if none can be FP8.
    shard = folding.planned(model, options).shard
    return [one for step in trace_choices([shard], tokens, 1).values() for one in step]


def _shape_choices(name: str, options: LoadOptions, tokens: Sequence[int]) -> list[dispatch.Choice]:
    if options.kernels.parallel.devices > 1:
        raise ArgumentError(f"--tensor and --expert split a model, and {name} is one shape")
    (shape, top_k), precision = SHAPES[name], precision_for(options, set())
    precision.check_patterns(specs := weight_specs(shape))
    weights = [folding.planned_weight(precision.abstract(spec), options) for spec in specs]
    with dispatch.recording(dry_run=True) as choices:
        for count in tokens:
            x = jnp.zeros((count, shape[2]), jnp.bfloat16)
            ids = jnp.zeros((count, top_k), jnp.int32)
            run = functools.partial(experts, x, ids, ids, activations=options.activations)
            jax.eval_shape(run, *weights)
    return choices
