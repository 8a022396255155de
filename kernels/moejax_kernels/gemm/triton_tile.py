"""A grouped GEMM in Triton, for tiles of 16 to 128 rows.

The weight is the tensor core's left operand, which is at least 64 wide and may come from
registers. So the rows sit on its flexible side, where a tile of 16 wastes nothing, and weights
that must be upcast never go back to memory.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.gemm import GemmInput, GemmWeight, Numerics, TileMap, outputs_of
from moejax_kernels.gemm.plans import TileConfig
from moejax_kernels.gemm.triton_packed import by_plane
from moejax_kernels.gemm.triton_parts import (
    GROUP,
    Pointers,
    activate,
    dot,
    finish_sum,
    joined,
    load_weights,
    swiglu_constants,
    through_mxfp8,
    to_fp8,
    wait_for_wgmma,
)
from moejax_kernels.quantization import formats
from moejax_kernels.quantization.minifloats import FP8
from moejax_kernels.swiglu import Swiglu


@triton.jit
def _load_rows(
    x: Pointers, row: tl.tensor, real: tl.tensor, step: tl.tensor, R: tl.constexpr,
    K: tl.constexpr, DEPTH: tl.constexpr, PARTIAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the inputs [DEPTH, ROWS], and their scales [1, ROWS] or 1."""
    at = step * DEPTH + tl.arange(0, DEPTH)[:, None]
    values = tl.load(x[0] + row * K + at, real & (at < K) if PARTIAL else real, 0.0)
    scale = 1.0
    if x[1] is not None:
        scale = tl.load(x[1] + step * R + row, real, 0.0)
    return values, scale


@triton.jit
def _accumulate(
    total: tl.tensor, values: tl.tensor, x: tl.tensor, x_scale: tl.tensor, scale_ptr: tl.tensor,
    block: tl.tensor, BLOCKS: tl.constexpr, SCALED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if BLOCKS:
        total += dot(values, x, None) * (x_scale * tl.load(scale_ptr + block))
    elif SCALED:  # A step at a time, which also makes up for the short mantissa of an FP8 sum.
        total += dot(values, x, None) * x_scale
    else:
        total = dot(values, x, total)
    return total


@triton.jit
def _add_step(
    total: tl.tensor, total_up: tl.tensor, x: Pointers, w: Pointers, up_x: Pointers, up: Pointers,
    row: tl.tensor, real: tl.tensor, output: tl.tensor, block: tl.tensor, step: tl.tensor,
    R: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr,
    PLANES: tl.constexpr, PARTIAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a step of the weights' rows `output`, times the inputs, to the sums [COLUMNS, ROWS]."""
    scaled: tl.constexpr = x[1] is not None
    blocks: tl.constexpr = SPAN == GROUP and not PLANES
    rows, scale = _load_rows(x, row, real, step, R, K, DEPTH, PARTIAL)
    values = load_weights(w, output, step, True, K, DEPTH, SPAN, PLANES, PARTIAL)
    total = _accumulate(total, values, rows, scale, w[1], block + step, blocks, scaled)
    if up_x[0] is not None:
        rows, scale = _load_rows(up_x, row, real, step, R, K, DEPTH, PARTIAL)
    if up[0] is not None:
        values = load_weights(up, output, step, True, K, DEPTH, SPAN, PLANES, PARTIAL)
        total_up = _accumulate(total_up, values, rows, scale, up[1], block + step, blocks, scaled)
    return total, total_up


@triton.jit
def _multiply(
    x: Pointers, w: Pointers, up_x: Pointers, up: Pointers, out: Pointers, expert: tl.tensor,
    first_row: tl.tensor, count: tl.tensor, panel: tl.tensor, ROWS: tl.constexpr, R: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    TAIL: tl.constexpr, UNROLL: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    SPAN: tl.constexpr, PLANES: tl.constexpr, PER_OUTPUT: tl.constexpr, SCALING: tl.constexpr,
    CHAINED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr,
    AWAIT: tl.constexpr,
) -> None:  # fmt: skip
    row = first_row + tl.arange(0, ROWS)[None, :]
    real = tl.arange(0, ROWS)[None, :] < count
    column = panel * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    output = expert * N + tl.minimum(column, N - 1)  # A copy of the last changes no maximum.
    block = (expert * tl.cdiv(N, GROUP) + panel * COLUMNS // GROUP) * tl.cdiv(K, GROUP)
    steps: tl.constexpr = K // DEPTH
    first, last, out_ptr = 0, steps, out[0]
    if SPLITS > 1:
        split = tl.program_id(1)
        first, last = split * steps // SPLITS, (split + 1) * steps // SPLITS
        out_ptr += split.to(tl.int64) * R * N

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    total_up = tl.zeros((COLUMNS, ROWS), tl.float32)
    # Naming the stages here has the scales loaded ahead too, and not only the operands.
    for step in tl.range(first, last, num_stages=STAGES, loop_unroll_factor=UNROLL):
        total, total_up = _add_step(
            total, total_up, x, w, up_x, up, row, real, output, block, step, R, K, DEPTH, SPAN,
            PLANES, False,
        )  # fmt: skip
        if AWAIT:
            wait_for_wgmma()
    first_split = tl.program_id(1) == 0
    if TAIL > 0 and first_split:
        total, total_up = _add_step(
            total, total_up, x, w, up_x, up, row, real, output, block, steps * DEPTH // TAIL, R, K,
            TAIL, SPAN, PLANES, True,
        )  # fmt: skip

    outer_at = output if PER_OUTPUT else expert
    total = finish_sum(total, w, outer_at, output, first_split, PLANES)
    if up[0] is not None:
        total_up = finish_sum(total_up, up, outer_at, output, first_split, PLANES)
        total = activate(total, total_up, ALPHA, LIMIT, OFFSET)
    if CHAINED and PLANES:
        inputs = through_mxfp8(total.T) if SCALING == "mx" else total.T
        total = by_plane(inputs.to(tl.bfloat16), PLANES).T
    elif CHAINED and SCALING is not None:
        total, out_scale = to_fp8(total, 0, SCALING)
        tl.store(out[1] + panel * R + row, out_scale[None, :], real)
    tl.store(out_ptr + row * N + column, total, real & (column < N))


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
    STARTS: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TAIL: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,
    PLANES: tl.constexpr,
    PER_OUTPUT: tl.constexpr,
    SCALING: tl.constexpr,
    CHAINED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    AWAIT: tl.constexpr,
) -> None:
    """A program computes COLUMNS outputs for one tile of ROWS rows, DEPTH inputs per step.

    What is left of a row after the whole steps is one step of TAIL. It multiplies the fewest of
    ROWS, ROWS / 2 and so on, for HEIGHTS sizes, that hold its real rows. With SPLITS, it takes that
    fraction of the steps, and writes a partial sum.
    """
    tile = tl.program_id(0) // tl.cdiv(N, COLUMNS)
    panel = tl.program_id(0) % tl.cdiv(N, COLUMNS)
    if STARTS is not None:
        w_ptr = joined(w_ptr, panel * COLUMNS, STARTS, STRIDES[0])
        if w_scale_ptr is not None:
            w_scale_ptr = joined(w_scale_ptr, panel * COLUMNS, STARTS, STRIDES[1])
        if w_outer_ptr is not None:
            w_outer_ptr = joined(w_outer_ptr, panel * COLUMNS, STARTS, STRIDES[2])
        if w_bias_ptr is not None:
            w_bias_ptr = joined(w_bias_ptr, panel * COLUMNS, STARTS, STRIDES[3])
    x, up_x, out = (x_ptr, x_scale_ptr), (up_x_ptr, up_x_scale_ptr), (out_ptr, out_scale_ptr)
    w = (w_ptr, w_scale_ptr, w_outer_ptr, w_bias_ptr)
    up = (up_ptr, up_scale_ptr, up_outer_ptr, up_bias_ptr)
    if expert_ptr is None:
        expert = tl.zeros((), tl.int64)
        count = tl.minimum(R - tile * ROWS, ROWS)
    else:
        expert = tl.load(expert_ptr + tile).to(tl.int64)
        count = tl.load(rows_ptr + tile)
    for halvings in tl.static_range(HEIGHTS):
        fewer = ROWS >> (halvings + 1) if halvings + 1 < HEIGHTS else 0
        if (count > fewer) & (count <= ROWS >> halvings):
            _multiply(
                x, w, up_x, up, out, expert, tile.to(tl.int64) * ROWS, count, panel,
                ROWS >> halvings, R, N, K, COLUMNS, DEPTH, TAIL, UNROLL, STAGES, SPLITS, SPAN,
                PLANES, PER_OUTPUT, SCALING, CHAINED, ALPHA, LIMIT, OFFSET, AWAIT,
            )  # fmt: skip


def grouped_gemm(
    x: GemmInput, weight: GemmWeight, numerics: Numerics, tile: int, config: TileConfig, *,
    tiles: TileMap | None = None, up: GemmWeight | None = None, up_x: GemmInput | None = None,
    swiglu: Swiglu = Swiglu(),
) -> GemmInput:  # fmt: skip
    """Multiplies each `tile` rows of `x` [R, K] by their expert of `weight` [E, N, K] -> [R, N].

    Without `tiles`, every row is real and there is one expert. With `up`, the result is SwiGLU of
    the two matmuls. `up_x` is the second one's input, if that is quantized differently. The result
    is then in the down GEMM's input format, or in float32 if a program sees too little of a row.
    Without `up`, the result is bfloat16.
    """
    (rows, k), (n, joint) = x.values.shape, outputs_of(weight)
    chained = up is not None and numerics.chained and config.columns >= 16 * numerics.planes
    chained &= config.columns == formats.GROUP or not numerics.scaled_rows
    requantize, unfinished = chained and numerics.scaled_rows, up is not None and not chained
    dtype = FP8 if requantize else jnp.float32 if unfinished or config.splits > 1 else jnp.bfloat16
    depth, least = (formats.GROUP,) * 2 if numerics.scaled_per_step else (config.depth, 64)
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
                (triton.cdiv(n, formats.GROUP), rows) if requantize else (1,), jnp.float32
            ),
        ),
        R=rows,
        N=n,
        K=k,
        **joint,
        ROWS=tile,
        HEIGHTS=3 if tile == 128 and tiles else 1,
        COLUMNS=config.columns,
        DEPTH=depth,
        TAIL=max(triton.next_power_of_2(k % depth), least) if k % depth else 0,
        UNROLL=config.depth // depth,
        STAGES=config.stages,
        SPLITS=config.splits,
        SPAN=numerics.span,
        PLANES=numerics.planes,
        PER_OUTPUT=numerics.format == "fp8-channel",
        SCALING=numerics.scaling,
        CHAINED=chained,
        **swiglu_constants(swiglu),
        AWAIT=numerics.upcast and devices.required_gpu().capability == 90,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if config.splits > 1:
        values = values.reshape(-1, rows, n).sum(0).astype(jnp.bfloat16)
    return GemmInput(values, scales if requantize else None)
