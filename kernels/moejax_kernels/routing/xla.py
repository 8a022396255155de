"""Routing in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.routing import Routing


@functools.partial(jax.jit, static_argnames="routing")
def route(
    logits: jax.Array, bias: jax.Array | None, routing: Routing
) -> tuple[jax.Array, jax.Array]:
    """logits [T, E], bias [E] -> experts [T, k], weights [T, k]."""
    logits = logits.astype(jnp.float32)
    scores = getattr(jax.nn, routing.scoring)(logits)
    biased = scores if bias is None else scores + bias
    # Logits rank as scores do, and stay distinct where scores round to 0 or 1.
    merit = logits if bias is None else biased
    if routing.top_groups < routing.groups:
        grouped = biased.reshape(len(logits), routing.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, routing.group_rank)[0].sum(2), routing.top_groups)
        group = jnp.arange(logits.shape[1]) // grouped.shape[2]
        merit = jnp.where((best[:, :, None] == group).any(1), merit, -jnp.inf)
    _, ids = lax.top_k(merit, routing.top_k)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if routing.renormalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    return ids, weights * routing.scale
