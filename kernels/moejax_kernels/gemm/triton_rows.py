"""Lays tokens out as a GEMM's rows: one pass that quantizes them and copies them into place."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import quantized, triton_launch
from moejax_kernels.gemm import Rows
from moejax_kernels.gemm.triton_parts import GROUP, to_fp8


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
    FP8: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens and GROUPS groups of 128 channels."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :]
    real = (token < T) & (group < K // GROUP)
    channel = group[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    x = tl.load(x_ptr + token[:, :, None].to(tl.int64) * K + channel, real[:, :, None], 0.0)
    if FP8:
        x, scale = to_fp8(x.to(tl.float32), 2)
    for copy in tl.static_range(COPIES):
        row = token
        if position_ptr is not None:
            row = tl.load(position_ptr + token * COPIES + copy, token < T, -1)
        wanted = real & (row >= 0)
        tl.store(out_ptr + row[:, :, None].to(tl.int64) * K + channel, x, wanted[:, :, None])
        if FP8:
            tl.store(scale_ptr + group * R + row, scale, wanted)


def to_rows(x: jax.Array, position: jax.Array | None, rows: int, fp8: bool) -> Rows:
    """Copies token t of `x` [T, K] to the rows `position[t]` [T, copies], or else to row t.

    A negative position is skipped. Rows that no token lands on are left uninitialized.
    """
    tokens, k = x.shape
    groups = k // quantized.GROUP
    at_once = 4 if tokens >= 1024 else 1  # Few tokens need every program they can get.
    values, scales = triton_launch.call(
        place_rows,
        (triton.cdiv(tokens, at_once), triton.cdiv(groups, 8)),
        x,
        position,
        out=(
            jax.ShapeDtypeStruct((rows, k), quantized.FP8 if fp8 else x.dtype),
            jax.ShapeDtypeStruct((groups, rows) if fp8 else (1,), jnp.float32),
        ),
        T=tokens,
        K=k,
        R=rows,
        COPIES=1 if position is None else position.shape[1],
        TOKENS=at_once,
        GROUPS=8,
        FP8=fp8,
    )
    return Rows(values, scales if fp8 else None)
