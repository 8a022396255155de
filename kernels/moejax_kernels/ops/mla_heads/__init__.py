"""Latent attention from the queries' heads to the output's, with the up-projection in it."""

import functools

import jax

from moejax_kernels import dispatch
from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.ops import attention, mla
from moejax_kernels.ops.mla.xla import attend_autodiff
from moejax_kernels.ops.mla_heads.absorbed import attend_absorbed
from moejax_kernels.paging import KVCache, RaggedBatch, query_len
from moejax_kernels.quantization.formats import Weight


def latent_heads(
    q_nope: jax.Array, q_rope: jax.Array, up: Weight, cache: KVCache, batch: RaggedBatch, *,
    scale: float, backend: str = "auto",
) -> jax.Array:  # fmt: skip
    """Causal attention over the keys and values that the cached latents stand for.

    Args:
        q_nope, q_rope: the queries' channels that are not rotated [T, heads, N], and those that are
            [T, heads, R].
        up: [heads, N + V, C], which makes each head's keys and then its values from a latent. It
            may be quantized.
        cache, batch, scale, backend: as for `latent_attention`.

    Returns:
        [T, heads, V] in the queries' dtype, with zeros in padding rows.
    """
    tokens, heads, nope = q_nope.shape
    size, widths = query_len(batch, tokens), ([nope, q_rope.shape[2]], up.shape[1] - nope)
    has_tile = attention.has_mosaic_tile(q_nope, *widths, cache.keys.shape[2])
    # Mosaic's version also holds the absorbed form, for chunks of few queries over long sequences.
    if size >= dispatch.PREFILL_QUERY_LEN and has_tile and not mla.triton_obstacle(q_nope, cache):
        choice = dispatch.choose("latent prefill", backend, size=size)
        if choice.backend == "mosaic":
            out = jax.ShapeDtypeStruct((tokens, heads, widths[1]), q_nope.dtype)
            autodiff = functools.partial(attend_absorbed, attend_autodiff)
            expanding = dispatch.kernel(choice, __name__, "attend", out, autodiff)
            return expanding(q_nope, q_rope, as_dense(up), cache, batch, scale=scale)
    attend = functools.partial(mla.latent_attention, backend=backend)
    return attend_absorbed(attend, q_nope, q_rope, up, cache, batch, scale, backend)
