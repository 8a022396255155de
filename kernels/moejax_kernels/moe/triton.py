"""The expert operation on the Triton GEMMs."""

import functools

import jax
import jax.numpy as jnp

from moejax_kernels.gemm import triton_tile, triton_vector
from moejax_kernels.moe import grouped
from moejax_kernels.quantized import Weight
from moejax_kernels.swiglu import Swiglu

_VECTOR_TOKENS = 2  # The vector kernel reads an expert again for each token that chose it.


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
    if len(x) <= _VECTOR_TOKENS:
        multiply = functools.partial(triton_vector.multiply, experts=ids, fp8=fp8)
        hidden = multiply(x, gate, up=up, swiglu=swiglu, dtype=jnp.float32 if fp8 else x.dtype)
        return multiply(hidden, down, mix=weights, dtype=x.dtype)
    # Half as much again as the mean, so that few experts need a second tile and a second read.
    tile = triton_tile.pick_tile(1.5 * ids.size / gate.shape[0])
    gemm = functools.partial(triton_tile.grouped_gemm, tile=tile, swiglu=swiglu)
    return grouped.run(gemm, tile, x, ids, weights, (gate, up, down), fp8)
