"""Picks a GEMM's backend and tiles: from the caller's table, the shipped one, or the defaults."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from moejax_kernels import devices, dispatch, gemm
from moejax_kernels.errors import ArgumentError
from moejax_kernels.gemm import plans
from moejax_kernels.gemm.plans import GemmPlan, GemmProblem
from moejax_kernels.gemm.tuning import TuningTable, shipped
from moejax_kernels.quantization import formats
from moejax_kernels.quantization.formats import GROUP, QuantizedArray, Weight

_MAX_JOINED_TOKENS = 128  # Up to here, one weight has too few tiles to fill the GPU.


def group_into_launches(weights: Sequence[Weight], tokens: int) -> list[list[Weight]]:
    """Groups neighbouring linear weights that share an input and can share a Triton launch."""
    groups = [[weights[0]]]
    for previous, weight in itertools.pairwise(weights):
        if tokens > _MAX_JOINED_TOKENS or not _may_follow(previous, weight):
            groups.append([])
        groups[-1].append(weight)
    return groups


def _may_follow(last: Weight, weight: Weight) -> bool:
    if not isinstance(last, QuantizedArray) or not isinstance(weight, QuantizedArray):
        return False
    kinds = {(jax.tree.structure(w), formats.block_of(w), w.scales.dtype) for w in (last, weight)}
    return len(kinds) == 1 and last.input_scale is None and last.shape[0] % GROUP == 0


def plan_gemm(
    weights: Sequence[Weight], tokens: int, top_k: int, dtype: jnp.dtype, activations: str,
    backend: str, tuning: TuningTable | None,
) -> tuple[dispatch.Choice, GemmPlan]:  # fmt: skip
    """Picks the backend and tiles for one launch.

    `weights` are linear weights [N, K] with a `top_k` of 1, or the experts' gate, up and down.
    """
    check_tuning(tuning)
    fp8, device = formats.fp8_inputs(weights, activations), devices.gpu()
    problem = GemmProblem.of(weights, fp8, tokens, top_k)
    tables = {"the tuning table": tuning, "the shipped table": device and shipped(device.name)}
    tuned = {name: entry.plan for name, t in tables.items() if t and (entry := t.get(problem))}
    rankings = [dispatch.Ranking((p.backend,), f"{name}'s choice") for name, p in tuned.items()]
    if problem.is_linear and len(weights) > 1:
        rankings.append(dispatch.Ranking(("triton",), f"one launch for {len(weights)} matrices"))
    named = weights if problem.is_linear else weights[:1]
    choice = dispatch.choose(
        "linear" if problem.is_linear else "experts",
        backend,
        gemm.obstacles(dtype, weights, fp8),
        rankings=[*rankings, rank(problem)],
        weights=tuple(f"{'x'.join(map(str, w.shape))} {formats.format_of(w)}" for w in named),
        problem=problem,
    )
    plan = next((plan for plan in tuned.values() if plan.backend == choice.backend), None)
    return choice, plan or plans.default_plan(problem, choice.backend)


def check_tuning(tuning: TuningTable | None) -> None:
    """Raises unless `tuning` is None, or a table whose plans were checked on this kind of GPU."""
    if tuning is None:
        return
    if not isinstance(tuning, TuningTable):
        raise ArgumentError(f"tuning must be a TuningTable; got {tuning!r}")
    device = devices.gpu()
    if device is None or device.name != tuning.device:
        here = f"this is {device.name!r}" if device else "there is no NVIDIA GPU"
        raise ArgumentError(f"the tuning table was made on {tuning.device!r}, and {here}")


def rank(problem: GemmProblem) -> dispatch.Ranking:
    """The dispatch policy's order of backends for a GEMM that no table has tuned."""
    if not problem.is_linear:
        return dispatch.rank("experts", problem.rows)
    quantized = problem.numerics.bits < 16
    return dispatch.rank("linear" if quantized else "unquantized linear", problem.rows)
