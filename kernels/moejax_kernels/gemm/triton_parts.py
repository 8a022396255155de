"""Pieces that several Triton GEMM kernels share."""

import math

import triton
import triton.language as tl

from moejax_kernels import minifloats, quantized, rounding
from moejax_kernels.swiglu import Swiglu

GROUP = tl.constexpr(quantized.GROUP)
_AMAX_FLOOR = tl.constexpr(rounding.AMAX_FLOOR)
_INVERSE_MAX = tl.constexpr(1 / minifloats.FP8_MAX)


@triton.jit
def to_fp8(x: tl.tensor, AXIS: tl.constexpr, SCALING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantizes float32 `x` by its maxima on AXIS -> E4M3 values, and scales without that axis."""
    amax = tl.maximum(tl.max(tl.abs(x), AXIS), _AMAX_FLOOR)
    if SCALING == "power":  # Rounded up in the bits: 448 is 1.75 * 2 ** 8.
        exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        scale = amax * _INVERSE_MAX
    return (x / tl.expand_dims(scale, AXIS)).to(tl.float8e4nv), scale  # The cast saturates.


@triton.jit
def through_mxfp8(x: tl.tensor) -> tl.tensor:
    """Rounds each 32 values of float32 `x` to E4M3 at a power-of-two scale, and scales back."""
    values, scale = to_fp8(x.reshape(x.numel // 32, 32), 1, "power")
    return (values.to(tl.float32) * scale[:, None]).reshape(x.shape)


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tensor:
    """SwiGLU, with the constants of `swiglu_constants`."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    return gate * tl.sigmoid(ALPHA * gate) * (up + OFFSET)


def swiglu_constants(swiglu: Swiglu) -> dict[str, float | None]:
    limit = float(swiglu.limit) if swiglu.limit < math.inf else None
    return {"ALPHA": float(swiglu.alpha), "LIMIT": limit, "OFFSET": float(swiglu.offset)}
