"""The matrix products that the linear and expert operations are built from."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.quantized import GROUP, QuantizedArray, Weight, block_of, format_of

MOSAIC_TILE = 128  # Rows of a Mosaic tile: two warpgroups of 64.


class Rows(NamedTuple):
    """A GEMM's input: bfloat16 [R, K], or E4M3 [R, K] with float32 scales [ceil(K / 128), R]."""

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


class Matrix(NamedTuple):
    """A GEMM's weights [E, N, K], their scales if they are FP8, and their float32 biases [E, N]."""

    values: jax.Array
    scales: jax.Array | None
    bias: jax.Array | None


def operands(weight: Weight, bias: jax.Array | None = None) -> Matrix:
    """The arrays that a kernel takes for a weight."""
    if isinstance(weight, QuantizedArray):
        return Matrix(weight.values, weight.scales, bias)
    return Matrix(weight, None, bias)


def obstacles(
    dtype: jnp.dtype, weights: Sequence[Weight], fp8: Sequence[bool]
) -> dict[str, str | None]:
    """What keeps the Triton and the Mosaic GEMMs from taking `weights` [..., N, K]."""
    triton = mosaic = None
    if len(set(zip(map(format_of, weights), fp8, strict=True))) > 1:
        triton = "the matrices differ in format"
    for weight, rounded in zip(weights, fp8, strict=True):
        n, k = weight.shape[-2:]
        if k % 16:
            triton = f"{k} inputs are not a multiple of 16"
        if n % MOSAIC_TILE or k % GROUP:
            mosaic = f"{n} outputs and {k} inputs are not both multiples of {MOSAIC_TILE}"
        if not isinstance(weight, QuantizedArray):
            continue
        if not rounded:
            mosaic = "it multiplies FP8 weights by FP8 activations only"
        if weight.format != "fp8-block":
            triton = f"it does not read {weight.format}"
        elif block_of(weight) != (GROUP, GROUP):
            triton = f"the blocks are {block_of(weight)}, not {GROUP} x {GROUP}"
        elif rounded and weight.input_scale is not None:
            triton = "it does not take a fixed input scale"
    if len({w.power_of_two for w in weights if isinstance(w, QuantizedArray)}) > 1:
        triton = "the matrices round their inputs differently"
    if dtype != jnp.bfloat16:
        triton = f"it takes bfloat16 activations, not {dtype}"
    return {"triton": triton, "mosaic": triton or mosaic}


def scaling(weight: Weight, fp8: bool) -> str | None:
    """How a kernel scales its inputs for FP8: by "amax", by a "power" of two, or not at all."""
    if not fp8 or not isinstance(weight, QuantizedArray):
        return None
    return "power" if weight.power_of_two else "amax"
