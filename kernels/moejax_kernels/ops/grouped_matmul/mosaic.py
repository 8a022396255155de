"""The plain grouped GEMM on the FP8 tensor cores, for inputs that are to be rounded to FP8."""

import jax
import jax.numpy as jnp

from moejax_kernels import gemm
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.ops.grouped_matmul import Tiles
from moejax_kernels.quantization.formats import Weight


@jax.jit
def rounded_matmul(x: jax.Array, weights: Weight, tiles: Tiles) -> jax.Array:
    """x [R, K] in tiles of 128 rows, and FP8 weights [E, N, K] -> [R, N]."""
    numerics, experts = gemm.numerics_for_weight(weights, fp8=True), tiles.experts(len(x))
    is_used, first = jnp.arange(len(experts)) < tiles.first[-1], tiles.first
    rows = is_used * jnp.int32(tiles.size)
    table = gemm.TileMap(experts, rows, first[experts], first[experts + 1], first[-1:])
    inputs = to_rows(x, None, len(x), numerics, table)
    out = grouped_gemm(inputs, gemm.operands(weights), numerics, table).values
    return jnp.where(is_used.repeat(tiles.size)[:, None], out, 0)
