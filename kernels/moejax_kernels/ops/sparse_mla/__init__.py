"""Latent attention, in its absorbed form, over chosen tokens of a paged cache."""

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops import attention, mla
from moejax_kernels.paging import KVCache, RaggedBatch, locate


def sparse_latent_attention(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, batch: RaggedBatch, tokens: jax.Array,
    *, scale: float, backend: str = "auto",
) -> jax.Array:  # fmt: skip
    """`latent_attention` in which all the heads of a query see only the tokens chosen for it.

    Args:
        q_latent, q_rope, cache, batch, scale: as for `latent_attention`.
        tokens: int32 [T, k], positions in any order and with no repeats. An entry that is negative
            or after the query's own position is empty.
        backend: "auto", "mosaic", "triton" or "xla". Mosaic covers the calls that it does in
            `latent_attention`; for others it means "auto".

    Returns:
        [T, heads, C] in the queries' dtype, with zeros in padding rows and where none is chosen.
    """
    mla.check(q_latent, q_rope, cache, batch)
    if tokens.shape[:-1] != q_latent.shape[:1] or tokens.dtype != jnp.int32 or not tokens.size:
        raise ArgumentError(
            f"tokens must be int32 [{len(q_latent)}, k]; got {tokens.dtype} {tokens.shape}"
        )
    obstacle, size = mla.triton_obstacle(q_latent, cache), mla.mosaic_heads(q_latent, cache)
    choice = dispatch.choose("sparse latent attention", backend, {"triton": obstacle}, size=size)
    attend = dispatch.kernel(choice, __name__, "attend", q_latent)
    slots = _slots(tokens, batch, cache.keys.shape[2])
    return attend(q_latent, q_rope, cache, slots, attention.resolve_scale(q_latent, scale))


def slots_in_use(slots: jax.Array) -> jax.Array:
    """How many of each query's slots [T, k] come before the empty ones at the end: int32 [T]."""
    return jnp.where(slots >= 0, jnp.arange(1, slots.shape[1] + 1, dtype=jnp.int32), 0).max(1)


def _slots(tokens: jax.Array, batch: RaggedBatch, page_size: int) -> jax.Array:
    """Each token's row [T, k] in the cache with its pages laid end to end, or -1 if it is empty."""
    sequence, position = (array[:, None] for array in locate(batch, len(tokens)))
    page = batch.page_table.at[sequence, tokens // page_size].get(mode="clip")
    is_visible = (tokens >= 0) & (tokens <= position)
    return jnp.where(is_visible, page * page_size + tokens % page_size, -1)
