"""The two GEMMs of the absorbed form in Triton, for a few tokens and weights in block FP8.

XLA would write the dequantized matrix out and read it back, in every decode step. Here a head has
128 keys' channels and 128 values', so each of the two is one row of blocks.
"""

import functools
from typing import Any

import jax
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.gemm.triton_parts import GROUP
from moejax_kernels.quantization.formats import QuantizedArray

_VALUES = tl.constexpr(32)  # A program's outputs. It then reads as much as one for the keys.


@triton.jit
def _load_block(
    up_ptr: tl.tensor, scales_ptr: tl.tensor, half: tl.tensor, row: tl.tensor, block: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some rows [n] of one block in a half of a head's matrix, as bfloat16 [n, 128]."""
    at = (half * GROUP + row[:, None]) * C + block * GROUP + tl.arange(0, GROUP)[None, :]
    scale = tl.load(scales_ptr + half * (C // GROUP) + block)
    return (tl.load(up_ptr + at).to(tl.float32) * scale).to(tl.bfloat16)


@triton.jit
def absorb_keys(
    q_ptr: tl.tensor, up_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor,
    T: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes 128 latent channels of one head, for all the tokens."""
    block, head = tl.program_id(0), tl.program_id(1)
    token, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, GROUP)
    row = token * tl.num_programs(1) + head
    q = tl.load(q_ptr + row * GROUP + channel[None, :], token < T, 0.0)
    out = tl.dot(q, _load_block(up_ptr, scales_ptr, 2 * head, channel, block, C))
    tl.store(out_ptr + row * C + block * GROUP + channel[None, :], out, token < T)


@triton.jit
def absorb_values(
    latents_ptr: tl.tensor, up_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor,
    T: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes some of one head's outputs, for all the tokens."""
    output, head = tl.program_id(0) * _VALUES + tl.arange(0, _VALUES), tl.program_id(1)
    token, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, GROUP)[None, :]
    row, total = token * tl.num_programs(1) + head, tl.zeros((ROWS, _VALUES), tl.float32)
    for block in tl.static_range(C // GROUP):
        latents = tl.load(latents_ptr + row * C + block * GROUP + channel, token < T, 0.0)
        weights = _load_block(up_ptr, scales_ptr, 2 * head + 1, output, block, C)
        total = tl.dot(latents, tl.trans(weights), total)
    tl.store(out_ptr + row * GROUP + output[None, :], total, token < T)


@jax.jit
def latent_queries(q_nope: jax.Array, up: QuantizedArray) -> jax.Array:
    """q_nope [T, heads, 128], up [heads, 256, C] -> [T, heads, C]."""
    heads, _, rank = up.shape
    grid, options = (rank // GROUP.value, heads), _options(q_nope, up, rank)
    return triton_launch.call(absorb_keys, grid, q_nope, up.values, up.scales, **options)


@functools.partial(jax.jit, static_argnames="nope")
def latent_values(latents: jax.Array, up: QuantizedArray, nope: int) -> jax.Array:
    """latents [T, heads, C], up [heads, 256, C] -> [T, heads, 128]."""
    heads, width = up.shape[0], up.shape[1] - nope
    grid, options = (width // _VALUES.value, heads), _options(latents, up, width)
    return triton_launch.call(absorb_values, grid, latents, up.values, up.scales, **options)


def _options(x: jax.Array, up: QuantizedArray, outputs: int) -> dict[str, Any]:
    return {
        "out": jax.ShapeDtypeStruct((*x.shape[:2], outputs), x.dtype),
        "T": len(x),
        "ROWS": max(triton.next_power_of_2(len(x)), 16),  # Triton's dot needs at least 16.
        "C": up.shape[2],
    }
