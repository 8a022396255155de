"""The expert operation on the Mosaic GEMM."""

import functools

import jax

from moejax_kernels.gemm import MOSAIC_TILE
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.moe import grouped
from moejax_kernels.quantized import Weight


@functools.partial(jax.jit, static_argnames="fp8")
def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    fp8: bool,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], gate and up [E, I, H], down [E, H, I] -> [T, H]."""
    return grouped.run(grouped_gemm, MOSAIC_TILE, x, ids, weights, (gate, up, down), fp8)
