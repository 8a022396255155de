"""The expert operation on the Mosaic GEMM."""

import functools

import jax

from moejax_kernels.gemm import MOSAIC_TILE
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.moe import grouped
from moejax_kernels.quantized import Weight
from moejax_kernels.swiglu import Swiglu


@functools.partial(jax.jit, static_argnames=("fp8", "swiglu"))
def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    fp8: bool,
    swiglu: Swiglu,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], gate and up [E, I, H], down [E, H, I] -> [T, H]."""
    gemm = functools.partial(grouped_gemm, swiglu=swiglu)
    return grouped.run(gemm, MOSAIC_TILE, x, ids, weights, (gate, up, down), fp8)
