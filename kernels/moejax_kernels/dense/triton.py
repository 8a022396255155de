"""The linear operation on the Triton GEMMs."""

import functools

import jax

from moejax_kernels.gemm import Rows, operands, scaling, triton_tile, triton_vector
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.quantized import Weight

_VECTOR_TOKENS = 2  # The vector kernel reads the weight once a token.


@functools.partial(jax.jit, static_argnames="fp8")
def linear(x: jax.Array, weight: Weight, fp8: bool) -> jax.Array:
    """x [T, K], weight [N, K] -> [T, N]."""
    matrix, rule = operands(weight), scaling(weight, fp8)
    if len(x) <= _VECTOR_TOKENS:
        return triton_vector.multiply(x, matrix, scaling=rule, dtype=x.dtype)
    rows = to_rows(x, None, len(x), rule) if rule else Rows(x, None)
    return triton_tile.grouped_gemm(rows, matrix, None, None, triton_tile.pick_tile(len(x))).values
