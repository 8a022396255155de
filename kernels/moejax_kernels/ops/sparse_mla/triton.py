"""Sparse latent attention in Triton.

Every query has its own tokens, so the rows of a tile are the heads of one query. A step gathers its
latents once, and reads them as keys and again as values. With 64 heads, a gathered byte feeds 120
operations, and the programs of one query run side by side, so that all but the first read from L2.
"""

import functools

import jax
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.ops.attention.triton_parts import (
    LOG2_E,
    MASKED,
    AttentionTile,
    load_scales,
    merge,
    softmax_step,
    split_results,
    splits_for,
    store_split,
)
from moejax_kernels.ops.sparse_mla import slots_in_use
from moejax_kernels.paging import KVCache


@triton.jit
def attend_tokens(
    q_latent_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    R: tl.constexpr,
    TOP: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes ROWS heads of one query, and one split of its first `ends[query]` slots."""
    groups: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    query, split = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    row, real = query * HEADS + head, head < HEADS
    latent, rope = tl.arange(0, C)[None, :], tl.arange(0, R)[None, :]
    q_latent = tl.load(q_latent_ptr + row[:, None] * C + latent, real[:, None], 0.0)
    q_rope = tl.load(q_rope_ptr + row[:, None] * R + rope, real[:, None], 0.0)

    steps = (tl.load(ends_ptr + query) + KEYS - 1) // KEYS
    key_scale, latent_scale = load_scales(scales_ptr)
    top = tl.full((ROWS,), MASKED, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, C), tl.float32)
    for step in range(steps * split // SPLITS, steps * (split + 1) // SPLITS):
        place = step * KEYS + tl.arange(0, KEYS)
        slot = tl.load(slots_ptr + query * TOP + place, place < TOP, -1)
        at, is_chosen = slot.to(tl.int64)[:, None], slot >= 0
        c = tl.load(latents_ptr + at * C + latent, is_chosen[:, None], 0.0).to(q_latent.dtype)
        k = tl.load(keys_ptr + at * R + rope, is_chosen[:, None], 0.0).to(q_latent.dtype)
        logits = tl.dot(q_rope, tl.trans(k))
        if scales_ptr is not None:
            logits *= key_scale / latent_scale
        logits = tl.where(is_chosen[None, :], tl.dot(q_latent, tl.trans(c), logits), -float("inf"))
        top, total, out = softmax_step(top, total, out, logits, c, SCALE * latent_scale)
    store_split(out_ptr, weights_ptr, row * SPLITS + split, real, top, total, out * latent_scale, C)


def pick_config(heads: int, fp8: bool) -> tuple[AttentionTile, int]:
    """The tile for this many heads, and the number of programs per SM.

    A slot is loaded a stage before its latent, so three stages keep two steps of latents in flight.
    """
    if heads > 32 and devices.required_gpu().capability == 90:
        return AttentionTile(64, 64, 8, 3), 1
    return AttentionTile(16, 32 if fp8 else 64, 4, 3), 2


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, slots: jax.Array, scale: float
) -> jax.Array:
    """q_latent [T, heads, C], q_rope [T, heads, R], rows of the cache [T, k] -> [T, heads, C]."""
    (tokens, heads, width), top_k = q_latent.shape, slots.shape[1]
    config, load = pick_config(heads, cache.scales is not None)
    programs = tokens * triton.cdiv(heads, config.rows)
    splits = splits_for(programs, load, most=triton.cdiv(top_k, config.keys))
    parts = triton_launch.call(
        attend_tokens,
        (programs, splits),
        q_latent,
        q_rope,
        *cache.arrays,
        slots,
        slots_in_use(slots),
        out=split_results(q_latent, splits),
        HEADS=heads,
        C=width,
        R=q_rope.shape[2],
        TOP=top_k,
        SCALE=scale * LOG2_E,
        ROWS=config.rows,
        KEYS=config.keys,
        SPLITS=splits,
        **config.launch,
    )
    return merge(parts, q_latent)
