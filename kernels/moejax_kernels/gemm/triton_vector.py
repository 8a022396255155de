"""GEMV in Triton, for one token or a few.

A tensor-core tile of 64 outputs leaves most multiprocessors idle when only a few small matrices
are read. So a program takes a handful of outputs, and makes a tile's row of each of their groups
of 128 weights. The input's groups are the columns of the other operand. Only the dot products of a
group with its own column are wanted; the rest cost nothing while memory is the limit.

A program rounds its own input and sums over experts, so an expert layer is two launches, no sort.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.gemm import GemmWeight, Numerics, outputs_of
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
    scale_for,
    swiglu_constants,
    through_mxfp8,
    to_fp8,
)
from moejax_kernels.quantization import formats
from moejax_kernels.swiglu import Swiglu

_MAX_LINES = 256  # The most lines that fit a tile, whatever depth a table asks for.


@triton.jit
def _experts(
    expert_ptr: tl.tensor, choice: tl.tensor, E: tl.constexpr, FAN_IN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The expert of each `choice` of this program's row, or 0, and whether there is one."""
    if expert_ptr is None:
        expert = tl.zeros_like(choice)
    elif FAN_IN == 1:
        expert = tl.load(expert_ptr + tl.program_id(1)).broadcast_to(choice.shape)
    else:
        expert = tl.load(expert_ptr + tl.program_id(1) * FAN_IN + choice, choice < FAN_IN, -1)
    live = (expert >= 0) & (expert < E)
    return tl.where(live, expert, 0).to(tl.int64), live


@triton.jit
def _load_inputs(x_ptr: tl.tensor, group: tl.tensor, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Group `group` [G] of the rows at `x_ptr` [G] -> [G, 128]."""
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(x_ptr[:, None] + at, live[:, None] & (at < K), 0.0)


@triton.jit
def _round(
    x: tl.tensor, scale: tl.tensor, SCALING: tl.constexpr, PLANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x [G, 128] -> the operand [128, G] and its scales [G], which are given if a row has one."""
    if SCALING == "mx":
        x = through_mxfp8(x.to(tl.float32))
    elif SCALING == "row" or SCALING == "fixed":
        x = (x.to(tl.float32) / scale[:, None]).to(tl.float8e4nv)
    elif SCALING is not None:
        x, scale = to_fp8(x.to(tl.float32), 1, SCALING)
    if PLANES:
        x = by_plane(x.to(tl.bfloat16), PLANES)
    return x.T, scale


@triton.jit
def _load_groups(
    w: Pointers, output: tl.tensor, w_group: tl.tensor, w_live: tl.tensor, block: tl.tensor,
    live: tl.tensor, K: tl.constexpr, SPAN: tl.constexpr, PLANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The groups `w_group` [M, 1] of the rows `output` -> [M, 128], and block scales [G] or 1."""
    values = load_weights(
        w, output, w_group, w_live, K, GROUP, SPAN, PLANES, GROUP * (K // GROUP) < K
    )
    scale = 1.0
    if SPAN == GROUP and not PLANES:
        scale = tl.load(w[1] + block, live, 0.0)
    return values, scale


@triton.jit
def _sum_groups(total: tl.tensor, CHOICES: tl.constexpr) -> tl.tensor:
    """[COLUMNS * G, G] -> the sum of the wanted entries for each choice, [COLUMNS, CHOICES]."""
    slots: tl.constexpr = total.shape[1]
    own = tl.arange(0, total.shape[0])[:, None] % slots == tl.arange(0, slots)[None, :]
    sums = tl.sum(tl.where(own, total, 0.0), 1)
    return tl.sum(sums.reshape(total.shape[0] // slots, CHOICES, slots // CHOICES), 2)


@triton.jit
def vector_gemm(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    w_outer_ptr: tl.tensor,
    w_bias_ptr: tl.tensor,
    up_ptr: tl.tensor,
    up_scale_ptr: tl.tensor,
    up_outer_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    fixed_ptr: tl.tensor,
    up_fixed_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    out_ptr: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STARTS: tl.constexpr,
    STRIDES: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    SCALING: tl.constexpr,
    SPAN: tl.constexpr,
    PLANES: tl.constexpr,
    PER_OUTPUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    GROUPS: tl.constexpr,
    STAGES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program computes COLUMNS outputs of one row, which is the sum of FAN_IN GEMVs.

    GEMV p multiplies input p // FAN_OUT. A step takes GROUPS groups of each of CHOICES GEMVs,
    which is FAN_IN rounded up to a power of two.
    """
    row, first_column = tl.program_id(1), tl.program_id(0) * COLUMNS
    if STARTS is not None:
        w_ptr = joined(w_ptr, first_column, STARTS, STRIDES[0])
        if w_scale_ptr is not None:
            w_scale_ptr = joined(w_scale_ptr, first_column, STARTS, STRIDES[1])
        if w_outer_ptr is not None:
            w_outer_ptr = joined(w_outer_ptr, first_column, STARTS, STRIDES[2])
        if w_bias_ptr is not None:
            w_bias_ptr = joined(w_bias_ptr, first_column, STARTS, STRIDES[3])
    w = (w_ptr, w_scale_ptr, w_outer_ptr, w_bias_ptr)
    up = (up_ptr, up_scale_ptr, up_outer_ptr, up_bias_ptr)
    groups: tl.constexpr = (K + GROUP - 1) // GROUP
    slot, line = tl.arange(0, CHOICES * GROUPS), tl.arange(0, COLUMNS * CHOICES * GROUPS)[:, None]
    expert, live = _experts(expert_ptr, slot // GROUPS, E, FAN_IN)
    w_expert, w_live = _experts(expert_ptr, line // GROUPS % CHOICES, E, FAN_IN)
    output = w_expert * N + tl.minimum(first_column + line // (CHOICES * GROUPS), N - 1)
    block = (expert * tl.cdiv(N, GROUP) + first_column // GROUP) * groups
    x_ptr += (row * FAN_IN + slot // GROUPS) // FAN_OUT * K
    real = slot // GROUPS < FAN_IN  # Not `live`, so that the inputs need not wait for the experts.

    row_scale = tl.full(slot.shape, 1.0, tl.float32)
    if SCALING == "fixed":
        row_scale = tl.load(fixed_ptr + expert)
    elif SCALING == "row":
        amax = tl.zeros(slot.shape, tl.float32)
        for first in range(0, groups, GROUPS):
            inputs = _load_inputs(x_ptr, first + slot % GROUPS, real, K).to(tl.float32)
            amax = tl.maximum(amax, tl.max(tl.abs(inputs), 1))
        amax = tl.max(amax.reshape(CHOICES, GROUPS), 1, keep_dims=True)
        row_scale = scale_for(amax.broadcast_to(CHOICES, GROUPS).reshape(slot.shape), SCALING)

    total = tl.zeros((COLUMNS * CHOICES * GROUPS, CHOICES * GROUPS), tl.float32)
    total_up = tl.zeros_like(total)
    for first in tl.range(0, groups, GROUPS, num_stages=STAGES):
        group, w_group = first + slot % GROUPS, first + line % GROUPS
        inside, w_inside = live & (group < groups), w_live & (w_group < groups)
        at = block + group
        inputs = _load_inputs(x_ptr, group, real, K)
        values, w_scale = _load_groups(w, output, w_group, w_inside, at, inside, K, SPAN, PLANES)
        if up_ptr is not None:
            ups, up_scale = _load_groups(up, output, w_group, w_inside, at, inside, K, SPAN, PLANES)
        x, scale = _round(inputs, row_scale, SCALING, PLANES)
        total += dot(values, x, None) * (scale * w_scale)[None, :]
        if up_fixed_ptr is not None:
            x, scale = _round(inputs, tl.load(up_fixed_ptr + expert), SCALING, PLANES)
        if up_ptr is not None:
            total_up += dot(ups, x, None) * (scale * up_scale)[None, :]

    column, choice = first_column + tl.arange(0, COLUMNS), tl.arange(0, CHOICES)[None, :]
    expert, live = _experts(expert_ptr, choice, E, FAN_IN)
    output = expert * N + tl.minimum(column, N - 1)[:, None]
    outer_at = output if PER_OUTPUT else expert
    out = finish_sum(_sum_groups(total, CHOICES), w, outer_at, output, True, PLANES)
    if up_ptr is not None:
        out_up = finish_sum(_sum_groups(total_up, CHOICES), up, outer_at, output, True, PLANES)
        out = activate(out, out_up, ALPHA, LIMIT, OFFSET)
    if mix_ptr is not None:
        out *= tl.load(mix_ptr + row * FAN_IN + choice, choice < FAN_IN, 0.0)
    tl.store(out_ptr + row * N + column, tl.sum(tl.where(live, out, 0.0), 1), column < N)


def multiply(
    x: jax.Array, weight: GemmWeight, numerics: Numerics, config: TileConfig,
    fixed: Sequence[jax.Array | None], *, dtype: jax.typing.DTypeLike, up: GemmWeight | None = None,
    swiglu: Swiglu = Swiglu(), experts: jax.Array | None = None, mix: jax.Array | None = None,
) -> jax.Array:  # fmt: skip
    """Multiplies rows of `x` by `weight` [E, N, K], or SwiGLU of that and `up`.

    Without `experts`, x [T, K] -> [T, N]. With `experts` [T, k], x [T, K] -> [T * k, N], a row
    for each choice. With `mix` [T, k] as well, x [T * k, K] -> [T, N], their weighted sum.
    `fixed` has the fixed input scales [E, 1, 1] of `weight`, and of `up`.
    """
    (n, joint), k = outputs_of(weight), x.shape[1]
    gemvs = len(x) if experts is None else experts.size
    fan_in = 1 if mix is None else mix.shape[1]
    rows, choices = gemvs // fan_in, triton.next_power_of_2(fan_in)
    slots = min(config.depth // formats.GROUP, _MAX_LINES // config.columns)
    return triton_launch.call(
        vector_gemm,
        (triton.cdiv(n, config.columns), rows),
        x,
        *weight,
        *(up or (None,) * 4),
        *(*fixed, None)[:2],
        experts,
        mix,
        out=jax.ShapeDtypeStruct((rows, n), jnp.dtype(dtype)),
        E=1 if experts is None else len(weight.values),
        N=n,
        K=k,
        **joint,
        FAN_OUT=gemvs // len(x),
        FAN_IN=fan_in,
        SCALING=numerics.scaling,
        SPAN=numerics.span,
        PLANES=numerics.planes,
        PER_OUTPUT=numerics.format == "fp8-channel",
        COLUMNS=config.columns,
        CHOICES=choices,
        GROUPS=max(slots // choices, 1),
        STAGES=config.stages,
        **swiglu_constants(swiglu),
        num_warps=config.warps,
        num_stages=config.stages,
    )
