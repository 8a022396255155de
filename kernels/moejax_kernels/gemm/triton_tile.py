"""A grouped GEMM in Triton, for tiles of 16 to 64 rows.

The weight is the tensor core's left operand, which is at least 64 wide, so the rows sit on its
flexible side and a tile of 16 wastes nothing. At these sizes the kernel streams weights.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import quantized, triton_launch
from moejax_kernels.gemm import Matrix, Rows, Tiles
from moejax_kernels.gemm.triton_parts import GROUP, activate, swiglu_constants, to_fp8
from moejax_kernels.minifloats import FP8
from moejax_kernels.swiglu import Swiglu


@dataclasses.dataclass(frozen=True)
class Config:
    """Outputs a program, warps, and loads in flight."""

    columns: int
    warps: int
    stages: int


@triton.jit
def _accumulate(
    total: tl.tensor, w_ptr: tl.tensor, inside: tl.tensor, scale_ptr: tl.tensor, at: tl.tensor,
    x: tl.tensor, x_scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds one step's product to `total` [COLUMNS, ROWS]; `at` is the weight scale's offset."""
    w = tl.load(w_ptr, inside, 0.0).to(x.dtype)
    if scale_ptr is None:
        total = tl.dot(w, x, total)
    else:
        total += tl.dot(w, x) * (x_scale * tl.load(scale_ptr + at))
    return total


@triton.jit
def tile_gemm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    w_bias_ptr: tl.tensor,
    up_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    R: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALING: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program computes COLUMNS outputs for one tile of ROWS rows, DEPTH inputs a step."""
    tile = tl.program_id(0) // tl.cdiv(N, COLUMNS)
    panel = tl.program_id(0) % tl.cdiv(N, COLUMNS)
    if expert_ptr is None:
        expert = tl.zeros((), tl.int64)
        count = R - tile * ROWS
    else:
        expert = tl.load(expert_ptr + tile).to(tl.int64)
        count = tl.load(rows_ptr + tile)
    if count == 0:
        return

    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    real = tl.arange(0, ROWS)[None, :] < count
    column = panel * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    x_ptr += row * K + tl.arange(0, DEPTH)[:, None]
    output = expert * N + tl.minimum(column, N - 1)  # A copy of the last changes no maximum.
    w_at = output * K + tl.arange(0, DEPTH)[None, :]
    scale_at = (expert * tl.cdiv(N, GROUP) + panel * COLUMNS // GROUP) * tl.cdiv(K, GROUP)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    up = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        inside = tl.arange(0, DEPTH) < (K - step * DEPTH if K % DEPTH else DEPTH)
        x = tl.load(x_ptr + step * DEPTH, real & inside[:, None], 0.0)
        x_scale = 1.0
        if x_scale_ptr is not None:
            x_scale = tl.load(x_scale_ptr + step * R + row, real, 0.0)
        at, inside = w_at + step * DEPTH, inside[None, :]
        total = _accumulate(total, w_ptr + at, inside, w_scale_ptr, scale_at + step, x, x_scale)
        if up_ptr is not None:
            up = _accumulate(up, up_ptr + at, inside, up_scale_ptr, scale_at + step, x, x_scale)

    if w_bias_ptr is not None:
        total += tl.load(w_bias_ptr + output)
    if up_bias_ptr is not None:
        up += tl.load(up_bias_ptr + output)
    if up_ptr is not None:
        total = activate(total, up, ALPHA, LIMIT, OFFSET)
        if x_scale_ptr is not None:
            total, scale = to_fp8(total, 0, SCALING)
            tl.store(out_scale_ptr + panel * R + row, scale[None, :], real)
    tl.store(out_ptr + row * N + column, total, real & (column < N))


def pick_config(tile: int, gated: bool) -> Config:
    """A gated tile is 128 wide because its outputs share one FP8 scale."""
    if gated:
        return Config(128, 8 if tile > 16 else 4, 3)
    return Config(128 if tile > 16 else 64, 4, 3 if tile > 16 else 4)


def grouped_gemm(
    x: Rows,
    weight: Matrix,
    up: Matrix | None,
    tiles: Tiles | None,
    tile: int,
    swiglu: Swiglu = Swiglu(),
    scaling: str | None = None,
) -> Rows:
    """Multiplies each `tile` rows of `x` [R, K] by their expert of `weight` [E, N, K] -> [R, N].

    With `up`, the result is SwiGLU of the two products, quantized by `scaling` if `x` is; otherwise
    it is bfloat16. Without `tiles`, every row is real and there is one expert.
    """
    (rows, k), n = x.values.shape, weight.values.shape[-2]
    config = pick_config(tile, up is not None)
    requantize = up is not None and x.scales is not None
    values, scales = triton_launch.call(
        tile_gemm,
        (triton.cdiv(rows, tile) * triton.cdiv(n, config.columns),),
        *x,
        *weight,
        *(up or (None,) * 3),
        *((None, None) if tiles is None else (tiles.expert, tiles.rows)),
        out=(
            jax.ShapeDtypeStruct((rows, n), FP8 if requantize else jnp.bfloat16),
            jax.ShapeDtypeStruct(
                (triton.cdiv(n, quantized.GROUP), rows) if requantize else (1,), jnp.float32
            ),
        ),
        R=rows,
        N=n,
        K=k,
        ROWS=tile,
        COLUMNS=config.columns,
        DEPTH=128 // weight.values.dtype.itemsize,  # One 128-byte line of each weight row.
        SCALING=scaling,
        **swiglu_constants(swiglu),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return Rows(values, scales if requantize else None)


def pick_tile(rows: float) -> int:
    """The smallest tile that holds `rows`, up to 64, above which the accumulators spill."""
    return 16 if rows <= 16 else 32 if rows <= 32 else 64
