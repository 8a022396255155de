"""The linear operation."""

import importlib

import jax

from moejax_kernels.errors import ArgumentError
from moejax_kernels.gemm.choosing import choose
from moejax_kernels.gemm.tuning import TuningTable
from moejax_kernels.quantized import Weight, check_weight, fp8_inputs


def linear(
    x: jax.Array,
    weight: Weight,
    *,
    activations: str = "auto",
    backend: str = "auto",
    tuning: TuningTable | None = None,
) -> jax.Array:
    """Computes `x @ weight.T`, summed in float32.

    Args:
        x: bfloat16 or float32 [T, K].
        weight: [N, K], quantized or in `x`'s dtype.
        activations: "fp8" rounds `x` to FP8 by the rule of the weight's format, and "unquantized"
            leaves it. "auto" is "fp8" for 8-bit weights that are not `weight_only`.
        backend: "auto", "mosaic", "triton" or "xla".
        tuning: a table from `moejax tune`. Its entry for this call, if it has one, picks the tiles,
            and the backend too if that is "auto".

    Returns:
        [T, N] in `x`'s dtype.
    """
    check_weight("weight", weight, x.dtype)
    if x.ndim != 2 or len(weight.shape) != 2 or x.shape[1] != weight.shape[1] or not x.size:
        raise ArgumentError(
            f"linear takes x [T, K] and weight [N, K]; got {x.shape} and {weight.shape}"
        )
    _, plan = choose([weight], len(x), 1, x.dtype, activations, backend, tuning)
    run = importlib.import_module(f"{__name__}.{plan.backend}").linear
    (fp8,) = fp8_inputs([weight], activations)
    return run(x, weight, fp8, plan) if plan.configs else run(x, weight, fp8)
