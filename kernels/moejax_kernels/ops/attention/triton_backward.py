"""The backward pass of dense and block-sparse attention in Triton, as in FlashAttention-2.

The first kernel takes tiles of queries: it finds each row's softmax sum again, and then its
gradient. The second takes tiles of keys, and goes through the queries that see them. Neither
needs atomics.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.ops.attention.triton_parts import (
    LOG2_E,
    MASKED,
    batch_sizes,
    find_tile,
    splits_for,
)
from moejax_kernels.paging import KVCache, RaggedBatch, max_tiles

_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def chooses(
    blocks_ptr: tl.tensor, row: tl.tensor, real: tl.tensor, block: tl.tensor,
    GROUP: tl.constexpr, TOP_K: tl.constexpr, TOP_K_PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether each row is real and has chosen the block. In dense attention, all have."""
    if blocks_ptr is not None:
        place = tl.arange(0, TOP_K_PADDED)[None, :]
        at = blocks_ptr + (row // GROUP)[:, None] * TOP_K + place
        chosen = tl.load(at, real[:, None] & (place < TOP_K), -1)
        real = tl.max((chosen == block).to(tl.int32), 1) > 0
    return real


@triton.jit
def sees(position: tl.tensor, key: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    visible = key <= position
    if WINDOW is not None:
        visible &= key > position - WINDOW
    return visible


@triton.jit
def query_gradients(
    q_ptr: tl.tensor, cotangent_ptr: tl.tensor, deltas_ptr: tl.tensor, k_ptr: tl.tensor,
    v_ptr: tl.tensor, blocks_ptr: tl.tensor, sinks_ptr: tl.tensor, starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor, table_ptr: tl.tensor, dq_ptr: tl.tensor, sums_ptr: tl.tensor,
    T: tl.constexpr, B: tl.constexpr, B_PADDED: tl.constexpr, P: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, TOP_K: tl.constexpr, TOP_K_PADDED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of queries and one KV head. It also stores the log2 of the sums."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = index % KV_HEADS
    sequence, first, count, start = find_tile(
        index // KV_HEADS, starts_ptr, lengths_ptr, T, B, B_PADDED, ROWS // GROUP
    )
    if count == 0:
        return
    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    row, channel = (
        (first + token).to(tl.int64) * (KV_HEADS * GROUP) + head,
        tl.arange(0, D)[None, :],
    )
    stored = token < count
    real = stored & (start + token >= 0)
    q = tl.load(q_ptr + row[:, None] * D + channel, real[:, None], 0.0)
    cotangent = tl.load(cotangent_ptr + row[:, None] * D + channel, real[:, None], 0.0)
    delta = tl.load(deltas_ptr + row, real, 0.0)

    seen = tl.maximum(start + count, 0)
    oldest = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0)
    top, total = tl.full((ROWS,), MASKED, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks_ptr is not None:
        top, total = tl.maximum(top, tl.load(sinks_ptr + head) * _LOG2_E), total + 1
    dq = tl.zeros((ROWS, D), tl.float32)
    for second in tl.static_range(2):
        for step in range(oldest // KEYS, (seen + KEYS - 1) // KEYS):
            looks = chooses(blocks_ptr, row, real, step * KEYS // PAGE, GROUP, TOP_K, TOP_K_PADDED)
            if True if blocks_ptr is None else tl.max(looks.to(tl.int32), 0) > 0:
                page = tl.load(table_ptr + sequence * P + step * KEYS // PAGE).to(tl.int64)
                key = step * KEYS + tl.arange(0, KEYS)
                at = ((page * KV_HEADS + kv_head) * PAGE + key[:, None] % PAGE) * D + channel
                needed = ((key >= oldest) & (key < seen))[:, None]
                k = tl.load(k_ptr + at, needed, 0.0)
                visible = looks[:, None] & sees((start + token)[:, None], key[None, :], WINDOW)
                logits = tl.where(
                    visible, tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E), -float("inf")
                )
                if second:
                    dp = tl.dot(cotangent, tl.trans(tl.load(v_ptr + at, needed, 0.0)))
                    ds = tl.exp2(logits - top[:, None]) * (dp - delta[:, None])
                    dq = tl.dot(ds.to(k.dtype), k, dq)
                else:
                    new_top = tl.maximum(top, tl.max(logits, 1))
                    p = tl.exp2(logits - new_top[:, None])
                    top, total = new_top, total * tl.exp2(top - new_top) + tl.sum(p, 1)
        if not second:
            top += tl.log2(tl.where(total == 0, 1.0, total))
    tl.store(dq_ptr + row[:, None] * D + channel, dq * SCALE, stored[:, None])
    tl.store(sums_ptr + row, top, stored)


@triton.jit
def key_gradients(
    q_ptr: tl.tensor, cotangent_ptr: tl.tensor, deltas_ptr: tl.tensor, k_ptr: tl.tensor,
    v_ptr: tl.tensor, blocks_ptr: tl.tensor, sums_ptr: tl.tensor, starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor, table_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    P: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some keys of one entry of the page table, one KV head, and one split.

    The splits of a tile take turns at its queries. Each writes sums of its own.
    """
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    entry = part * KEYS // PAGE
    sequence, lowest = entry // P, part % (P * PAGE // KEYS) * KEYS
    first, length = tl.load(starts_ptr + sequence), tl.load(lengths_ptr + sequence)
    count = tl.load(starts_ptr + sequence + 1) - first
    start = length - count
    low, high = tl.maximum(lowest - start, 0), tl.where(lowest < length, count, 0)
    key, channel = lowest + tl.arange(0, KEYS), tl.arange(0, D)[None, :]
    needed = key < length
    if WINDOW is not None:
        high = tl.minimum(high, lowest + KEYS - 1 + WINDOW - start)
        needed &= key > start - WINDOW
    within = (kv_head * PAGE + key[:, None] % PAGE) * D + channel
    at = tl.load(table_ptr + entry).to(tl.int64) * (KV_HEADS * PAGE * D) + within
    k, v = tl.load(k_ptr + at, needed[:, None], 0.0), tl.load(v_ptr + at, needed[:, None], 0.0)

    dk, dv = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, D), tl.float32)
    local, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    split, splits = tl.program_id(1), tl.num_programs(1)
    for offset in range(low + split * (ROWS // GROUP), high, splits * (ROWS // GROUP)):
        token = offset + local
        row = (first + token).to(tl.int64) * (KV_HEADS * GROUP) + head
        real = (local < ROWS // GROUP) & (token < high)
        looks = chooses(blocks_ptr, row, real, lowest // PAGE, GROUP, TOP_K, TOP_K_PADDED)
        if True if blocks_ptr is None else tl.max(looks.to(tl.int32), 0) > 0:
            q = tl.load(q_ptr + row[:, None] * D + channel, real[:, None], 0.0)
            cotangent = tl.load(cotangent_ptr + row[:, None] * D + channel, real[:, None], 0.0)
            logits = tl.dot(k, tl.trans(q)) * (SCALE * _LOG2_E)
            logits -= tl.load(sums_ptr + row, real, 0.0)[None, :]
            visible = looks[None, :] & sees((start + token)[None, :], key[:, None], WINDOW)
            p = tl.exp2(tl.where(visible, logits, -float("inf")))
            dv = tl.dot(p.to(q.dtype), cotangent, dv)
            dp = tl.dot(v, tl.trans(cotangent))
            ds = p * (dp - tl.load(deltas_ptr + row, real, 0.0)[None, :])
            dk = tl.dot(ds.to(q.dtype), q, dk)
    at = (entry.to(tl.int64) * splits + split) * (KV_HEADS * PAGE * D) + within
    tl.store(dk_ptr + at, dk * SCALE)
    tl.store(dv_ptr + at, dv)


def backward(
    cotangent: jax.Array, out: jax.Array, q: jax.Array, cache: KVCache, batch: RaggedBatch,
    sinks: jax.Array | None, scale: float, window: int | None, blocks: jax.Array | None = None,
) -> tuple[jax.Array, KVCache, RaggedBatch, jax.Array | None]:  # fmt: skip
    """The gradients by q [T, heads, D], a bfloat16 cache and the sinks [heads].

    With `blocks` [T, KV heads, k], each query sees only those pages of its sequence.
    """
    (tokens, heads, width), (_, kv_heads, page_size, _) = q.shape, cache.keys.shape
    group, top_k = heads // kv_heads, 1 if blocks is None else blocks.shape[2]
    rows, keys = max(64, triton.next_power_of_2(group)), math.gcd(64, page_size)
    deltas = (cotangent.astype(jnp.float32) * out).sum(2)
    inputs = q, cotangent, deltas, cache.keys, cache.values, blocks
    constants = {"P": batch.page_table.shape[1], "KV_HEADS": kv_heads, "GROUP": group, "D": width}
    constants |= {"PAGE": page_size, "TOP_K": top_k, "TOP_K_PADDED": triton.next_power_of_2(top_k)}
    constants |= {"ROWS": rows, "KEYS": keys, "num_warps": 4, "num_stages": 2}
    dq, sums = triton_launch.call(
        query_gradients,
        (max_tiles(batch, tokens, rows // group) * kv_heads,),
        *inputs,
        sinks,
        *batch.arrays,
        out=tuple(jax.ShapeDtypeStruct(like.shape, like.dtype) for like in (q, deltas)),
        **batch_sizes(batch, tokens),
        SCALE=scale,
        WINDOW=window,
        **constants,
    )
    entries = batch.page_table.ravel()
    # Early keys have far more queries than late ones, so only many programs keep all cores busy.
    programs = len(entries) * page_size // keys * kv_heads
    splits = splits_for(programs, per_core=8, most=4)
    shape = len(entries), splits, *cache.keys.shape[1:]
    by_entry = triton_launch.call(
        key_gradients,
        (programs, splits),
        *inputs,
        sums,
        *batch.arrays,
        out=(jax.ShapeDtypeStruct(shape, q.dtype if splits == 1 else jnp.float32),) * 2,
        SCALE=scale,
        WINDOW=window,
        **constants,
    )
    # Sequences may share pages.
    empty = jnp.zeros(cache.keys.shape, q.dtype)
    dk, dv = (empty.at[entries].add(parts.sum(1).astype(q.dtype)) for parts in by_entry)
    by_sinks = None if sinks is None else -(jnp.exp2(sinks * LOG2_E - sums) * deltas).sum(0)
    return dq, KVCache(dk, dv), batch, by_sinks
