"""Latent attention in Triton.

Every head reads the same latents, as keys and again as values, so a step loads them once for a tile
of (token, head) rows. With 16 rows the kernel streams the cache, and two programs on a core hide
each other's loads. With 64 it is bound by the tensor cores.
"""

import functools
import math

import jax
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.ops.attention.triton_parts import (
    LOG2_E,
    MASKED,
    AttentionTile,
    batch_sizes,
    find_tile,
    load_scales,
    merge,
    softmax_step,
    split_results,
    splits_for,
    store_split,
)
from moejax_kernels.paging import KVCache, RaggedBatch, busy_tiles, max_tiles, query_len


@triton.jit
def attend_latents(
    q_latent_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    latents_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    P: tl.constexpr,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    R: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes GROUP heads of ROWS / GROUP tokens, and one split of the keys."""
    # Late tiles see the most keys, so they start first.
    index, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    groups: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    sequence, first, count, start = find_tile(
        index // groups, starts_ptr, lengths_ptr, T, B, B_PADDED, ROWS // GROUP
    )
    if count == 0:
        return
    token, head = tl.arange(0, ROWS) // GROUP, index % groups * GROUP + tl.arange(0, ROWS) % GROUP
    row, real = (first + token).to(tl.int64) * HEADS + head, (token < count) & (head < HEADS)
    latent, rope = tl.arange(0, C)[None, :], tl.arange(0, R)[None, :]
    q_latent = tl.load(q_latent_ptr + row[:, None] * C + latent, real[:, None], 0.0)
    q_rope = tl.load(q_rope_ptr + row[:, None] * R + rope, real[:, None], 0.0)

    seen = tl.maximum(start + count, 0)
    steps = (seen + KEYS - 1) // KEYS
    key_scale, latent_scale = load_scales(scales_ptr)
    top = tl.full((ROWS,), MASKED, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, C), tl.float32)
    slot = tl.arange(0, KEYS)[:, None]
    for step in range(steps * split // SPLITS, steps * (split + 1) // SPLITS):
        page = tl.load(table_ptr + sequence * P + step * KEYS // PAGE).to(tl.int64)
        at, key = page * PAGE + step * KEYS % PAGE, step * KEYS + tl.arange(0, KEYS)
        c = tl.load(latents_ptr + at * C + (slot * C + latent), key[:, None] < seen, 0.0).to(
            q_latent.dtype
        )
        k = tl.load(keys_ptr + at * R + (slot * R + rope)).to(q_latent.dtype)
        logits = tl.dot(q_rope, tl.trans(k))
        if scales_ptr is not None:
            logits *= key_scale / latent_scale
        logits = tl.dot(q_latent, tl.trans(c), logits)
        logits = tl.where(key[None, :] <= start + token[:, None], logits, -float("inf"))
        top, total, out = softmax_step(top, total, out, logits, c, SCALE * latent_scale)
    store_split(out_ptr, weights_ptr, row * SPLITS + split, real, top, total, out * latent_scale, C)


def pick_config(rows: int, fp8: bool) -> tuple[AttentionTile, int]:
    """The tile for `rows` query rows per sequence, and the number of programs per SM."""
    # The large tile takes 216 KB of shared memory on 9.0, and does not fit on 8.9 or 10.0.
    if rows > 32 and devices.required_gpu().capability == 90:
        return AttentionTile(64, 64, 8, 2), 1
    return AttentionTile(16, 32 if fp8 else 64, 4, 3), 2


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, batch: RaggedBatch, scale: float
) -> jax.Array:
    """q_latent [T, heads, C], q_rope [T, heads, R] -> [T, heads, C]."""
    (tokens, heads, width), pages = q_latent.shape, batch.page_table.shape[1]
    _, _, page_size, rope = cache.keys.shape
    config, load = pick_config(query_len(batch, tokens) * heads, cache.scales is not None)
    group = min(triton.next_power_of_2(heads), config.rows)
    programs = max_tiles(batch, tokens, config.rows // group) * triton.cdiv(heads, group)
    busy_programs = busy_tiles(batch, tokens, config.rows // group) * triton.cdiv(heads, group)
    splits = splits_for(busy_programs, load, most=64)
    parts = triton_launch.call(
        attend_latents,
        (programs, splits),
        q_latent,
        q_rope,
        *cache.arrays,
        *batch.arrays,
        out=split_results(q_latent, splits),
        **batch_sizes(batch, tokens),
        P=pages,
        HEADS=heads,
        C=width,
        R=rope,
        PAGE=page_size,
        SCALE=scale * LOG2_E,
        ROWS=config.rows,
        GROUP=group,
        KEYS=math.gcd(config.keys, page_size),
        SPLITS=splits,
        **config.launch,
    )
    return merge(parts, q_latent)
