"""Helpers that several Triton GEMM kernels share."""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from moejax_kernels.gemm.triton_packed import RESTORE, upcast
from moejax_kernels.quantization import formats, minifloats, rounding
from moejax_kernels.swiglu import Swiglu

# Pointers to the arrays of a `GemmWeight` or `GemmInput`. Newer Triton refuses a Python type here.
Pointers: TypeAlias = tl.tuple

GROUP = tl.constexpr(formats.GROUP)
WAIT_FOR_WGMMA = tl.constexpr("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;")
_AMAX_FLOOR = tl.constexpr(rounding.AMAX_FLOOR)
_INVERSE_MAX = tl.constexpr(1 / minifloats.FP8_MAX)


@triton.jit
def _load_step(
    ptr: tl.tensor, output: tl.tensor, step: tl.tensor, live: tl.tensor, ROW: tl.constexpr,
    STEP: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A step's STEP elements, from rows of ROW -> [n, STEP]."""
    at = step * STEP + tl.arange(0, STEP)[None, :]
    return tl.load(ptr + output * ROW + at, live & (at < ROW) if PARTIAL else live, 0.0)


@triton.jit
def _load_flat(ptr: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A coalesced load. By default, Triton would give each thread a row of its own."""
    live = tl.broadcast_to(tl.full((1, 1), True, tl.int1) & live, ptr.shape)
    return tl.load(ptr.reshape(ptr.numel), live.reshape(ptr.numel), 0).reshape(ptr.shape)


@triton.jit
def _load_byte_scales(
    ptr: tl.tensor, output: tl.tensor, step: tl.tensor, live: tl.tensor, ROW: tl.constexpr,
    STEP: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`_load_step` for one-byte scales, which are read as words so that they can be prefetched."""
    word_ptr = ptr.to(tl.pointer_type(tl.uint32))
    if ROW % 4 == 0 and STEP % 4 == 0:
        words = _load_step(word_ptr, output, step, live, ROW // 4, STEP // 4, PARTIAL)
    else:  # Four bytes may lie across two words, and a row may end among them.
        at = step * STEP + 4 * tl.arange(0, (STEP + 3) // 4)[None, :]
        byte, left = output * ROW + at, ROW - at if PARTIAL else 4 if STEP > 4 else STEP
        skip = byte.to(tl.int32) & 3
        below = _load_flat(word_ptr + (byte >> 2), live & (left > 0))
        above = _load_flat(word_ptr + (byte >> 2) + 1, live & (skip > 0) & (skip + left > 4))
        words = ((above.to(tl.uint64) << 32 | below) >> 8 * skip.to(tl.uint32)).to(tl.uint32)
        if PARTIAL:
            words &= tl.where(left < 4, (1 << 8 * (left & 3)) - 1, -1).to(tl.uint32)
    if STEP == 2:
        scales = tl.join(words, words >> 8)
    else:
        scales = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24))
    scales = scales.reshape(output.shape[0], STEP).to(tl.uint8)
    return scales.to(ptr.dtype.element_ty, bitcast=True)


@triton.jit
def _load_wide_scales(
    ptr: tl.tensor, output: tl.tensor, step: tl.tensor, live: tl.tensor, ROW: tl.constexpr,
    STEP: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`_load_step` for float32 scales, or for bfloat16 ones, which are read as words too."""
    word_ptr = ptr.to(tl.pointer_type(tl.uint32))
    if ptr.dtype.element_ty == tl.float32:
        scales = _load_step(ptr, output, step, live, ROW, STEP, PARTIAL)
    elif ROW % 2 == 0 and STEP % 2 == 0:
        words = _load_step(word_ptr, output, step, live, ROW // 2, STEP // 2, PARTIAL)
        scales = tl.join(words, words >> 16).reshape(output.shape[0], STEP).to(tl.uint16)
    else:  # Each is taken from whichever half of a word it lies in.
        at = step * STEP + tl.arange(0, STEP)[None, :]
        half = output * ROW + at
        words = _load_flat(word_ptr + (half >> 1), live & (at < ROW) if PARTIAL else live)
        scales = (words >> 16 * (half.to(tl.uint32) & 1)).to(tl.uint16)
    return scales.to(ptr.dtype.element_ty, bitcast=True)


@triton.jit
def load_weights(
    w: Pointers, output: tl.tensor, step: tl.tensor, live: tl.tensor, K: tl.constexpr,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, PLANES: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Step `step` of the rows `output` [n, 1] -> [n, DEPTH], upcast if it is packed.

    PARTIAL says that the step may pass the end of a row.
    """
    if PLANES:
        ptr = w[0].to(tl.pointer_type(tl.uint32))
        words = _load_step(
            ptr, output, step, live, K // (2 * PLANES), DEPTH // (2 * PLANES), PARTIAL
        )
        spans: tl.constexpr = (K + SPAN - 1) // SPAN
        if w[1].dtype.element_ty.primitive_bitwidth == 8:
            scales = _load_byte_scales(w[1], output, step, live, spans, DEPTH // SPAN, PARTIAL)
        elif SPAN <= DEPTH:
            scales = _load_wide_scales(w[1], output, step, live, spans, DEPTH // SPAN, PARTIAL)
        else:
            scales = _load_wide_scales(w[1], output, step // (SPAN // DEPTH), live, spans, 1, False)
        values = upcast(words, scales, PLANES)
    else:
        values = _load_step(w[0], output, step, live, K, DEPTH, PARTIAL)
    return values


@triton.jit
def joined(
    ptrs: tl.tuple, column: tl.tensor, STARTS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """The array of the weight that has output `column`, moved as if the others lay before it.

    A kernel calls it for each array that it has, since Triton 3.6 cannot return a None.
    """
    ptr = ptrs[0]
    for n in tl.static_range(1, len(ptrs)):
        ptr = tl.where(column >= STARTS[n], ptrs[n] - STARTS[n] // GROUP * STRIDE, ptr)
    return ptr


@triton.jit
def dot(w: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`w @ x + total`, in `x`'s type."""
    if w.dtype != x.dtype:  # By way of float32, E4M3 avoids a slow conversion.
        w = w.to(tl.float32).to(x.dtype)
    return tl.dot(w, x, total)


@triton.jit
def wait_for_wgmma() -> None:
    """Ends a loop's step on Hopper, if its wgmma reads an operand from registers.

    Triton 3.6 lets the next step write those registers while the tensor cores still read them.
    """
    tl.inline_asm_elementwise(WAIT_FOR_WGMMA, "=r", [], tl.int32, False, 1)


@triton.jit
def finish_sum(
    total: tl.tensor, w: Pointers, outer_at: tl.tensor, output: tl.tensor, biased: tl.tensor,
    PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies the scales that multiply a whole sum; and the bias, if this part is `biased`."""
    if PLANES:
        total *= RESTORE
    if w[2] is not None:
        total *= tl.load(w[2] + outer_at)
    if w[3] is not None:
        total += tl.where(biased, tl.load(w[3] + output).to(tl.float32), 0.0)
    return total


@triton.jit
def scale_for(amax: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    """The scale at which values up to `amax` fit in E4M3."""
    amax = tl.maximum(amax, _AMAX_FLOOR)
    if SCALING == "power":  # Rounded up in the bits: 448 is 1.75 * 2 ** 8.
        exponent = ((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    else:
        scale = amax * _INVERSE_MAX
    return scale


@triton.jit
def to_fp8(x: tl.tensor, AXIS: tl.constexpr, SCALING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantizes float32 `x` by its maxima on AXIS -> E4M3 values, and scales without that axis."""
    scale = scale_for(tl.max(tl.abs(x), AXIS), SCALING)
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
