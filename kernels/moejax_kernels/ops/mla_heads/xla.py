"""The two GEMMs of the absorbed form, in plain JAX."""

import jax

from moejax_kernels.gemm.xla import as_dense, contract
from moejax_kernels.gradients import gemm_dtype
from moejax_kernels.quantization.formats import Weight


def latent_queries(q_nope: jax.Array, up: Weight) -> jax.Array:
    """q_nope [..., heads, N], up [heads, N + V, C] -> [..., heads, C]."""
    dtype = gemm_dtype(q_nope.dtype)  # XLA on the CPU has no bfloat16 matmul in this layout.
    keys_up = as_dense(up)[:, : q_nope.shape[-1]]
    return contract("...hd,hdc->...hc", q_nope, keys_up, dtype).astype(q_nope.dtype)


def latent_values(latents: jax.Array, up: Weight, nope: int) -> jax.Array:
    """latents [T, heads, C], up [heads, nope + V, C] -> [T, heads, V]."""
    values_up, dtype = as_dense(up)[:, nope:], gemm_dtype(latents.dtype)
    return contract("thc,hdc->thd", latents, values_up, dtype).astype(latents.dtype)
