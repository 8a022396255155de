"""Matrix-vector products in Triton, for one token or a few.

A tensor-core tile is 64 outputs wide, which leaves most multiprocessors idle when only a few small
matrices are read. Here a program takes a handful of outputs and multiplies on the ordinary cores.
It quantizes its own input and sums over experts, so an expert layer is two launches and no sort.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import quantized, triton_launch
from moejax_kernels.gemm import Matrix, Numerics
from moejax_kernels.gemm.plans import Config
from moejax_kernels.gemm.triton_packed import fp4_to_float
from moejax_kernels.gemm.triton_parts import (
    GROUP,
    activate,
    swiglu_constants,
    through_mxfp8,
    to_fp8,
)
from moejax_kernels.swiglu import Swiglu


@triton.jit
def _load(
    w_ptr: tl.tensor, at: tl.tensor, live: tl.tensor, start: tl.tensor, left: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weights [COLUMNS, GROUPS, 8, 16] at `at`, or if they are packed, `left` from `start`."""
    if BITS == 4:
        word = (tl.arange(0, 8)[:, None] * 2 + tl.arange(0, 2)[None, :])[None, None]
        w_ptr = w_ptr.to(tl.pointer_type(tl.uint32)) + (start // 8)[:, :, None, None] + word
        words = tl.load(w_ptr, word < (left // 8)[None, :, None, None], 0)
        w = fp4_to_float(words.reshape(words.numel // 2, 2)).reshape(at.shape)
    else:
        w = tl.load(w_ptr + at, live, 0.0)
    return w


@triton.jit
def _product(
    w: tl.tensor, scale_ptr: tl.tensor, block: tl.tensor, start: tl.tensor, left: tl.tensor,
    outer_ptr: tl.tensor, outer_at: tl.tensor, live: tl.tensor, x: tl.tensor, factor: tl.tensor,
    SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """w [COLUMNS, GROUPS, 8, 16] by x [GROUPS, 8, 16], summed over the 16 that a thread holds."""
    if SPAN == GROUP:
        factor *= tl.load(scale_ptr + block, live, 0.0)
    sums = tl.sum(w.to(tl.float32) * x[None, :, :, :], 3) * factor[None, :, None]
    if SPAN == 16 or SPAN == 32:
        first = tl.arange(0, 8)[None, None, :] * 16
        scale_ptr += (start // SPAN)[:, :, None] + first // SPAN
        scale = tl.load(scale_ptr, first < left[None, :, None], 0.0)
        if scale.dtype == tl.uint8:
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        sums *= scale.to(tl.float32)
    if outer_ptr is not None:
        sums *= tl.load(outer_ptr + outer_at, live[None, :], 0.0)[:, :, None]
    return sums


@triton.jit
def _add_bias(
    out: tl.tensor, bias_ptr: tl.tensor, expert_ptr: tl.tensor, mix_ptr: tl.tensor, row: tl.tensor,
    output: tl.tensor, E: tl.constexpr, N: tl.constexpr, FAN_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the bias of each of the row's experts, weighted as its product is."""
    if bias_ptr is not None:
        for choice in tl.static_range(FAN_IN):
            expert = tl.load(expert_ptr + row * FAN_IN + choice)
            live = (expert >= 0) & (expert < E)
            bias = tl.load(bias_ptr + expert * N + output, live, 0.0)
            if mix_ptr is not None:
                bias *= tl.load(mix_ptr + row * FAN_IN + choice, live, 0.0)
            out += bias
    return out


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
    expert_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    out_ptr: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    SCALING: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    PER_OUTPUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program computes COLUMNS outputs of one row, which is the sum of FAN_IN products.

    Product p multiplies input p // FAN_OUT. The loop runs over the 128-channel groups of all
    FAN_IN products as if they were one long row.
    """
    row = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    lane = tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    output = tl.minimum(column, N - 1).to(tl.int64)
    column_at = output[:, None, None, None] * K + lane[None, None]
    groups: tl.constexpr = (K + GROUP - 1) // GROUP

    total = tl.zeros((COLUMNS, GROUPS, 8), tl.float32)
    up = tl.zeros((COLUMNS, GROUPS, 8), tl.float32)
    for first in range(0, FAN_IN * groups, GROUPS):
        index = first + tl.arange(0, GROUPS)
        product, group = row * FAN_IN + index // groups, index % groups
        live = index < FAN_IN * groups
        expert = tl.zeros((GROUPS,), tl.int64)
        if expert_ptr is not None:
            expert = tl.load(expert_ptr + product, live, -1).to(tl.int64)
            live = (expert >= 0) & (expert < E)
        at = (expert * N * K + group * GROUP)[None, :, None, None] + column_at
        w_live, x_live = live[None, :, None, None], live[:, None]
        if groups * GROUP > K:
            w_live &= (group * GROUP)[None, :, None, None] + lane[None, None] < K
            x_live &= (group * GROUP)[:, None] + tl.arange(0, GROUP)[None, :] < K
        matrix_row = (expert * N)[None, :] + output[:, None]
        start = matrix_row * K + (group * GROUP)[None, :]
        left = tl.where(live, K - group * GROUP, 0)
        w = _load(w_ptr, at, w_live, start, left, BITS)
        if up_ptr is not None:
            w_up = _load(up_ptr, at, w_live, start, left, BITS)

        x_at = (product // FAN_OUT * K + group * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
        x = tl.load(x_ptr + x_at, x_live, 0.0)
        factor = tl.full((GROUPS,), 1.0, tl.float32)
        if SCALING == "mx":
            x = through_mxfp8(x.to(tl.float32))
        elif SCALING is not None:
            x, factor = to_fp8(x.to(tl.float32), 1, SCALING)
        x = tl.reshape(x, (GROUPS, 8, 16)).to(tl.float32)
        if mix_ptr is not None:
            factor *= tl.load(mix_ptr + product, live, 0.0)

        block = expert * tl.cdiv(N, GROUP) + tl.program_id(0) * COLUMNS // GROUP
        block = block * groups + group
        outer_at = matrix_row if PER_OUTPUT else expert[None, :]
        total += _product(
            w, w_scale_ptr, block, start, left, w_outer_ptr, outer_at, live, x, factor, SPAN
        )
        if up_ptr is not None:
            up += _product(
                w_up, up_scale_ptr, block, start, left, up_outer_ptr, outer_at, live, x, factor,
                SPAN,
            )  # fmt: skip

    out = tl.sum(tl.reshape(total, (COLUMNS, GROUPS * 8)), 1)
    out = _add_bias(out, w_bias_ptr, expert_ptr, mix_ptr, row, output, E, N, FAN_IN)
    if up_ptr is not None:
        up_out = tl.sum(tl.reshape(up, (COLUMNS, GROUPS * 8)), 1)
        up_out = _add_bias(up_out, up_bias_ptr, expert_ptr, mix_ptr, row, output, E, N, FAN_IN)
        out = activate(out, up_out, ALPHA, LIMIT, OFFSET)
    tl.store(out_ptr + row * N + column, out, column < N)


def multiply(
    x: jax.Array,
    weight: Matrix,
    numerics: Numerics,
    config: Config,
    *,
    dtype: jax.typing.DTypeLike,
    up: Matrix | None = None,
    swiglu: Swiglu = Swiglu(),
    experts: jax.Array | None = None,
    mix: jax.Array | None = None,
) -> jax.Array:
    """Multiplies rows of `x` by `weight` [E, N, K], or SwiGLU of that and `up`.

    Without `experts`, x [T, K] -> [T, N]. With `experts` [T, k], x [T, K] -> [T * k, N], a row
    for each choice. With `mix` [T, k] as well, x [T * k, K] -> [T, N], their weighted sum.
    """
    n, k = weight.values.shape[-2], x.shape[1]
    products = len(x) if experts is None else experts.size
    fan_in = 1 if mix is None else mix.shape[1]
    rows = products // fan_in
    return triton_launch.call(
        vector_gemm,
        (triton.cdiv(n, config.columns), rows),
        x,
        *weight,
        *(up or (None,) * 4),
        experts,
        mix,
        out=jax.ShapeDtypeStruct((rows, n), jnp.dtype(dtype)),
        E=1 if experts is None else len(weight.values),
        N=n,
        K=k,
        FAN_OUT=products // len(x),
        FAN_IN=fan_in,
        SCALING=numerics.scaling,
        BITS=numerics.bits,
        SPAN=numerics.span,
        PER_OUTPUT=numerics.format == "fp8-channel",
        COLUMNS=config.columns,
        GROUPS=config.depth // quantized.GROUP,
        **swiglu_constants(swiglu),
        num_warps=config.warps,
    )
