"""The GEMMs that the linear and expert operations are built from."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels import devices
from moejax_kernels.quantization.formats import (
    FORMATS,
    GROUP,
    QuantizedArray,
    Weight,
    block_of,
    format_of,
)

MOSAIC_TILE = 128  # Rows of a Mosaic tile: two warpgroups of 64.
SCALINGS = (None, "amax", "power", "mx", "row", "fixed")
_INT4_BLOCKS = ((1, 32), (1, 64), (1, 128))


class Numerics(NamedTuple):
    """How a GEMM's operands are stored and rounded.

    Attributes:
        format: the weight's quantized format or dtype.
        scaling: None if the inputs are not rounded to FP8. Otherwise their scale is, for each 128,
            set by their "amax" or that rounded up to a "power" of two; such a power for each 32
            ("mx"); set by the amax of the whole "row"; or "fixed" by the weight.
        group: the inputs that share an int4 weight's scale, where that is not the usual number.
    """

    format: str
    scaling: str | None
    group: int | None = None

    @property
    def bits(self) -> int:
        return FORMATS[self.format].bits if self.format in FORMATS else 16

    @property
    def span(self) -> int:
        """The number of inputs that share a weight's scale, or 0 if a row has only one."""
        return self.group or (FORMATS[self.format].block[1] if self.format in FORMATS else 0)

    @property
    def scaled_blocks(self) -> bool:
        """Whether a weight's scale is shared by 128 outputs of 128 inputs."""
        return self.format == "fp8-block"

    @property
    def planes(self) -> int:
        """How many packed weights fit in 16 bits, if they are dequantized in registers; else 0."""
        return 16 // self.bits if self.span and not self.scaled_blocks else 0

    @property
    def scaled_rows(self) -> bool:
        """Whether a GEMM's input comes with scales. MX scales are folded into bfloat16 instead."""
        return self.scaling not in (None, "mx")

    @property
    def scaled_per_step(self) -> bool:
        """Whether the partial sum over each 128 inputs must be multiplied by a scale."""
        return self.scaled_rows or self.scaled_blocks

    @property
    def upcast(self) -> bool:
        """Whether the weights become bfloat16 in registers on their way to the tensor cores."""
        return self.bits < 16 and (self.planes > 0 or self.scaling is None)

    @property
    def chained(self) -> bool:
        """Whether the gate and up GEMM's epilogue can write the down GEMM's input directly."""
        return self.scaling in ((None, "mx") if self.planes else (None, "amax", "power"))


class GemmInput(NamedTuple):
    """A GEMM's input [R, K], with float32 scales [ceil(K / 128), R] if it was rounded to E4M3."""

    values: jax.Array
    scales: jax.Array | None


class TileMap(NamedTuple):
    """Which expert multiplies each tile of rows. Tiles in use come first.

    Attributes:
        expert: int32 [tiles].
        rows: int32 [tiles], how many of the tile's rows are real; 0 in a tile that is not in use.
        first, end: int32 [tiles], the range of the tiles that have the same expert.
        used: int32 [1], the number of tiles in use.
    """

    expert: jax.Array
    rows: jax.Array
    first: jax.Array
    end: jax.Array
    used: jax.Array


class GemmWeight(NamedTuple):
    """The arrays that a kernel takes for a weight.

    Attributes:
        values: [E, N, K], or [E, N, K / 2] in a 4-bit format.
        scales: those that vary along a row.
        outer: float32 [E, 1 or N, 1], the scales that multiply a whole sum.
        bias: [E, N].

    For several linear weights that are multiplied as one, each is a tuple of their arrays.
    """

    values: Any
    scales: Any
    outer: Any
    bias: Any


def operands(weight: Weight, bias: jax.Array | None = None) -> GemmWeight:
    if not isinstance(weight, QuantizedArray):
        return GemmWeight(weight, None, None, bias)
    if block_of(weight)[1]:
        scales = weight.scales
        if short := -scales.size % (4 // scales.dtype.itemsize):  # They are read a word at a time.
            scales = jnp.pad(scales.ravel(), (0, short))
        return GemmWeight(weight.values, scales, weight.global_scale, bias)
    return GemmWeight(weight.values, None, weight.scales, bias)


def join(matrices: Sequence[GemmWeight]) -> GemmWeight:
    """Joins weights for one launch. Each but the last must have a multiple of 128 outputs."""
    return matrices[0] if len(matrices) == 1 else jax.tree.map(lambda *own: own, *matrices)


def outputs_of(matrix: GemmWeight) -> tuple[int, dict[str, Any]]:
    """Returns a weight's number of outputs, and a kernel's constants for joined weights.

    The constants are each weight's first output, and each array's elements for 128 outputs.
    """
    if not isinstance(matrix.values, tuple):
        return matrix.values.shape[-2], {"STARTS": None, "STRIDES": None}
    *starts, total = itertools.accumulate(map(len, matrix.values), initial=0)
    if matrix.outer and matrix.outer[0].size == 1:  # Every output has the same.
        matrix = matrix._replace(outer=None)
    strides = (arrays[0].size * GROUP // starts[1] if arrays else 0 for arrays in matrix)
    return total, {"STARTS": tuple(starts), "STRIDES": tuple(strides)}


def numerics_for_weight(weight: Weight, fp8: bool) -> Numerics:
    """The numerics of a GEMM with this weight. `fp8` says whether its inputs are quantized."""
    if not fp8 or not isinstance(weight, QuantizedArray):
        scaling = None
    elif weight.input_scale is not None:
        scaling = "fixed"
    elif weight.format.startswith("mx"):
        scaling = "mx"
    elif not block_of(weight)[1]:
        scaling = "row"
    else:
        scaling = "power" if weight.power_of_two else "amax"
    format, group = format_of(weight), None
    if isinstance(weight, QuantizedArray) and format == "int4":
        group = None if block_of(weight) == FORMATS[format].block else block_of(weight)[1]
    return Numerics(format, scaling, group)


def fixed_scale(weight: Weight, numerics: Numerics) -> jax.Array | None:
    """The weight's fixed input scale [..., 1, 1], if it is in use."""
    if isinstance(weight, QuantizedArray) and numerics.scaling == "fixed":
        return weight.input_scale
    return None


def obstacles(
    dtype: jnp.dtype, weights: Sequence[Weight], fp8: Sequence[bool]
) -> dict[str, str | None]:
    """What keeps each backend from taking `weights` [..., N, K] together."""
    kinds = list(map(numerics_for_weight, weights, fp8))
    triton = next(filter(None, map(_triton_obstacle, weights, kinds)), None)
    mosaic = next(filter(None, map(_mosaic_obstacle, weights, kinds)), None)
    if len(set(kinds)) > 1:
        triton = "the matrices differ in format, or in how they round their inputs"
    if dtype != jnp.bfloat16:
        triton = f"it takes bfloat16 activations, not {dtype}"
    return {"triton": triton, "mosaic": triton or mosaic, "xla": None}


def _triton_obstacle(weight: Weight, numerics: Numerics) -> str | None:
    if isinstance(weight, QuantizedArray):
        blocks = _INT4_BLOCKS if weight.format == "int4" else (FORMATS[weight.format].block,)
        if block_of(weight) not in blocks:
            return f"the blocks are {block_of(weight)}, not {' or '.join(map(str, blocks))}"
        if weight.power_of_two and numerics.scaling == "row":
            return "it does not round a whole row's scale to a power of two"
        if obstacle := _fp8_obstacle(numerics):
            return obstacle
    k, unit = weight.shape[-1], 16 * (numerics.planes or 1)
    return f"{k} inputs are not a multiple of {unit}" if k % unit else None


def _fp8_obstacle(numerics: Numerics) -> str | None:
    """MXFP8's values are widened by integer instructions, but NVFP4's scales are converted."""
    if numerics.format not in ("mxfp8", "mxfp4", "int4"):
        return devices.fp8_obstacle(f"{numerics.format} weights")
    return devices.fp8_obstacle("FP8 activations") if numerics.scaling else None


def _mosaic_obstacle(weight: Weight, numerics: Numerics) -> str | None:
    n, k = weight.shape[-2:]
    if numerics.planes:
        return f"it does not read {numerics.format}"
    if numerics.scaling == "fixed":
        return "it does not take a fixed input scale"
    if numerics.upcast:
        return "it multiplies FP8 weights by FP8 activations only"
    if n % MOSAIC_TILE or k % GROUP:
        return f"{n} outputs and {k} inputs are not both multiples of {MOSAIC_TILE}"
    return None
