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

BLOCKS = {"fp8-block": (GROUP, GROUP)}  # Format: the (outputs, inputs) that share a scale.
FORMATS = tuple(BLOCKS)
ACTIVATIONS = ("auto", "fp8", "unquantized")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """Matrices `W[..., n, k] = values[..., n, k] * scales[..., n // rows, k // columns]`.

    Attributes:
        values: E4M3 [..., N, K], for N outputs and K inputs.
        scales: float32 [..., ceil(N / rows), ceil(K / columns)]. The last blocks may be partial.
        format: names the block, `(rows, columns)`: 128 x 128 for "fp8-block".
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
    if (weight.values.dtype, weight.scales.dtype, weight.scales.shape) != (FP8, jnp.float32, grid):
        raise ArgumentError(
            f"{name} needs float8_e4m3fn values and float32 scales of shape {grid}; got "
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
    return QuantizedArray(*_quantize(weight, BLOCKS[format]), format)


def dequantize(weight: QuantizedArray) -> jax.Array:
    """The float32 matrices [..., N, K] that `weight` stands for."""
    return _dequantize(weight.values, weight.scales, BLOCKS[weight.format])


def round_activations(x: jax.Array) -> jax.Array:
    """The float32 values that `x` [M, K] takes in FP8, with a scale per row and 128 channels."""
    return _dequantize(*_quantize(x, (1, GROUP)), (1, GROUP))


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


def _quantize(x: jax.Array, block: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    blocks = _to_blocks(x.astype(jnp.float32), block)
    scales = jnp.maximum(jnp.abs(blocks).max((-3, -1)), AMAX_FLOOR) * (1 / FP8_MAX)
    return to_fp8(_from_blocks(blocks / scales[..., :, None, :, None], x.shape)), scales


def _dequantize(values: jax.Array, scales: jax.Array, block: tuple[int, int]) -> jax.Array:
    blocks = _to_blocks(values.astype(jnp.float32), block)
    return _from_blocks(blocks * scales[..., :, None, :, None], values.shape)
