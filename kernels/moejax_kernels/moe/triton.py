"""The expert operation on the Triton GEMMs."""

import functools

import jax
import jax.numpy as jnp

from moejax_kernels.gemm import operands, scaling, triton_tile, triton_vector
from moejax_kernels.moe import grouped
from moejax_kernels.quantized import Weight
from moejax_kernels.swiglu import Swiglu

_VECTOR_TOKENS = 2  # The vector kernel reads an expert again for each token that chose it.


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
    gate, up, down = map(operands, matrices, biases)
    rule = scaling(matrices[0], fp8[0])
    if len(x) <= _VECTOR_TOKENS:
        multiply = functools.partial(triton_vector.multiply, experts=ids, scaling=rule)
        hidden = multiply(x, gate, up=up, swiglu=swiglu, dtype=jnp.float32 if rule else x.dtype)
        return multiply(hidden, down, mix=weights, dtype=x.dtype)
    # Half as much again as the mean, so that few experts need a second tile and a second read.
    tile = triton_tile.pick_tile(1.5 * ids.size / len(gate.values))
    gemm = functools.partial(triton_tile.grouped_gemm, tile=tile, swiglu=swiglu, scaling=rule)
    return grouped.run(gemm, tile, x, ids, weights, (gate, up, down), rule)
