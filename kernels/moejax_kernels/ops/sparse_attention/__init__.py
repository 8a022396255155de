"""Attention over chosen blocks of a paged cache."""

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.ops import attention
from moejax_kernels.paging import KVCache, RaggedBatch, query_len


def sparse_attention(
    q: jax.Array,
    cache: KVCache,
    batch: RaggedBatch,
    blocks: jax.Array,
    *,
    block_size: int = 128,
    scale: float | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`paged_attention` in which each query sees only the blocks chosen for its KV head.

    Args:
        q, cache, batch, scale: as for `paged_attention`.
        blocks: int32 [T, KV heads, k], in any order and with no repeats. An entry that is negative
            or after the query's own block is empty.
        block_size: the number of tokens in a block. Blocks start at the sequence's first token.
        backend: "auto", "mosaic", "triton" or "xla".

    Returns:
        [T, heads, D] in `q`'s dtype, with zeros in padding rows and where no block is chosen.
    """
    attention.check(q, cache, batch)
    check_integer("block_size", block_size, 1)
    wanted = (len(q), cache.keys.shape[1])
    if blocks.shape[:-1] != wanted or blocks.dtype != jnp.int32 or not blocks.size:
        raise ArgumentError(
            f"blocks must be int32 [{wanted[0]}, {wanted[1]}, k]; got {blocks.dtype} {blocks.shape}"
        )
    obstacles, size = _obstacles(q, cache, block_size), query_len(batch, len(q))
    choice = dispatch.choose("sparse attention", backend, obstacles, size=size)
    attend = dispatch.kernel(choice, __name__, "attend", q, has_backward=cache.scales is None)
    return attend(q, cache, batch, blocks, block_size, attention.resolve_scale(q, scale))


def _obstacles(q: jax.Array, cache: KVCache, block_size: int) -> dispatch.Obstacles:
    (_, heads, width), (_, kv_heads, page_size, _) = q.shape, cache.keys.shape
    triton = mosaic = attention.block_obstacle(q, heads // kv_heads, page_size, block_size)
    if (width, block_size) != (128, 128):
        mosaic = "it takes heads of size 128, and blocks of 128"
    return {"triton": triton or attention.cache_obstacle(cache), "mosaic": mosaic}
