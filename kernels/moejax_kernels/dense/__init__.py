"""The linear operation."""

import importlib

import jax
import jax.numpy as jnp

from moejax_kernels import backends, gemm
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantized import QuantizedArray, Weight, check_weight, fp8_inputs

# Below this, the Mosaic kernel has too few 128 x 256 tiles to fill the GPU.
_MOSAIC_OUTPUTS = 96 * 128 * 256


def linear(
    x: jax.Array, weight: Weight, *, activations: str = "auto", backend: str = "auto"
) -> jax.Array:
    """Computes `x @ weight.T`, summed in float32.

    Args:
        x: bfloat16 or float32 [T, K].
        weight: [N, K], quantized or in `x`'s dtype.
        activations: "fp8" rounds `x` to FP8 by the rule of the weight's format, and "unquantized"
            leaves it. "auto" is "fp8" for 8-bit weights that are not `weight_only`.
        backend: "auto", "mosaic", "triton" or "xla".

    Returns:
        [T, N] in `x`'s dtype.
    """
    check_weight("weight", weight, x.dtype)
    if x.ndim != 2 or len(weight.shape) != 2 or x.shape[1] != weight.shape[1] or not x.size:
        raise ArgumentError(
            f"linear takes x [T, K] and weight [N, K]; got {x.shape} and {weight.shape}"
        )
    name = choose(len(x), x.dtype, weight, activations, backend).backend
    (fp8,) = fp8_inputs([weight], activations)
    return importlib.import_module(f"{__name__}.{name}").linear(x, weight, fp8)


def choose(
    tokens: int, dtype: jnp.dtype, weight: Weight, activations: str, backend: str
) -> backends.Choice:
    """The backend that `linear` uses for `tokens` rows."""
    obstacles = gemm.obstacles(dtype, [weight], fp8_inputs([weight], activations)) | {"xla": None}
    if not isinstance(weight, QuantizedArray):
        order, why = ("xla", "mosaic", "triton"), "the vendor's library is best when unquantized"
    elif tokens >= gemm.MOSAIC_TILE and tokens * weight.shape[0] >= _MOSAIC_OUTPUTS:
        order, why = ("mosaic", "triton", "xla"), "enough tiles to fill the tensor cores"
    else:
        order, why = ("triton", "xla", "mosaic"), "too few tiles to fill the tensor cores"
    return backends.choose("linear", backend, {name: obstacles[name] for name in order}, why)
