"""The matrix product in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.quantized import QuantizedArray, Weight, dequantize, round_activations


def widen(weight: Weight) -> jax.Array:
    """The weight as an array that XLA can multiply."""
    return dequantize(weight) if isinstance(weight, QuantizedArray) else weight


def matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """x [M, K] times weight [N, K], summed in float32 -> float32 [M, N]."""
    x, rows = x.astype(weight.dtype), len(x)
    if rows == 1 and x.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        # For one row, XLA on the CPU would first write the whole matrix out in float32.
        x = jnp.pad(x, ((0, 1), (0, 0)))
    # The CPU library repacks the right operand on every call, so the weight goes on the left.
    product = lax.dot_general(
        weight,
        x,
        (((1,), (1,)), ((), ())),
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
    return product.T[:rows]


def as_input(x: jax.Array, dtype: jnp.dtype, fp8: bool) -> jax.Array:
    """Rounds `x` [M, K] as a product's input is rounded: to FP8, or else to `dtype`."""
    return round_activations(x) if fp8 else x.astype(dtype)
