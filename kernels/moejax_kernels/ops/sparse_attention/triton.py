"""Sparse attention in Triton: query by query for decode, and block by block for prefill."""

import functools
import math
from typing import Any

import jax
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.dispatch import PREFILL_QUERY_LEN
from moejax_kernels.ops.attention import triton_backward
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
from moejax_kernels.ops.sparse_attention import block_first
from moejax_kernels.paging import KVCache, RaggedBatch, query_len

_SLICE = 128  # Sorted items for each program in prefill.


@triton.jit
def attend_query(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    P: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """A program takes one (token, KV head), and STEPS runs of KEYS keys from its blocks."""
    index, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    step = split * STEPS + tl.arange(0, STEPS)
    block = tl.load(blocks_ptr + index * TOP + step * KEYS // BLOCK, step * KEYS < TOP * BLOCK, -1)
    sequence, _, _, position = find_tile(
        tl.program_id(0) // KV_HEADS, starts_ptr, lengths_ptr, T, B, B_PADDED, 1
    )
    # Every step's address up front, so that the loop's loads wait for no other load.
    live = (block >= 0) & (block.to(tl.int64) * BLOCK <= position)
    if B > 1:  # A lone sequence's pages are looked up without waiting for its length.
        table_ptr += tl.minimum(sequence, B - 1) * P
    page = tl.load(table_ptr + block, (block >= 0) & (block < P), 0)
    runs: tl.constexpr = BLOCK // KEYS
    slots = (page * KV_HEADS + tl.program_id(0) % KV_HEADS) * runs + step % runs
    counts = tl.where(live, position + 1 - block * BLOCK - step * KEYS % BLOCK, 0)

    head, key, channel = tl.arange(0, 16), tl.arange(0, KEYS), tl.arange(0, D)[None, :]
    row, real = index * GROUP + head, head < GROUP
    q = tl.load(q_ptr + row[:, None] * D + channel, real[:, None], 0.0)
    key_scale, value_scale = load_scales(scales_ptr)
    top = tl.full((16,), MASKED, tl.float32)
    total = tl.zeros((16,), tl.float32)
    out = tl.zeros((16, D), tl.float32)
    for turn in range(STEPS):
        now = tl.arange(0, STEPS) == turn
        count = tl.sum(tl.where(now, counts, 0), 0)
        at = (tl.sum(tl.where(now, slots, 0), 0).to(tl.int64) * KEYS + key[:, None]) * D + channel
        k = tl.load(k_ptr + at, key[:, None] < count, 0.0).to(q.dtype)
        v = tl.load(v_ptr + at, key[:, None] < count, 0.0).to(q.dtype)
        logits = tl.where(key[None, :] < count, tl.dot(q, tl.trans(k)), -float("inf"))
        top, total, out = softmax_step(top, total, out, logits, v, SCALE * key_scale)
    store_split(out_ptr, weights_ptr, row * SPLITS + split, real, top, total, out * value_scale, D)


@triton.jit
def attend_blocks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    PAGES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
    NONE: tl.constexpr,
) -> None:
    """A program takes SLICE sorted items. It reads each of their pages once."""
    sources = tl.load(sources_ptr + tl.program_id(0) * SLICE + tl.arange(0, SLICE))
    targets_ptr += tl.program_id(0) * SLICE
    row, key, channel = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, D)[None, :]
    key_scale, value_scale = load_scales(scales_ptr)
    source, first = tl.min(sources, 0), tl.zeros((), tl.int32)
    while source != NONE:
        end = tl.sum((sources <= source).to(tl.int32), 0)
        page = (source // BLOCK % PAGES).to(tl.int64) * KV_HEADS
        page += source // BLOCK // PAGES % KV_HEADS
        at = (page * BLOCK + key[:, None]) * D + channel
        k = tl.load(k_ptr + at).to(tl.bfloat16)
        v = tl.load(v_ptr + at, key[:, None] <= source % BLOCK, 0.0).to(tl.bfloat16)
        for tile in range(first, end, ROWS // GROUP):
            real = tile + row // GROUP < end
            target = tl.load(targets_ptr + tile + row // GROUP, real, 0)
            item = (target // BLOCK).to(tl.int64)
            q = tl.load(q_ptr + (item // TOP * GROUP + row % GROUP)[:, None] * D + channel)
            logits = tl.dot(q, tl.trans(k))
            logits = tl.where(key[None, :] <= target[:, None] % BLOCK, logits, -float("inf"))
            top = tl.max(logits, 1) * (SCALE * key_scale)
            p = tl.exp2(logits * (SCALE * key_scale) - top[:, None])
            total, out = tl.sum(p, 1), tl.dot(p.to(v.dtype), v) * value_scale
            store_split(
                parts_ptr, weights_ptr, item * GROUP + row % GROUP, real, top, total, out, D
            )
        source, first = tl.min(tl.where(sources > source, sources, NONE), 0), end


def pick_config(programs: int, fp8: bool) -> tuple[AttentionTile, int]:
    """The decode kernel's tile for `programs` (token, KV head) pairs, and its splits.

    One program per SM saturates the memory, and may spare the merge. Upcasting FP8 takes more.
    """
    stages = 3 if fp8 or devices.required_gpu().capability not in (90, 100) else 4
    return AttentionTile(16, 64, 4, stages), splits_for(programs, 4 if fp8 else 1, most=32)


@functools.partial(jax.jit, static_argnames=("block_size", "scale"))
def attend(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, blocks: jax.Array, block_size: int,
    scale: float,
) -> jax.Array:  # fmt: skip
    """q [T, heads, D], blocks [T, KV heads, k] -> [T, heads, D]."""
    (tokens, heads, width), (_, kv_heads, top_k) = q.shape, blocks.shape
    sizes: Any = {"KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "D": width, "BLOCK": block_size}
    call: Any = functools.partial(
        triton_launch.call, **sizes | {"TOP": top_k, "SCALE": scale * LOG2_E}
    )

    def by_block(
        q: jax.Array, sources: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        stages = 2 if devices.required_gpu().capability in (90, 100) else 1
        config = AttentionTile(64, 128, 4, stages)
        return call(
            attend_blocks,
            (len(sources) // _SLICE,),
            q,
            *cache.arrays,
            sources,
            targets,
            out=block_first.partial_results(q, len(sources)),
            PAGES=len(cache.keys),
            ROWS=config.rows,
            SLICE=_SLICE,
            NONE=block_first.EMPTY,
            **config.launch,
        )

    if query_len(batch, tokens) >= PREFILL_QUERY_LEN:
        return block_first.attend(by_block, q, cache, batch, blocks, _SLICE)
    config, splits = pick_config(tokens * kv_heads, cache.scales is not None)
    keys = math.gcd(config.keys, block_size)
    steps = triton.next_power_of_2(top_k * block_size // keys)
    splits = min(splits, steps)
    parts = call(
        attend_query,
        (tokens * kv_heads, splits),
        q,
        *cache.arrays,
        *batch.arrays,
        blocks,
        out=split_results(q, splits),
        **batch_sizes(batch, tokens),
        P=batch.page_table.shape[1],
        KEYS=keys,
        SPLITS=splits,
        STEPS=steps // splits,
        **config.launch,
    )
    return merge(parts, q)


def backward(
    cotangent: jax.Array, out: jax.Array, q: jax.Array, cache: KVCache, batch: RaggedBatch,
    blocks: jax.Array, block_size: int, scale: float,
) -> tuple[jax.Array, KVCache, RaggedBatch, jax.Array]:  # fmt: skip
    """Dense attention's backward pass, which skips the blocks that a tile has not chosen."""
    gradients = triton_backward.backward(cotangent, out, q, cache, batch, None, scale, None, blocks)
    return *gradients[:3], blocks
