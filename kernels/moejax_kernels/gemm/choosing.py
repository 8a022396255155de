"""Picks the backend and the plan for a product: by the caller's table, or else by rule."""

from collections.abc import Sequence

import jax.numpy as jnp

from moejax_kernels import backends, gemm
from moejax_kernels.errors import ArgumentError
from moejax_kernels.gemm import plans
from moejax_kernels.gemm.plans import Case, Plan
from moejax_kernels.gemm.tuning import TuningTable
from moejax_kernels.quantized import Weight, fp8_inputs

# The kernels for other formats, and for fixed input scales, have only been interpreted and
# compiled. They run when they are named, or when the tuner has checked them on this GPU.
_PROVEN = ("bfloat16", "float32", "fp8-block")
_MOSAIC_ROWS = 48  # Rows an expert above which most experts overflow Triton's 64-row tile.
# Below this, a linear product has too few of Mosaic's 128 x 256 tiles to fill the GPU.
_MOSAIC_OUTPUTS = 96 * 128 * 256


def choose(
    weights: Sequence[Weight],
    tokens: int,
    top_k: int,
    dtype: jnp.dtype,
    activations: str,
    backend: str,
    tuning: TuningTable | None,
) -> tuple[backends.Choice, Plan]:
    """For one linear weight [N, K] and a `top_k` of 1, or for the experts' gate, up and down."""
    fp8 = fp8_inputs(weights, activations)
    case, obstacles = Case.of(weights, fp8, tokens, top_k), gemm.obstacles(dtype, weights, fp8)
    order, why = _rank(case)
    check_tuning(tuning)
    entry = tuning.get(case) if tuning else None
    if entry:
        order, why = (entry.plan.backend, *order), "the tuning table's choice"
    operation = "linear" if case.is_linear else "experts"
    choice = backends.choose(operation, backend, {name: obstacles[name] for name in order}, why)
    if entry and entry.plan.backend == choice.backend:
        return choice, entry.plan
    return choice, plans.usual(case, choice.backend)


def check_tuning(tuning: TuningTable | None) -> None:
    """Raises unless `tuning` is None, or a table whose plans were checked on this kind of GPU."""
    if tuning is None:
        return
    if not isinstance(tuning, TuningTable):
        raise ArgumentError(f"tuning must be a TuningTable; got {tuning!r}")
    device = backends.gpu()
    if device is None or device.name != tuning.device:
        here = f"this is {device.name!r}" if device else "there is no NVIDIA GPU"
        raise ArgumentError(f"the tuning table was made on {tuning.device!r}, and {here}")


def _rank(case: Case) -> tuple[tuple[str, ...], str]:
    """The backends, best first, and why."""
    few, many, vendor = (
        ("triton", "xla", "mosaic"),
        ("mosaic", "triton", "xla"),
        ("xla", "mosaic", "triton"),
    )
    if case.is_linear and case.numerics.bits == 16:
        return vendor, "the vendor's library is best when unquantized"
    if case.numerics.format not in _PROVEN or not case.numerics.chained:
        return vendor, "moejax has no kernel for this format that has run on a GPU"
    if case.is_linear:
        if case.tokens >= gemm.MOSAIC_TILE and case.tokens * case.shape[0] >= _MOSAIC_OUTPUTS:
            return many, "enough tiles to fill the tensor cores"
        return few, "too few tiles to fill the tensor cores"
    if case.tokens * case.top_k > _MOSAIC_ROWS * case.shape[0]:
        return many, f"over {_MOSAIC_ROWS} rows an expert"
    return few, f"at most {_MOSAIC_ROWS} rows an expert"
