"""Rounds weights to a quantized format, and activations to FP8."""

import functools

import jax
import jax.numpy as jnp

from moejax_kernels.errors import ArgumentError, check_choice
from moejax_kernels.gradients import straight_through
from moejax_kernels.quantization import formats, minifloats
from moejax_kernels.quantization.formats import FORMATS, GROUP, Block, QuantizedArray, block_of
from moejax_kernels.quantization.minifloats import FP4_MAX, FP8_MAX, from_exponent, to_fp8

AMAX_FLOOR = 1e-10  # Keeps the scale of an all-zero block positive.
QUANTIZE_FORMATS = ("fp8-block", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4")  # What `quantize` makes.


@functools.partial(jax.jit, static_argnames="format")
def quantize(weight: jax.Array, format: str = "fp8-block") -> QuantizedArray:
    """Rounds `weight` [..., N, K] to `format`, with each block's scale set by its maximum."""
    check_choice("format", format, QUANTIZE_FORMATS)
    if weight.ndim < 2 or not weight.size:
        raise ArgumentError(f"quantize takes matrices [..., N, K]; got shape {weight.shape}")
    if FORMATS[format].bits == 4 and weight.shape[-1] % 2:
        raise ArgumentError(f"{format} packs pairs of inputs, and there are {weight.shape[-1]}")
    return quantize_in_blocks(weight, format, None)


@straight_through
def round_activations(x: jax.Array, weight: QuantizedArray) -> jax.Array:
    """The float32 values that `x` [M, K] takes in FP8, for a matmul with `weight` [N, K]."""
    if weight.input_scale is not None:
        return to_fp8(x / weight.input_scale).astype(jnp.float32) * weight.input_scale
    return formats.dequantize(quantize_activations(x, weight))


def activation_group(weight: QuantizedArray) -> int | None:
    """How many inputs share an FP8 scale from their maximum: 0 for all, None if it is fixed."""
    if weight.input_scale is not None:
        return None
    return GROUP if weight.format in ("nvfp4", "int4") else block_of(weight)[1]


def quantize_activations(x: jax.Array, weight: QuantizedArray) -> QuantizedArray:
    """`x` [M, K] in FP8, for a matmul with a weight that has no fixed scale for it."""
    exponents = weight.power_of_two or weight.format.startswith("mx")
    return quantize_in_blocks(
        x, "mxfp8" if exponents else "fp8-block", (1, activation_group(weight) or 0)
    )


def quantize_in_blocks(x: jax.Array, format: str, block: Block | None) -> QuantizedArray:
    """Rounds `x` [..., N, K] to `format`, with one scale for each `block` or the usual one."""
    bits, usual, _ = FORMATS[format]
    blocks = formats.to_blocks(x.astype(jnp.float32), block or usual)
    # Magnitudes sort as their bits do, with NaN last. A maximum of floats may skip a NaN on a CPU.
    amax = jnp.abs(blocks).view(jnp.int32).max((-3, -1)).view(jnp.float32)
    largest = FP8_MAX if bits == 8 else FP4_MAX
    global_scale = None
    if format.startswith("mx"):
        scales = minifloats.to_exponent(amax, largest)
        # Multiplied by the inverse, which is exact where a GPU's division is not.
        scaled = blocks * from_exponent(254 - scales)[..., None, :, None]
    elif format == "nvfp4":
        global_scale = jnp.maximum(amax.max((-2, -1), keepdims=True), AMAX_FLOOR)
        global_scale /= FP4_MAX * FP8_MAX
        scales = to_fp8(
            jnp.where(amax == 0, 1, jnp.maximum(amax / (FP4_MAX * global_scale), 2**-9))
        )
        scaled = blocks / (scales.astype(jnp.float32) * global_scale)[..., None, :, None]
    else:
        scales = jnp.maximum(amax, AMAX_FLOOR) * (1 / largest)
        scaled = blocks / scales[..., None, :, None]
    values = (to_fp8 if bits == 8 else minifloats.to_fp4)(formats.from_blocks(scaled, x.shape))
    return QuantizedArray(values, scales, format, block, global_scale)
