"""Absorbs the up-projection: its key half multiplies the queries, and its value half the output."""

from collections.abc import Callable

import jax

from moejax_kernels import devices, dispatch
from moejax_kernels.paging import KVCache, RaggedBatch
from moejax_kernels.quantization.formats import GROUP, QuantizedArray, Weight, block_of


def attend_absorbed(
    attend: Callable[..., jax.Array], q_nope: jax.Array, q_rope: jax.Array, up: Weight,
    cache: KVCache, batch: RaggedBatch, scale: float, backend: str = "xla",
) -> jax.Array:  # fmt: skip
    """`latent_heads`, with `attend` in the place of `latent_attention`.

    `backend` is that of the two GEMMs with `up`.
    """
    (tokens, heads, nope), (_, width, rank) = q_nope.shape, up.shape
    choice = dispatch.choose("absorption", backend, size=tokens * _suits_triton(q_nope, up))

    def kernel(name: str, size: int) -> Callable[..., jax.Array]:
        result = jax.ShapeDtypeStruct((tokens, heads, size), q_nope.dtype)
        return dispatch.kernel(choice, __package__, name, result)

    latents = attend(kernel("latent_queries", rank)(q_nope, up), q_rope, cache, batch, scale=scale)
    return kernel("latent_values", width - nope)(latents, up, nope)


def _suits_triton(q_nope: jax.Array, up: Weight) -> bool:
    """Whether each head's keys and its values are one row of blocks of FP8."""
    if not isinstance(up, QuantizedArray) or up.format != "fp8-block":
        return False
    fits = (q_nope.shape[2], up.shape[1], block_of(up)) == (GROUP, 2 * GROUP, (GROUP, GROUP))
    is_whole = q_nope.dtype == "bfloat16" and up.shape[2] % GROUP == 0
    return fits and is_whole and not devices.fp8_obstacle("FP8 weights")
