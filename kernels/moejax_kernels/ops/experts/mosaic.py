"""The expert operation on the Mosaic GEMM."""

import functools

import jax

from moejax_kernels.gemm import MOSAIC_TILE, numerics_for_weight, operands
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.gemm.triton_rows import to_gathered_rows, to_rows
from moejax_kernels.ops.experts.triton_sort import combine, sort_pairs
from moejax_kernels.quantization.formats import Weight
from moejax_kernels.swiglu import Swiglu


@functools.partial(jax.jit, static_argnames=("fp8", "swiglu"))
def experts(
    x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...], fp8: tuple[bool, ...], swiglu: Swiglu,
) -> jax.Array:  # fmt: skip
    """x [T, H], ids and weights [T, k], and the rest for gate, up and down -> [T, H]."""
    gate, up, down = map(operands, matrices, jax.tree.map(lambda b: b.astype("float32"), biases))
    numerics = numerics_for_weight(matrices[0], fp8[0])
    position, tiles = sort_pairs(ids, len(gate.values), MOSAIC_TILE)
    rows, sources = to_gathered_rows(x, position, len(tiles.expert) * MOSAIC_TILE, numerics)
    hidden = grouped_gemm(rows, gate, numerics, tiles, up=up, swiglu=swiglu, sources=sources)
    if not numerics.chained:
        hidden = to_rows(hidden.values, None, len(hidden.values), numerics, tiles)
    out = grouped_gemm(hidden, down, numerics, tiles, interleaved=True)
    return combine(out.values, position, weights, interleaved=True)
