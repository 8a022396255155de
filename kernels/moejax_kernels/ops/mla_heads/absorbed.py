"""Absorbs the up-projection: its key half multiplies the queries, and its value half the output."""

from collections.abc import Callable

import jax

from moejax_kernels.gemm.xla import contract
from moejax_kernels.gradients import gemm_dtype
from moejax_kernels.paging import KVCache, RaggedBatch


def latent_queries(q_nope: jax.Array, up: jax.Array) -> jax.Array:
    """q_nope [..., heads, N], up [heads, N + V, C] -> [..., heads, C]."""
    dtype = gemm_dtype(q_nope.dtype)  # XLA on the CPU has no bfloat16 matmul in this layout.
    keys_up = up[:, : q_nope.shape[-1]]
    return contract("...hd,hdc->...hc", q_nope, keys_up, dtype).astype(q_nope.dtype)


def attend_absorbed(
    attend: Callable[..., jax.Array], q_nope: jax.Array, q_rope: jax.Array, up: jax.Array,
    cache: KVCache, batch: RaggedBatch, scale: float,
) -> jax.Array:  # fmt: skip
    """`latent_heads`, with `attend` in the place of `latent_attention`."""
    latents = attend(latent_queries(q_nope, up), q_rope, cache, batch, scale=scale)
    values_up, dtype = up[:, q_nope.shape[2] :], gemm_dtype(q_nope.dtype)
    return contract("thc,hdc->thd", latents, values_up, dtype).astype(q_nope.dtype)
