"""Latent attention (MLA) in its absorbed form, in which all heads read the cached latents."""

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops import attention
from moejax_kernels.ops.mla.xla import attend_autodiff
from moejax_kernels.paging import KVCache, RaggedBatch


def latent_attention(
    q_latent: jax.Array,
    q_rope: jax.Array,
    cache: KVCache,
    batch: RaggedBatch,
    *,
    scale: float,
    backend: str = "auto",
) -> jax.Array:
    """Causal attention whose logit is `q_latent . latent + q_rope . key` and value is the latent.

    Args:
        q_latent: bfloat16 or float32 [T, heads, C], the queries times the keys' up-projection.
        q_rope: [T, heads, R], their rotated part.
        cache: its keys are the rotated ones, [pages, 1, page size, R], and its values are the
            latents, [pages, 1, page size, C]. It holds the batch's new tokens too.
        batch: which rows of the queries and which pages belong to each sequence.
        scale: multiplies the logits.
        backend: "auto", "mosaic", "triton" or "xla". Mosaic covers only a multiple of 64 heads
            over a bfloat16 cache; for other calls it means "auto".

    Returns:
        [T, heads, C] in the queries' dtype, with zeros in padding rows.
    """
    check(q_latent, q_rope, cache, batch)
    obstacle, size = triton_obstacle(q_latent, cache), mosaic_heads(q_latent, cache)
    choice = dispatch.choose("latent attention", backend, {"triton": obstacle}, size=size)
    attend = dispatch.kernel(choice, __name__, "attend", q_latent, attend_autodiff)
    return attend(q_latent, q_rope, cache, batch, attention.resolve_scale(q_latent, scale))


def check(q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, batch: RaggedBatch) -> None:
    """Raises unless the queries, the cache and the batch fit one another."""
    arrays = (q_latent, q_rope, cache.keys, cache.values)
    fits = [a.ndim for a in arrays] == [3, 3, 4, 4] and q_latent.size > 0
    if fits:
        pages = (len(cache.keys), 1, cache.keys.shape[2])
        fits = (q_latent.shape[:2], q_latent.dtype) == (q_rope.shape[:2], q_rope.dtype)
        fits &= cache.keys.shape == (*pages, q_rope.shape[2])
        fits &= cache.values.shape == (*pages, q_latent.shape[2])
    if not fits:
        raise ArgumentError(
            "latent attention takes queries [T, heads, C] and [T, heads, R] of one dtype, keys "
            "[pages, 1, page size, R] and values [pages, 1, page size, C]; got "
            + ", ".join(f"{a.dtype} {a.shape}" for a in arrays)
        )
    attention.check_cache(q_latent, cache, batch)


def mosaic_heads(q_latent: jax.Array, cache: KVCache) -> int:
    """The number of heads if the Mosaic kernel covers this call, or else 0."""
    _, heads, width = q_latent.shape
    is_whole = all(size % 64 == 0 for size in (heads, width // 2, *cache.keys.shape[2:]))
    return heads * (is_whole and cache.scales is None and not triton_obstacle(q_latent, cache))


def triton_obstacle(q: jax.Array, cache: KVCache) -> str | None:
    """What keeps the Triton kernel from taking queries of `q`'s dtype over this cache."""
    (page_size, rope), latent = cache.keys.shape[2:], cache.values.shape[3]
    if q.dtype != jnp.bfloat16:
        return f"it takes bfloat16 queries, not {q.dtype}"
    if latent not in (64, 128, 256, 512) or rope not in (16, 32, 64):
        return f"the sizes {latent} and {rope} are not powers of two, 64 to 512 and 16 to 64"
    if obstacle := attention.cache_obstacle(cache):
        return obstacle
    return f"the page size {page_size} is not a multiple of 16" if page_size % 16 else None
