"""The expert operation on the Mosaic GEMM."""

import functools

import jax

from moejax_kernels.gemm import MOSAIC_TILE, operands, scaling
from moejax_kernels.gemm.mosaic import grouped_gemm
from moejax_kernels.moe import grouped
from moejax_kernels.quantized import Weight
from moejax_kernels.swiglu import Swiglu


@functools.partial(jax.jit, static_argnames=("fp8", "swiglu"))
def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...],
    fp8: tuple[bool, ...],
    swiglu: Swiglu,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], and the rest for gate, up and down -> [T, H]."""
    rule = scaling(matrices[0], fp8[0])
    gemm = functools.partial(grouped_gemm, swiglu=swiglu, scaling=rule)
    return grouped.run(
        gemm, MOSAIC_TILE, x, ids, weights, list(map(operands, matrices, biases)), rule
    )
