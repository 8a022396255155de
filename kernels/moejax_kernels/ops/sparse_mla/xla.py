"""Sparse latent attention in plain JAX: each query gathers the latents of its tokens."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.gemm.xla import contract
from moejax_kernels.gradients import gemm_dtype
from moejax_kernels.ops.attention.autodiff import softmax
from moejax_kernels.paging import KVCache, cache_scales, read_pages

_GATHERED = 2**24  # Numbers that are gathered from the latents at once.


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, slots: jax.Array, scale: float
) -> jax.Array:
    """q_latent [T, heads, C], q_rope [T, heads, R], rows of the cache [T, k] -> [T, heads, C]."""
    dtype, (key_scale, latent_scale) = gemm_dtype(q_latent.dtype), cache_scales(cache)

    @jax.checkpoint  # Otherwise a gradient would keep every query's latents.
    def attend_query(row: tuple[jax.Array, ...]) -> jax.Array:
        q_latent, q_rope, slots = row
        # Tied to the query, so that XLA on the CPU does not upcast the whole cache before the loop.
        pages, slots = lax.optimization_barrier(((cache.keys, cache.values), slots))
        k, c = (read_pages(a.reshape(-1, a.shape[3]), slots).astype(jnp.float32) for a in pages)
        k, c = (jnp.where(slots[:, None] >= 0, a, 0) for a in (k, c))
        logits = contract("hd,kd->hk", q_latent, c, dtype) * (scale * latent_scale)
        logits += contract("hd,kd->hk", q_rope, k, dtype) * (scale * key_scale)
        return contract("hk,kd->hd", softmax(logits, slots >= 0), c, dtype) * latent_scale

    at_once = min(max(1, _GATHERED // (slots.shape[1] * q_latent.shape[2])), len(slots))
    rows = q_latent.astype(dtype), q_rope.astype(dtype), slots
    return lax.map(attend_query, rows, batch_size=at_once).astype(q_latent.dtype)
