"""Widens MXFP8, MXFP4 and NVFP4 weights to bfloat16 in registers, which is exact.

Hopper cannot multiply them as they are, and its conversion instructions are too slow to keep up
with memory. So a 32-bit word is taken as two halves, each of PLANES weights. A few shifts and
masks put one weight of each half where a bfloat16 has its sign and its lowest exponent bits, and
one packed multiply then restores the exponents of both and applies their scale.

The tensor cores read a plane at a time, 16 halves wide. `by_plane` puts the inputs in that order.
"""

import triton
import triton.language as tl

# The multiplier would overflow bfloat16, so it is this many binades short, and sums make them up.
# A scale above 2 ** 33 gives infinity or NaN.
_SHORT = tl.constexpr(32)
RESTORE = tl.constexpr(2.0**32)
# Triton's own multiply takes a half at a time, and then spends two more instructions on each pair.
MULTIPLY_PAIRS = tl.constexpr(
    "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
)


@triton.jit
def _plane(words: tl.tensor, PLANE: tl.constexpr, PLANES: tl.constexpr) -> tl.tensor:
    """Pairs of bfloat16, as uint32: E2M1 times 2 ** -126, or E4M3 times 2 ** -120."""
    if PLANES == 4:  # The product holds two copies of the nibble: for its sign, and for the rest.
        shift: tl.constexpr = 4 * (PLANE % 2)
        nibbles = (words >> (8 * (PLANE // 2))) & (0x000F000F << shift)
        bits = (nibbles * (0x1040 >> shift)) & 0x81C081C0
    else:
        high = words << (8 - 8 * PLANE)
        bits = (high & 0x80008000) | ((high >> 4) & 0x07F007F0)
    return bits


@triton.jit
def _widen(words: tl.tensor, multiplier: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """uint32 [a, b], and a bfloat16's bits for each -> uint32 [a, b, PLANES], bfloat16 pairs."""
    if PLANES == 4:
        even = tl.join(_plane(words, 0, 4), _plane(words, 2, 4))
        pairs = tl.join(even, tl.join(_plane(words, 1, 4), _plane(words, 3, 4)))
        pairs = pairs.reshape(words.shape[0], words.shape[1], 4)
    else:
        pairs = tl.join(_plane(words, 0, 2), _plane(words, 1, 2))
    twice = (multiplier * 0x10001)[:, :, None]
    return tl.inline_asm_elementwise(MULTIPLY_PAIRS, "=r,r,r", [pairs, twice], tl.uint32, True, 1)


@triton.jit
def fp4_to_float(words: tl.tensor) -> tl.tensor:
    """uint32 [a, b] -> the E2M1 values in order, float32 [a, b, 2, 4]."""
    pairs = _widen(words, tl.full(words.shape, (127 + 126) << 7, tl.uint32), 4)
    halves = tl.join(pairs << 16, pairs & 0xFFFF0000)
    return halves.permute(0, 1, 3, 2).to(tl.float32, bitcast=True)


@triton.jit
def load_tile(
    w_ptr: tl.tensor, scale_ptr: tl.tensor, output: tl.tensor, step: tl.tensor, K: tl.constexpr,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Step `step` of the rows `output` [n, 1] -> bfloat16 [n, DEPTH] by plane, over RESTORE."""
    n: tl.constexpr = output.shape[0]
    words = _load_step(w_ptr.to(tl.pointer_type(tl.uint32)), output, step, K, DEPTH, 2 * PLANES)
    scales = _load_step(scale_ptr, output, step, K, DEPTH, SPAN)
    lift: tl.constexpr = (126 if PLANES == 4 else 120) - _SHORT
    if scales.dtype == tl.uint8:
        scales = tl.minimum(scales.to(tl.uint32) + lift, 255) << 7
    else:
        scales = (scales.to(tl.float32) * 2.0**lift).to(tl.uint32, bitcast=True) >> 16
    scales = tl.broadcast_to(scales[:, :, None], (n, DEPTH // SPAN, SPAN // (2 * PLANES)))
    pairs = _widen(words, scales.reshape(words.shape), PLANES)
    values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    by_chunk = values.reshape(n, DEPTH // (16 * PLANES), 8, PLANES, 2)
    return by_chunk.permute(0, 1, 3, 2, 4).reshape(n, DEPTH)


@triton.jit
def _load_step(
    ptr: tl.tensor, output: tl.tensor, step: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of an array that has an element for every INPUTS inputs."""
    at = step * (DEPTH // INPUTS) + tl.arange(0, DEPTH // INPUTS)[None, :]
    ptr += output * (K // INPUTS) + at
    return tl.load(ptr, at < K // INPUTS, 0.0) if K % DEPTH else tl.load(ptr)


@triton.jit
def by_plane(x: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """Reorders each 16 * PLANES inputs of `x` [a, b, c], where the last two axes are one row."""
    chunks: tl.constexpr = x.shape[1] * x.shape[2] // (16 * PLANES)
    return tl.reshape(x, (x.shape[0], chunks, 16, PLANES)).permute(0, 1, 3, 2).reshape(x.shape)
