"""The linear operation as a Mosaic grouped GEMM with one expert."""

import functools

import jax
import jax.numpy as jnp

from moejax_kernels.gemm import MOSAIC_TILE, Tiles, numerics_of, operands
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.quantized import Weight


@functools.partial(jax.jit, static_argnames="fp8")
def linear(x: jax.Array, weight: Weight, fp8: bool) -> jax.Array:
    """x [T, K], weight [N, K] -> [T, N]."""
    count = -(-len(x) // MOSAIC_TILE)
    tiles = Tiles(
        expert=jnp.zeros(count, jnp.int32),
        rows=jnp.full(count, MOSAIC_TILE, jnp.int32),
        used=jnp.full(1, count, jnp.int32),
    )
    rows = to_rows(x, None, count * MOSAIC_TILE, numerics_of(weight, fp8))
    matrix = jax.tree.map(lambda a: a[None], operands(weight))
    return grouped_gemm(rows, matrix, None, tiles).values[: len(x)]
