"""Pieces that several Triton GEMM kernels share."""

import triton
import triton.language as tl

from moejax_kernels import quantized

GROUP = tl.constexpr(quantized.GROUP)
_AMAX_FLOOR = tl.constexpr(quantized.AMAX_FLOOR)
_INVERSE_MAX = tl.constexpr(1 / quantized.FP8_MAX)


@triton.jit
def to_fp8(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantizes float32 `x`, 128 long on AXIS -> E4M3 values, and scales without that axis."""
    scale = tl.maximum(tl.max(tl.abs(x), AXIS), _AMAX_FLOOR) * _INVERSE_MAX
    return (x / tl.expand_dims(scale, AXIS)).to(tl.float8e4nv), scale  # The cast saturates.


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up
