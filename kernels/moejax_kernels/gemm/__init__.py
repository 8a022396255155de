"""The matrix products that the linear and expert operations are built from."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.quantized import GROUP, QuantizedArray, Weight, format_of

MOSAIC_TILE = 128  # Rows of a Mosaic tile: two warpgroups of 64.


class Rows(NamedTuple):
    """A GEMM's input: bfloat16 [R, K], or E4M3 [R, K] with float32 scales [K / 128, R]."""

    values: jax.Array
    scales: jax.Array | None


class Tiles(NamedTuple):
    """Which expert multiplies each tile of rows. Tiles in use come first.

    Attributes:
        expert: int32 [tiles].
        rows: int32 [tiles], how many of the tile's rows are real; 0 in a tile that is not in use.
        used: int32 [1], the number of tiles in use.
    """

    expert: jax.Array
    rows: jax.Array
    used: jax.Array


def operands(weight: Weight) -> tuple[jax.Array, jax.Array | None]:
    """A weight's values, and its scales if it has any."""
    if isinstance(weight, QuantizedArray):
        return weight.values, weight.scales
    return weight, None


def obstacles(dtype: jnp.dtype, weights: Sequence[Weight], fp8: bool) -> dict[str, str | None]:
    """What keeps the Triton and the Mosaic GEMMs from taking `weights` [..., N, K]."""
    triton = mosaic = None
    for weight in weights:
        n, k = weight.shape[-2:]
        if k % GROUP:
            triton = f"{k} inputs are not a multiple of {GROUP}"
        if n % MOSAIC_TILE:
            mosaic = f"{n} outputs are not a multiple of {MOSAIC_TILE}"
        if isinstance(weight, QuantizedArray) and not fp8:
            mosaic = "it multiplies FP8 weights by FP8 activations only"
        if format_of(weight) == "mxfp8":
            triton = "it does not read mxfp8"
    if dtype != jnp.bfloat16:
        triton = f"it takes bfloat16 activations, not {dtype}"
    return {"triton": triton, "mosaic": triton or mosaic}
