"""The expert operation: each token through its chosen experts' MLPs, and the weighted sum."""

import importlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from moejax_kernels import backends, gemm
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantized import Weight, check_weight, format_of, uses_fp8_activations
from moejax_kernels.swiglu import Swiglu

_MOSAIC_ROWS = 48  # Rows an expert above which most experts overflow Triton's 64-row tile.


def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    swiglu: Swiglu = Swiglu(),
    activations: str = "auto",
    backend: str = "auto",
) -> jax.Array:
    """Computes `sum_j weights[t, j] * down_e(swiglu(gate_e(x[t]), up_e(x[t])))`, `e = ids[t, j]`.

    No token is dropped, and the sum has a fixed order.

    Args:
        x: bfloat16 or float32 [T, H].
        ids: int32 [T, k]. An id outside 0..E-1 marks an empty choice, which adds nothing.
        weights: float32 [T, k].
        gate, up: [E, I, H], quantized or in `x`'s dtype.
        down: [E, H, I], in the same format.
        swiglu: the activation; `silu(gate) * up` by default.
        activations: as for `linear`; it applies to the inputs of both products.
        backend: "auto", "mosaic", "triton" or "xla".

    Returns:
        [T, H] in `x`'s dtype.
    """
    _check(x, ids, weights, gate, up, down)
    name = choose(ids.size, x.dtype, (gate, up, down), activations, backend).backend
    fp8 = uses_fp8_activations(format_of(gate), activations)
    run = importlib.import_module(f"{__name__}.{name}").experts
    return run(x, ids.astype(jnp.int32), weights.astype(jnp.float32), gate, up, down, fp8, swiglu)


def choose(
    pairs: int, dtype: jnp.dtype, matrices: Sequence[Weight], activations: str, backend: str
) -> backends.Choice:
    """The backend that `experts` uses for `pairs` (token, expert) pairs."""
    fp8 = uses_fp8_activations(format_of(matrices[0]), activations)
    obstacles = gemm.obstacles(dtype, matrices, fp8) | {"xla": None}
    if pairs > _MOSAIC_ROWS * matrices[0].shape[0]:
        order, why = ("mosaic", "triton", "xla"), f"over {_MOSAIC_ROWS} rows an expert"
    else:
        order, why = ("triton", "xla", "mosaic"), f"at most {_MOSAIC_ROWS} rows an expert"
    return backends.choose("experts", backend, {name: obstacles[name] for name in order}, why)


def _check(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate: Weight, up: Weight, down: Weight
) -> None:
    fits = x.ndim == ids.ndim == 2 and len(gate.shape) == 3 and ids.size > 0
    if fits:
        count, width, hidden = gate.shape
        fits = x.shape == (len(ids), hidden) and weights.shape == ids.shape
        fits &= up.shape == gate.shape and down.shape == (count, hidden, width)
    if not fits:
        shapes = ", ".join(str(a.shape) for a in (x, ids, weights, gate, up, down))
        raise ArgumentError(
            "experts takes x [T, H], ids and weights [T, k], gate and up [E, I, H] and "
            f"down [E, H, I]; got {shapes}"
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ArgumentError(f"ids must be integers; got {ids.dtype}")
    for name, matrix in (("gate", gate), ("up", up), ("down", down)):
        check_weight(name, matrix, x.dtype)
        if format_of(matrix) != format_of(gate):
            raise ArgumentError(f"{name} is {format_of(matrix)}, but gate is {format_of(gate)}")
