"""Sparse prefill, block by block: what the Triton and the Mosaic kernel share.

A query and its 16 heads are too few rows for a tensor core, and would read 64 KB of cache for each
block. So the (query, KV head, block) items are sorted by page, a kernel runs a page past all the
queries that chose it, and each query's partial results are merged by their log-sum-exps.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax

from moejax_kernels import triton_launch
from moejax_kernels.ops.attention.triton_parts import MASKED
from moejax_kernels.paging import KVCache, RaggedBatch, in_chunks, locate

EMPTY = 2**31 - 1  # The source of an item that is no work. It sorts last.
BAND = 4096  # Tokens whose items are sorted together. With more, their queries would leave L2.

# (q [T * KV heads, group, D], sources [N], targets [N]) -> each item's outputs [N * group, D] and
# the log2 of their sums [N * group].
# A source counts through [bands, KV heads, pages, block size] to the page's last filled slot. A
# target counts through [T, KV heads, k, block size] to the last slot that the item's query sees.
Kernel = Callable[[jax.Array, jax.Array, jax.Array], Sequence[jax.Array]]


@triton.jit
def merge_items(
    parts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    NONE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """A program merges the items of one (token, KV head)."""
    first = tl.program_id(0).to(tl.int64) * TOP
    head, channel = tl.arange(0, GROUP)[:, None], tl.arange(0, D)[None, :]
    top = tl.full((GROUP, 1), MASKED, tl.float32)
    total = tl.zeros((GROUP, 1), tl.float32)
    out = tl.zeros((GROUP, D), tl.float32)
    for item in tl.range(first, first + TOP, loop_unroll_factor=4):
        live = head < tl.where(tl.load(sources_ptr + item) != NONE, GROUP, 0)
        log_weight = tl.load(weights_ptr + item * GROUP + head, live, -float("inf"))
        part = tl.load(parts_ptr + (item * GROUP + head) * D + channel, live, 0.0)
        new_top = tl.maximum(top, log_weight)
        decay, weight = tl.exp2(top - new_top), tl.exp2(log_weight - new_top)
        top, total, out = new_top, total * decay + weight, out * decay + part * weight
    if INTERLEAVED:
        out = out.reshape(GROUP, D // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(GROUP, D)
    row = tl.program_id(0).to(tl.int64) * GROUP + head
    tl.store(out_ptr + row * D + channel, out / tl.where(total == 0, 1.0, total))


def attend(
    kernel: Kernel, q: jax.Array, cache: KVCache, batch: RaggedBatch, blocks: jax.Array,
    slice_size: int, interleaved: bool = False,
) -> jax.Array:  # fmt: skip
    """q [T, heads, D], blocks [T, KV heads, k] -> [T, heads, D].

    The kernel takes the items in equal slices, which balances the load of popular blocks. It may
    write its outputs' columns `interleaved`, as `scatter_rows` does.
    """
    pages, kv_heads, size, width = cache.keys.shape

    def attend_chunk(batch: RaggedBatch, q: jax.Array, blocks: jax.Array) -> jax.Array:
        sequence, position = (a[:, None, None] for a in locate(batch, len(q)))
        live = (blocks >= 0) & (blocks <= position // size)
        band = jnp.arange(len(q))[:, None, None] // BAND
        page = (band * kv_heads + jnp.arange(kv_heads)[:, None]) * pages
        page += batch.page_table[sequence, blocks]
        filled = jnp.minimum(batch.lengths[sequence] - 1 - blocks * size, size - 1)
        sources = jnp.where(live, page * size + filled, EMPTY).ravel()
        seen = jnp.clip(position - blocks * size, 0, size - 1).ravel()
        spare = (0, -blocks.size % slice_size)
        items = (
            jnp.pad(sources, spare, constant_values=EMPTY),
            jnp.pad(jnp.arange(blocks.size) * size + seen, spare),
        )
        groups = q.reshape(len(q) * kv_heads, -1, width)
        return triton_launch.call(
            merge_items,
            (len(groups),),
            *kernel(groups, *lax.sort(items, num_keys=1)),
            sources,
            out=jax.ShapeDtypeStruct(q.shape, q.dtype),
            TOP=blocks.shape[2],
            GROUP=groups.shape[1],
            D=width,
            NONE=EMPTY,
            INTERLEAVED=interleaved,
        )

    return in_chunks(attend_chunk, batch, q, blocks)


def partial_results(q: jax.Array, items: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The shapes of what a kernel returns, for queries [T * KV heads, group, D]."""
    shape = (items * q.shape[1], q.shape[2])
    return jax.ShapeDtypeStruct(shape, q.dtype), jax.ShapeDtypeStruct(shape[:1], jnp.float32)
