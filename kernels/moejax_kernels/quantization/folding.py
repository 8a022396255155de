"""Turns MXFP8 into block FP8, which runs on the FP8 tensor cores, and back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moejax_kernels.quantization.formats import (
    FORMATS,
    GROUP,
    QuantizedArray,
    Weight,
    dequantize,
    to_blocks,
)
from moejax_kernels.quantization.minifloats import FP8, from_exponent, to_exponent
from moejax_kernels.quantization.rounding import quantize_in_blocks

_BLOCK = FORMATS["fp8-block"].block


@jax.jit
def fold_scales(weight: QuantizedArray) -> QuantizedArray:
    """MXFP8 [..., N, K] as block FP8, with what its scales differ by moved into the exponents.

    Only values below 2 ** -13 of their block's maximum can change, by becoming subnormal.
    """
    bits, scales, _ = _fold(weight)
    return dataclasses.replace(
        weight, values=bits.view(FP8), scales=scales, format="fp8-block", block=None,
        power_of_two=True,
    )  # fmt: skip


@jax.jit
def folding_errors(weight: QuantizedArray) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What folding MXFP8 [..., N, K] does to each block, as three float32 [..., N / 128, K / 128].

    They are the block's scale, and in units of it the squared norms of its change and of its
    values. In those units no square overflows or vanishes.
    """
    _, scales, (change, size) = _fold(weight)
    return scales, change, size


@jax.jit
def worst_error(scales: jax.Array, change: jax.Array, size: jax.Array) -> jax.Array:
    """From `folding_errors`, the most that any matrix moves in relative L2.

    It is infinite if a matrix holds a NaN, which folding would spread over its block.
    """
    weights = (scales / scales.max((-2, -1), keepdims=True)) ** 2
    change, size = ((weights * part).sum((-2, -1)) for part in (change, size))
    errors = jnp.sqrt(change / jnp.where(size == 0, 1, size))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def unfold_scales(weight: Weight) -> Weight:
    """The MXFP8 [..., N, K] that has exactly the numbers of a folded weight, and shares its values.

    A weight that has since been edited into something that MXFP8 cannot hold is returned as it is.
    """
    if not isinstance(weight, QuantizedArray):
        return weight
    if (weight.format, weight.block, weight.power_of_two) != ("fp8-block", None, True):
        return weight
    exponents = to_exponent(jnp.asarray(weight.scales), 1.0)
    if not np.array_equal(from_exponent(exponents), weight.scales, equal_nan=True):
        return weight
    (n, k), span = weight.shape[-2:], FORMATS["mxfp8"].block[1]
    scales = np.asarray(exponents).repeat(GROUP, -2).repeat(GROUP // span, -1)
    cropped: Any = scales[..., :n, : -(-k // span)]
    return dataclasses.replace(weight, scales=cropped, format="mxfp8", power_of_two=False)


def _fold(weight: QuantizedArray) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """The folded values' bits [..., N, K], and each block's scale and two squared norms."""

    def fold(bits: jax.Array, scales: jax.Array) -> Any:
        if bits.ndim > 2:
            # A matrix at a time, so that the stack never exists in float32; and as bits, since XLA
            # on the CPU would convert the whole stack for each.
            return lax.map(lambda own: fold(*own), (bits, scales))
        exact = dequantize(QuantizedArray(bits.view(FP8), scales, "mxfp8", weight.block))
        folded = quantize_in_blocks(exact, "mxfp8", _BLOCK)
        before = to_blocks(exact, _BLOCK) * from_exponent(254 - folded.scales)[:, None, :, None]
        change = to_blocks(folded.values.astype(jnp.float32), _BLOCK) - before
        norms = tuple((part**2).sum((1, 3)) for part in (change, before))
        return folded.values.view(jnp.uint8), from_exponent(folded.scales), norms

    return fold(weight.values.view(jnp.uint8), weight.scales)
