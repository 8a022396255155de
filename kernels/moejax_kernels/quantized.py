"""The quantized array, and the arithmetic that fills and reads it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.errors import ArgumentError, check_choice

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0
AMAX_FLOOR = 1e-10  # Keeps the scale of an all-zero block positive.
GROUP = 128  # Input channels that share a block-FP8 scale, in weights and in activations.

BLOCKS = {
    "fp8-block": (GROUP, GROUP),
    "mxfp8": (1, 32),
}  # Format: the (outputs, inputs) that share a scale.
FORMATS = tuple(BLOCKS)
ACTIVATIONS = ("auto", "fp8", "unquantized")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """Matrices `W[..., n, k] = values[..., n, k] * scales[..., n // rows, k // columns]`.

    Attributes:
        values: E4M3 [..., N, K], for N outputs and K inputs.
        scales: [..., ceil(N / rows), ceil(K / columns)]. The last blocks may be partial.
        format: "fp8-block" has blocks of 128 x 128 and float32 scales. "mxfp8" has blocks of
            1 x 32 and uint8 scales, in which byte e stands for `2 ** (e - 127)`.
    """

    values: jax.Array
    scales: jax.Array
    format: str = dataclasses.field(default="fp8-block", metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Weight = jax.Array | QuantizedArray


def format_of(weight: Weight) -> str:
    """The weight's quantized format, or else the name of its dtype."""
    return weight.format if isinstance(weight, QuantizedArray) else weight.dtype.name


def check_weight(name: str, weight: Weight, dtype: jnp.dtype) -> None:
    """Raises unless `weight` is well formed and can multiply activations of `dtype`."""
    if dtype not in (jnp.bfloat16, jnp.float32):
        raise ArgumentError(f"activations must be bfloat16 or float32; got {dtype}")
    if not isinstance(weight, QuantizedArray):
        if weight.dtype != dtype:
            raise ArgumentError(f"{name} is {weight.dtype}, but the activations are {dtype}")
        return
    check_choice("format", weight.format, FORMATS)
    grid = _grid(weight.shape, BLOCKS[weight.format])
    kind = "uint8" if weight.format == "mxfp8" else "float32"
    if (weight.values.dtype, weight.scales.dtype.name, weight.scales.shape) != (FP8, kind, grid):
        raise ArgumentError(
            f"{name} needs float8_e4m3fn values and {kind} scales of shape {grid}; got "
            f"{weight.values.dtype} and {weight.scales.dtype} of shape {weight.scales.shape}"
        )


def uses_fp8_activations(format: str, activations: str) -> bool:
    """Whether a product with weights in `format` rounds its input to FP8 first."""
    check_choice("activations", activations, ACTIVATIONS)
    if activations == "fp8" and format not in FORMATS:
        raise ArgumentError(f"activations='fp8' needs 8-bit weights, and these are {format}")
    return format in FORMATS and activations != "unquantized"


@functools.partial(jax.jit, static_argnames="format")
def quantize(weight: jax.Array, format: str = "fp8-block") -> QuantizedArray:
    """Rounds `weight` [..., N, K] to `format`, with each block's scale set by its maximum."""
    check_choice("format", format, FORMATS)
    if weight.ndim < 2:
        raise ArgumentError(f"quantize takes matrices [..., N, K]; got shape {weight.shape}")
    return QuantizedArray(*_quantize(weight, BLOCKS[format], format), format)


def dequantize(weight: QuantizedArray) -> jax.Array:
    """The float32 matrices [..., N, K] that `weight` stands for."""
    return _dequantize(weight.values, weight.scales, BLOCKS[weight.format])


def round_activations(x: jax.Array, format: str = "fp8-block") -> jax.Array:
    """The float32 values that `x` [M, K] takes in FP8: each row in blocks as wide as `format`'s."""
    block = (1, BLOCKS[format][1])
    return _dequantize(*_quantize(x, block, format), block)


def to_fp8(x: jax.Array) -> jax.Array:
    """Rounds to E4M3, saturating: a bare cast gives NaN above 464."""
    # Without the barrier, XLA on the GPU deletes this cast when a widening one follows.
    return lax.optimization_barrier(jnp.clip(x, -FP8_MAX, FP8_MAX).astype(FP8))


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def _to_blocks(x: jax.Array, block: tuple[int, int]) -> jax.Array:
    """[..., N, K] -> [..., N / rows, rows, K / columns, columns], padded with zeros."""
    *lead, down, across = _grid(x.shape, block)
    padding = [(0, 0)] * len(lead) + [(0, -x.shape[-2] % block[0]), (0, -x.shape[-1] % block[1])]
    return jnp.pad(x, padding).reshape(*lead, down, block[0], across, block[1])


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    *lead, down, rows, across, columns = blocks.shape
    return blocks.reshape(*lead, down * rows, across * columns)[..., : shape[-2], : shape[-1]]


def _quantize(x: jax.Array, block: tuple[int, int], format: str) -> tuple[jax.Array, jax.Array]:
    blocks = _to_blocks(x.astype(jnp.float32), block)
    amax = jnp.abs(blocks).max((-3, -1))
    if format == "mxfp8":
        # ceil(log2(amax / 448)), exactly, from the bits: 448 is 1.75 * 2 ** 8. The least is
        # 2 ** -126, since devices flush smaller numbers to zero.
        exponent = ((amax.view(jnp.int32) + 0x1FFFFF) >> 23) - 8
        scales = jnp.clip(exponent, 1, 254).astype(jnp.uint8)
        # Multiplied by the inverse, which is exact where a GPU's division is not.
        scaled = blocks * _numbers(254 - scales)[..., :, None, :, None]
    else:
        scales = jnp.maximum(amax, AMAX_FLOOR) * (1 / FP8_MAX)
        scaled = blocks / scales[..., :, None, :, None]
    return to_fp8(_from_blocks(scaled, x.shape)), scales


def _dequantize(values: jax.Array, scales: jax.Array, block: tuple[int, int]) -> jax.Array:
    blocks = _to_blocks(values.astype(jnp.float32), block)
    return _from_blocks(blocks * _numbers(scales)[..., :, None, :, None], values.shape)


def _numbers(scales: jax.Array) -> jax.Array:
    """Scales in float32. As an exponent, byte 255 stands for NaN."""
    if scales.dtype != jnp.uint8:
        return scales
    return jnp.where(scales == 255, jnp.nan, (scales.astype(jnp.int32) << 23).view(jnp.float32))
