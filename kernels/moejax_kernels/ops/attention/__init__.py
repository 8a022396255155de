"""Causal grouped-query attention over a paged cache."""

import jax
import jax.numpy as jnp

from moejax_kernels import devices, dispatch
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.ops.attention import autodiff
from moejax_kernels.paging import DECODE_ROWS, KVCache, RaggedBatch, check_batch, query_len
from moejax_kernels.quantization.minifloats import FP8


def paged_attention(
    q: jax.Array,
    cache: KVCache,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Attends from each new token to its own sequence, up to and including itself.

    Prefill, a chunk over a cached prefix and decode are the same call, in any mixture.

    Args:
        q: bfloat16 or float32 [T, heads, D]. Head h reads KV head `h // (heads / KV heads)`.
        cache: holds every token of the batch, the new ones included.
        batch: which rows of `q` and which pages belong to each sequence.
        scale: multiplies the logits; `D ** -0.5` by default.
        window: if given, a token sees only this many, itself included.
        sinks: float32 [heads], one logit per head that joins the softmax unscaled, with no value.
        backend: "auto", "mosaic", "triton" or "xla". Mosaic covers only bfloat16 prefill with
            heads of 64, 128 or 256, on pages of 128; for other calls it means "auto".

    Returns:
        [T, heads, D] in `q`'s dtype, with zeros in padding rows.
    """
    check(q, cache, batch)
    if window is not None:
        check_integer("window", window, 1)
        window = min(int(window), 2**30)  # Positions are int32.
    if sinks is not None and (sinks.shape, sinks.dtype) != (q.shape[1:2], jnp.float32):
        raise ArgumentError(
            f"sinks must be float32 {q.shape[1:2]}; got {sinks.dtype} {sinks.shape}"
        )
    (_, heads, width), page_size, queries = q.shape, cache.keys.shape[2], query_len(batch, len(q))
    obstacle = triton_obstacle(q, page_size, (32, 64, 128, 256)) or cache_obstacle(cache)
    suits_mosaic = queries > DECODE_ROWS and has_mosaic_tile(q, [width], width, page_size)
    size = queries * heads * suits_mosaic
    choice = dispatch.choose("attention", backend, {"triton": obstacle}, size=size)
    backward = cache.scales is None and not triton_obstacle(q, page_size)
    attend = dispatch.kernel(choice, __name__, "attend", q, autodiff.attend, has_backward=backward)
    return attend(q, cache, batch, sinks, resolve_scale(q, scale), window)


def triton_obstacle(
    q: jax.Array, page_size: int, widths: tuple[int, ...] = (32, 64, 128)
) -> str | None:
    """What keeps a Triton kernel for heads of `widths` from taking queries [T, heads, D]."""
    if q.dtype != jnp.bfloat16:
        return f"it takes bfloat16 queries, not {q.dtype}"
    if q.shape[2] not in widths:
        *others, last = map(str, widths)
        return f"the head size is {q.shape[2]}, not {', '.join(others)} or {last}"
    return f"the page size {page_size} is not a multiple of 16" if page_size % 16 else None


def cache_obstacle(cache: KVCache) -> str | None:
    """What keeps this GPU's kernels from reading the cache's dtype."""
    return None if cache.scales is None else devices.fp8_obstacle("an FP8 cache")


def has_mosaic_tile(q: jax.Array, key_widths: list[int], value_width: int, page_size: int) -> bool:
    """Whether the Mosaic prefill kernel takes `q`'s dtype, and keys in parts of `key_widths`."""
    fits = value_width in (64, 128, 256) and sum(key_widths) <= min(value_width + 64, 256)
    is_whole = page_size % 128 == 0 and all(width % 64 == 0 for width in key_widths)
    return q.dtype == jnp.bfloat16 and fits and is_whole


def block_obstacle(q: jax.Array, group: int, page_size: int, block_size: int) -> str | None:
    """What keeps the block-sparse kernels from taking queries of which `group` share each key."""
    if obstacle := triton_obstacle(q, 16):
        return obstacle
    if group not in (1, 2, 4, 8, 16):
        return f"{group} heads share a key, not 1, 2, 4, 8 or 16"
    if block_size != page_size or block_size not in (32, 64, 128):
        return f"blocks ({block_size}) and pages ({page_size}) must both be 32, 64 or 128 tokens"
    return None


def resolve_scale(q: jax.Array, scale: float | None) -> float:
    """The softmax scale. It must be positive, since kernels take maxima before applying it."""
    if scale is not None and not scale > 0:
        raise ArgumentError(f"scale must be positive; got {scale}")
    return q.shape[2] ** -0.5 if scale is None else float(scale)


def check(q: jax.Array, cache: KVCache, batch: RaggedBatch) -> None:
    """Raises unless the queries, the cache and the batch fit one another."""
    shape = cache.keys.shape
    fits = q.ndim == 3 and len(shape) == 4 and cache.values.shape == shape and q.size > 0
    if not fits or q.shape[2] != shape[3] or q.shape[1] % shape[1]:
        raise ArgumentError(
            "attention takes q [T, heads, D] and keys and values [pages, KV heads, page size, D], "
            f"with heads a multiple of KV heads; got {q.shape}, {shape} and {cache.values.shape}"
        )
    check_cache(q, cache, batch)


def check_cache(q: jax.Array, cache: KVCache, batch: RaggedBatch) -> None:
    """The part of `check` that does not depend on the heads' shapes."""
    if (cache.dtype == FP8) != (cache.scales is not None):
        raise ArgumentError("a cache has scales if it is FP8, and only then")
    if cache.dtype not in (q.dtype, FP8):
        raise ArgumentError(f"the cache is {cache.dtype}, but the queries are {q.dtype}")
    check_batch(batch)
