"""Dequantizes MXFP8, MXFP4, NVFP4 and int4 weights to bfloat16 in registers.

Hopper cannot multiply them as they are, and its conversion instructions are too slow to keep up
with memory. So a 32-bit word is taken as two halves, each of PLANES weights. A few shifts and
masks put one weight of each half where a bfloat16 has its sign and its lowest exponent bits, and
one packed multiply then restores the exponents of both and applies their scale.

That is exact but for int4, whose scale, and then each weight, is rounded to the nearest bfloat16.

The tensor cores read a plane at a time, 16 halves wide. `by_plane` puts the inputs in that order.
"""

import triton
import triton.language as tl

# The multiplier would overflow bfloat16, so it is this many binades short, and sums make them up.
# A scale above 2 ** 33, or in int4 from 2 ** 27, gives infinity or NaN.
_SHORT = tl.constexpr(32)
RESTORE = tl.constexpr(2.0**32)
# Triton's own multiply takes a half at a time, and then spends two more instructions on each pair.
MULTIPLY_PAIRS = tl.constexpr(
    "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }"
)
MULTIPLY_ADD_PAIRS = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
# The masked bits of one word and the rest of another, which the compiler would do for each plane.
MERGE_SIGNS = tl.constexpr("lop3.b32 $0, $1, $2, 0x88008800, 0xE4;")


@triton.jit
def _for_each_word(scales: tl.tensor, words: tl.tensor) -> tl.tensor:
    """A bfloat16's bits for each span [n, b] -> a pair of them for each of `words`, [n, a, 1]."""
    n: tl.constexpr = words.shape[0]
    spans: tl.constexpr = scales.shape[1]
    scales = tl.broadcast_to(scales[:, :, None], (n, spans, words.shape[1] // spans))
    return (scales.reshape(words.shape) * 0x10001)[:, :, None]


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(MULTIPLY_PAIRS, "=r,r,r", [a, b], tl.uint32, True, 1)


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(MULTIPLY_ADD_PAIRS, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _power_of_two(EXPONENT: tl.constexpr, SIGN: tl.constexpr) -> tl.tensor:
    """A pair of bfloat16 `(-1) ** SIGN * 2 ** EXPONENT`."""
    return tl.full((1, 1, 1), (SIGN << 15 | (127 + EXPONENT) << 7) * 0x10001, tl.uint32)


@triton.jit
def _integer_pairs(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """uint32 `words` [n, a] of int4 by float `scales` [n, b] -> bfloat16 pairs, uint32 [n, a, 4].

    A bfloat16 whose high byte is zero is its low byte times 2 ** -133, so a mask turns either
    nibble into a number. One multiply-add scales it and subtracts 8 scales, and rounds only once.
    """
    scales = _for_each_word(scales.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.uint32), words)
    offset = _multiply(scales, _power_of_two(3 - _SHORT, 1))
    for_low = _multiply(scales, _power_of_two(133 - _SHORT, 0))
    for_high = _multiply(scales, _power_of_two(129 - _SHORT, 0))
    both = tl.join(words, words >> 8)  # Each byte in turn, at the bottom of its half.
    low = _multiply_add(both & 0x000F000F, for_low, offset)
    high = _multiply_add(both & 0x00F000F0, for_high, offset)
    return tl.join(low, high).reshape(words.shape[0], words.shape[1], 4)


@triton.jit
def _float_pairs(words: tl.tensor, scales: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """uint32 `words` [n, a] by one-byte `scales` [n, b] -> bfloat16 pairs, [n, a, PLANES]."""
    lift: tl.constexpr = (126 if PLANES == 4 else 120) - _SHORT
    if scales.dtype == tl.uint8:
        scales = tl.minimum(scales.to(tl.uint32) + lift, 255) << 7
    else:
        scales = (scales.to(tl.float32) * 2.0**lift).to(tl.uint32, bitcast=True) >> 16
    high = tl.join(words << 8, words)  # Each byte in turn, at the top of its half.
    if PLANES == 4:  # E2M1 times 2 ** -126. The low nibble is 4 bits short of its place.
        rest = tl.join(words << 2, words >> 6)
        both = tl.inline_asm_elementwise(MERGE_SIGNS, "=r,r,r", [high, rest], tl.uint32, True, 1)
        pairs = (tl.join(both << 4, both) & 0x81C081C0).reshape(words.shape[0], words.shape[1], 4)
    else:  # E4M3 times 2 ** -120. A NaN shows only in its scale: see `QuantizedArray`.
        pairs = (high & 0x80008000) | ((high >> 4) & 0x07F007F0)
    return _multiply(pairs, _for_each_word(scales, words))


@triton.jit
def upcast(words: tl.tensor, scales: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """uint32 `words` [n, a] by `scales` [n, b] -> bfloat16 [n, 2 * PLANES * a], over RESTORE."""
    n: tl.constexpr = words.shape[0]
    if scales.dtype.primitive_bitwidth > 8:  # Only int4 has such scales.
        pairs = _integer_pairs(words, scales)
    else:
        pairs = _float_pairs(words, scales, PLANES)
    values = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    by_chunk = values.reshape(n, words.shape[1] // 8, 8, PLANES, 2)
    return by_chunk.permute(0, 1, 3, 2, 4).reshape(n, 2 * PLANES * words.shape[1])


@triton.jit
def by_plane(x: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """Reorders each 16 * PLANES inputs on the last axis of `x`."""
    return x.reshape(x.numel // (16 * PLANES), 16, PLANES).permute(0, 2, 1).reshape(x.shape)
