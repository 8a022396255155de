"""Lays tokens out as a GEMM's rows: one pass that quantizes them and copies them into place."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.gemm import GemmInput, Numerics, TileMap
from moejax_kernels.gemm.triton_packed import by_plane
from moejax_kernels.gemm.triton_parts import GROUP, through_mxfp8, to_fp8
from moejax_kernels.quantization import formats
from moejax_kernels.quantization.minifloats import FP8


@triton.jit
def place_rows(
    x_ptr: tl.tensor,
    position_ptr: tl.tensor,
    count_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    fixed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    source_ptr: tl.tensor,
    T: tl.constexpr,
    K: tl.constexpr,
    R: tl.constexpr,
    TILE: tl.constexpr,
    COPIES: tl.constexpr,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALING: tl.constexpr,
    PLANES: tl.constexpr,
    GATHERED: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens and GROUPS groups of 128 channels."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :]
    real = (token < T) & (group * GROUP < K)
    if count_ptr is not None:
        real &= token % TILE < tl.load(count_ptr + token // TILE, token < T, 0)
    channel = group[:, :, None] * GROUP + tl.arange(0, GROUP)[None, None, :]
    inside = real[:, :, None] & (channel < K)
    x = tl.load(x_ptr + token[:, :, None].to(tl.int64) * K + channel, inside, 0.0)
    if SCALING == "mx":
        x = through_mxfp8(x.to(tl.float32))
    if PLANES:
        x = by_plane(x, PLANES)
    if SCALING == "row":
        whole, scale = to_fp8(x.to(tl.float32).reshape(TOKENS, 1, GROUPS * GROUP), 2, SCALING)
        x = whole.reshape(x.shape)
    elif SCALING == "amax" or SCALING == "power":
        x, scale = to_fp8(x.to(tl.float32), 2, SCALING)
    for copy in tl.static_range(COPIES):
        row, values = token, x
        if position_ptr is not None:
            row = tl.load(position_ptr + token * COPIES + copy, token < T, -1)
        if SCALING == "fixed":
            expert = tl.zeros_like(row)
            if expert_ptr is not None:
                expert = tl.load(expert_ptr + row // TILE, (row >= 0) & (token < T), 0)
            scale = tl.load(fixed_ptr + expert)
            values = (x.to(tl.float32) / scale[:, :, None]).to(tl.float8e4nv)
        place = (token if GATHERED else row)[:, :, None].to(tl.int64)
        if GATHERED:
            tl.store(source_ptr + row, token, (row >= 0) & (tl.program_id(1) == 0))
        if copy == 0 or not GATHERED:
            tl.store(out_ptr + place * K + channel, values, inside & (place >= 0))
        if SCALING is not None and SCALING != "mx":
            tl.store(scale_ptr + group * R + row, scale, real & (row >= 0))


def to_rows(
    x: jax.Array, position: jax.Array | None, rows: int, numerics: Numerics,
    tiles: TileMap | None = None, fixed: jax.Array | None = None,
) -> GemmInput:  # fmt: skip
    """Copies token t of `x` [T, K] to the rows `position[t]` [T, copies], or else to row t.

    A negative position is skipped; so is, without `position`, the padding of `tiles`. Rows that no
    token lands on are left uninitialized. `fixed` [E, 1, 1] holds each expert's fixed input scale.
    """
    return _place(x, position, rows, numerics, tiles, fixed, False)[0]


def to_gathered_rows(
    x: jax.Array, position: jax.Array, rows: int, numerics: Numerics
) -> tuple[GemmInput, jax.Array]:
    """`to_rows` for a GEMM that gathers: the values stay [T, K], and each row's token is given."""
    return _place(x, position, rows, numerics, None, None, True)


def _place(
    x: jax.Array, position: jax.Array | None, rows: int, numerics: Numerics, tiles: TileMap | None,
    fixed: jax.Array | None, gathered: bool,
) -> tuple[GemmInput, jax.Array]:  # fmt: skip
    tokens, k = x.shape
    dtype = FP8 if numerics.scaled_rows and not numerics.planes else jnp.bfloat16
    groups, scaled = triton.cdiv(k, formats.GROUP), numerics.scaled_rows
    at_once = 4 if tokens >= 1024 else 1  # Few tokens need every program they can get.
    width = 8
    if numerics.scaling == "row":  # A program must see the whole row.
        at_once, width = 1, triton.next_power_of_2(groups)
    values, scales, sources = triton_launch.call(
        place_rows,
        (triton.cdiv(tokens, at_once), triton.cdiv(groups, width)),
        x,
        position,
        tiles.rows if tiles and position is None else None,
        tiles.expert if tiles and fixed is not None else None,
        fixed,
        out=(
            jax.ShapeDtypeStruct((tokens if gathered else rows, k), dtype),
            jax.ShapeDtypeStruct((groups, rows) if scaled else (1,), jnp.float32),
            jax.ShapeDtypeStruct((rows if gathered else 1,), jnp.int32),
        ),
        T=tokens,
        K=k,
        R=rows,
        TILE=rows // len(tiles.expert) if tiles else rows,
        COPIES=1 if position is None else position.shape[1],
        TOKENS=at_once,
        GROUPS=width,
        SCALING=numerics.scaling,
        PLANES=numerics.planes,
        GATHERED=gathered,
        num_warps=4 if width <= 32 else 16,
    )
    return GemmInput(values, scales if scaled else None), sources
