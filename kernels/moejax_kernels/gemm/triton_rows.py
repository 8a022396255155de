"""Lays tokens out as a GEMM's rows: one pass that quantizes them and copies them into place."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import quantized, triton_launch
from moejax_kernels.gemm import Rows
from moejax_kernels.gemm.triton_parts import GROUP, to_fp8
from moejax_kernels.minifloats import FP8


@triton.jit
def place_rows(
    x_ptr: tl.tensor,
    position_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    T: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    COPIES: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALING: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens and GROUPS groups of 128 channels."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :]
    real = (token < T) & (group * GROUP < K)
    channel = group[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    inside = real[:, :, None] & (channel < K)
    x = tl.load(x_ptr + token[:, :, None].to(tl.int64) * K + channel, inside, 0.0)
    if SCALING is not None:
        x, scale = to_fp8(x.to(tl.float32), 2, SCALING)
    for copy in tl.static_range(COPIES):
        row = token
        if position_ptr is not None:
            row = tl.load(position_ptr + token * COPIES + copy, token < T, -1)
        place = row[:, :, None].to(tl.int64)
        tl.store(out_ptr + place * K + channel, x, inside & (place >= 0))
        if SCALING is not None:
            tl.store(scale_ptr + group * R + row, scale, real & (row >= 0))


def to_rows(x: jax.Array, position: jax.Array | None, rows: int, scaling: str | None) -> Rows:
    """Copies token t of `x` [T, K] to the rows `position[t]` [T, copies], or else to row t.

    A negative position is skipped. Rows that no token lands on are left uninitialized.
    """
    tokens, k = x.shape
    groups = triton.cdiv(k, quantized.GROUP)
    at_once = 4 if tokens >= 1024 else 1  # Few tokens need every program they can get.
    values, scales = triton_launch.call(
        place_rows,
        (triton.cdiv(tokens, at_once), triton.cdiv(groups, 8)),
        x,
        position,
        out=(
            jax.ShapeDtypeStruct((rows, k), FP8 if scaling else x.dtype),
            jax.ShapeDtypeStruct((groups, rows) if scaling else (1,), jnp.float32),
        ),
        T=tokens,
        K=k,
        R=rows,
        COPIES=1 if position is None else position.shape[1],
        TOKENS=at_once,
        GROUPS=8,
        SCALING=scaling,
    )
    return Rows(values, scales if scaling else None)
