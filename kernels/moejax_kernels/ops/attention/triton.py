"""Paged attention in Triton.

A tile is some tokens of one sequence with all the query heads of one KV head, so that they share
each page they read. Prefill takes tiles of 128 rows. Decode has few tiles, so each one's keys are
split over several programs and merged by a second kernel.
"""

import functools
import math

import jax
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.ops.attention.triton_backward import backward as backward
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
    store_split,
)
from moejax_kernels.paging import KVCache, RaggedBatch, busy_tiles, max_tiles, query_len

_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def attend_pages(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    P: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes one tile, one KV head and one split of the keys."""
    # Late tiles see the most keys, so they start first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split = index % KV_HEADS, tl.program_id(1)
    sequence, first, count, start = find_tile(
        index // KV_HEADS, starts_ptr, lengths_ptr, T, B, B_PADDED, ROWS // GROUP
    )
    if count == 0:
        return
    token, channel = tl.arange(0, ROWS) // GROUP, tl.arange(0, D)[None, :]
    row = ((first + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + tl.arange(0, ROWS) % GROUP
    real = token < count
    q = tl.load(q_ptr + row[:, None] * D + channel, real[:, None], 0.0)

    seen = tl.maximum(start + count, 0)
    oldest = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0)
    steps = (seen + KEYS - 1) // KEYS
    share = (steps - oldest // KEYS + SPLITS - 1) // SPLITS
    low = oldest // KEYS + split * share
    high = tl.minimum(low + share, steps)
    diagonal = tl.maximum(low, tl.minimum(high, (start + 1) // KEYS))

    key_scale, value_scale = load_scales(scales_ptr)
    top = tl.full((ROWS,), MASKED, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, D), tl.float32)
    if sinks_ptr is not None:  # The first split starts from the sink.
        sink = tl.load(sinks_ptr + kv_head * GROUP + tl.arange(0, ROWS) % GROUP) * _LOG2_E
        top = tl.where(split == 0, tl.maximum(top, sink), top)
        total = tl.where(split == 0, 1.0, total)
    within = tl.arange(0, KEYS)[:, None] * D + channel
    # First the steps that every row sees whole, then those that need a mask. With a window, all do.
    if WINDOW is not None:
        diagonal = low
    for masked in tl.static_range(0 if WINDOW is None else 1, 2):
        for step in range(diagonal if masked else low, high if masked else diagonal):
            page = tl.load(table_ptr + sequence * P + step * KEYS // PAGE).to(tl.int64)
            at = ((page * KV_HEADS + kv_head) * PAGE + step * KEYS % PAGE) * D
            logits = tl.dot(q, tl.trans(tl.load(k_ptr + at + within).to(q.dtype)))
            if masked:
                key = step * KEYS + tl.arange(0, KEYS)
                visible, needed = key[None, :] <= start + token[:, None], key < seen
                if WINDOW is not None:
                    visible &= key[None, :] > start + token[:, None] - WINDOW
                    needed &= key >= oldest
                logits = tl.where(visible, logits, -float("inf"))
                v = tl.load(v_ptr + at + within, needed[:, None], 0.0)
            else:
                v = tl.load(v_ptr + at + within)
            top, total, out = softmax_step(
                top, total, out, logits, v.to(q.dtype), SCALE * key_scale
            )
    store_split(out_ptr, weights_ptr, row * SPLITS + split, real, top, total, out * value_scale, D)


def pick_config(rows: int, width: int) -> AttentionTile:
    """The tile for `rows` query rows per sequence and KV head, with heads of `width`."""
    keys = 64 if width <= 128 else 32  # A step then copies as many bytes with heads of 256.
    if rows <= 16:
        return AttentionTile(16, keys, 4, 3)
    # The large tile takes 160 to 192 KB of shared memory, and compute capability 8.9 has 99 KB.
    large = rows > 512 and devices.required_gpu().capability in (90, 100)
    return AttentionTile(128, 2 * keys, 8, 2) if large else AttentionTile(64, keys, 4, 2)


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def attend(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, sinks: jax.Array | None, scale: float,
    window: int | None,
) -> jax.Array:  # fmt: skip
    """q [T, heads, D], sinks [heads] -> [T, heads, D]."""
    tokens, heads, width = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    group, pages = heads // kv_heads, batch.page_table.shape[1]
    config = pick_config(query_len(batch, tokens) * group, width)
    rows = max(config.rows, triton.next_power_of_2(group))
    programs = max_tiles(batch, tokens, rows // group) * kv_heads
    max_splits = min(window // 256 + 1, 32) if window else 32
    busy_programs = busy_tiles(batch, tokens, rows // group) * kv_heads
    wanted = max(round(2 * devices.required_gpu().cores / busy_programs), 1)
    splits = triton.next_power_of_2(min(wanted, max_splits))
    parts = triton_launch.call(
        attend_pages,
        (programs, splits),
        q,
        *cache.arrays,
        sinks,
        *batch.arrays,
        out=split_results(q, splits),
        **batch_sizes(batch, tokens),
        P=pages,
        KV_HEADS=kv_heads,
        GROUP=group,
        D=width,
        PAGE=page_size,
        SCALE=scale * LOG2_E,
        WINDOW=window,
        ROWS=rows,
        KEYS=math.gcd(config.keys, page_size),
        SPLITS=splits,
        **config.launch,
    )
    return merge(parts, q)
