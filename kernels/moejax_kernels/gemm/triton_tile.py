"""A grouped GEMM in Triton, for tiles of 16 to 128 rows.

The weight is the tensor core's left operand, which is at least 64 wide and may come from
registers. So the rows sit on its flexible side, where a tile of 16 wastes nothing, and weights
that must be widened never go back to memory.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import quantized, triton_launch
from moejax_kernels.gemm import Matrix, Numerics, Rows, Tiles
from moejax_kernels.gemm.plans import Config
from moejax_kernels.gemm.triton_packed import RESTORE, load_tile
from moejax_kernels.gemm.triton_parts import GROUP, activate, swiglu_constants, to_fp8
from moejax_kernels.minifloats import FP8
from moejax_kernels.swiglu import Swiglu


@triton.jit
def _load_rows(
    x_ptr: tl.tensor, scale_ptr: tl.tensor, row: tl.tensor, real: tl.tensor, step: tl.tensor,
    inside: tl.tensor, R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the inputs [DEPTH, ROWS], and their scales [1, ROWS] or 1."""
    x = tl.load(x_ptr + step * x_ptr.shape[0], real & inside[:, None], 0.0)
    scale = 1.0
    if scale_ptr is not None:
        scale = tl.load(scale_ptr + step * R + row, real, 0.0)
    return x, scale


@triton.jit
def _accumulate(
    total: tl.tensor, w_ptr: tl.tensor, scale_ptr: tl.tensor, output: tl.tensor,
    values_ptr: tl.tensor, block: tl.tensor, step: tl.tensor, inside: tl.tensor, x: tl.tensor,
    x_scale: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    PLANES: tl.constexpr, SCALED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds one step's product to `total` [COLUMNS, ROWS].

    A packed weight is read by its rows `output`; others at `values_ptr`, with the scale `block`.
    """
    if PLANES:
        w = load_tile(w_ptr, scale_ptr, output, step, K, DEPTH, SPAN, PLANES)
    else:
        w = tl.load(values_ptr, inside, 0.0).to(x.dtype)
    if SPAN == GROUP:
        total += tl.dot(w, x) * (x_scale * tl.load(scale_ptr + block))
    elif SCALED:  # A step at a time, which also makes up for the short mantissa of an FP8 sum.
        total += tl.dot(w, x) * x_scale
    else:
        total = tl.dot(w, x, total)
    return total


@triton.jit
def _finish(
    total: tl.tensor, outer_ptr: tl.tensor, outer_at: tl.tensor, bias_ptr: tl.tensor,
    output: tl.tensor, PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if PLANES:
        total *= RESTORE
    if outer_ptr is not None:
        total *= tl.load(outer_ptr + outer_at)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + output)
    return total


@triton.jit
def tile_gemm(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    w_outer_ptr: tl.tensor,
    w_bias_ptr: tl.tensor,
    up_x_ptr: tl.tensor,
    up_x_scale_ptr: tl.tensor,
    up_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    up_outer_ptr: tl.tensor,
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
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    PLANES: tl.constexpr,
    PER_OUTPUT: tl.constexpr,
    REQUANTIZE: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program computes COLUMNS outputs for one tile of ROWS rows, DEPTH inputs a step.

    With SPLITS, it takes that share of the steps, and writes a partial sum.
    """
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
    x_at = row * K + tl.arange(0, DEPTH)[:, None]
    x_ptr += x_at
    output = expert * N + tl.minimum(column, N - 1)  # A copy of the last changes no maximum.
    w_at = output * K + tl.arange(0, DEPTH)[None, :]
    block = (expert * tl.cdiv(N, GROUP) + panel * COLUMNS // GROUP) * tl.cdiv(K, GROUP)
    steps: tl.constexpr = (K + DEPTH - 1) // DEPTH
    first, last = 0, steps
    if SPLITS > 1:
        split = tl.program_id(1)
        first, last = split * steps // SPLITS, (split + 1) * steps // SPLITS
        out_ptr += split.to(tl.int64) * R * N

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    up = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(first, last):
        inside = tl.arange(0, DEPTH) < (K - step * DEPTH if K % DEPTH else DEPTH)
        x, x_scale = _load_rows(x_ptr, x_scale_ptr, row, real, step, inside, R)
        at, mask = w_at + step * DEPTH, inside[None, :]
        total = _accumulate(
            total, w_ptr, w_scale_ptr, output, w_ptr + at, block + step, step, mask, x, x_scale,
            K, DEPTH, SPAN, PLANES, x_scale_ptr is not None,
        )  # fmt: skip
        if up_x_ptr is not None:
            x, x_scale = _load_rows(up_x_ptr + x_at, up_x_scale_ptr, row, real, step, inside, R)
        if up_ptr is not None:
            up = _accumulate(
                up, up_ptr, up_scale_ptr, output, up_ptr + at, block + step, step, mask, x, x_scale,
                K, DEPTH, SPAN, PLANES, x_scale_ptr is not None,
            )  # fmt: skip

    outer_at = output if PER_OUTPUT else expert
    total = _finish(total, w_outer_ptr, outer_at, w_bias_ptr, output, PLANES)
    if up_ptr is not None:
        up = _finish(up, up_outer_ptr, outer_at, up_bias_ptr, output, PLANES)
        total = activate(total, up, ALPHA, LIMIT, OFFSET)
    if REQUANTIZE is not None:
        total, scale = to_fp8(total, 0, REQUANTIZE)
        tl.store(out_scale_ptr + panel * R + row, scale[None, :], real)
    tl.store(out_ptr + row * N + column, total, real & (column < N))


def grouped_gemm(
    x: Rows,
    weight: Matrix,
    numerics: Numerics,
    tile: int,
    config: Config,
    *,
    tiles: Tiles | None = None,
    up: Matrix | None = None,
    up_x: Rows | None = None,
    swiglu: Swiglu = Swiglu(),
) -> Rows:
    """Multiplies each `tile` rows of `x` [R, K] by their expert of `weight` [E, N, K] -> [R, N].

    Without `tiles`, every row is real and there is one expert. The result is bfloat16, unless it
    is SwiGLU of this product and that of `up` (by `up_x`, if its inputs are rounded otherwise) and
    is due to be rounded to FP8. Then it is E4M3 if `numerics.chained`, and float32 if not.
    """
    (rows, k), n = x.values.shape, weight.values.shape[-2]
    rounded = up is not None and numerics.scaling is not None
    requantize = rounded and numerics.chained
    dtype = FP8 if requantize else jnp.float32 if rounded or config.splits > 1 else jnp.bfloat16
    values, scales = triton_launch.call(
        tile_gemm,
        (triton.cdiv(rows, tile) * triton.cdiv(n, config.columns), config.splits),
        *x,
        *weight,
        *(up_x or (None,) * 2),
        *(up or (None,) * 4),
        *((None, None) if tiles is None else (tiles.expert, tiles.rows)),
        out=(
            jax.ShapeDtypeStruct((config.splits * rows, n), dtype),
            jax.ShapeDtypeStruct(
                (triton.cdiv(n, quantized.GROUP), rows) if requantize else (1,), jnp.float32
            ),
        ),
        R=rows,
        N=n,
        K=k,
        ROWS=tile,
        COLUMNS=config.columns,
        DEPTH=config.depth,
        SPLITS=config.splits,
        SPAN=numerics.span,
        PLANES=numerics.planes,
        PER_OUTPUT=numerics.format == "fp8-channel",
        REQUANTIZE=numerics.scaling if requantize else None,
        **swiglu_constants(swiglu),
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if config.splits > 1:
        values = values.reshape(-1, rows, n).sum(0).astype(jnp.bfloat16)
    return Rows(values, scales if requantize else None)
