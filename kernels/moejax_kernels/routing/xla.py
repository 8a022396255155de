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
    scores = jax.nn.softmax(logits) if routing.scoring == "softmax" else jax.nn.sigmoid(logits)
    # Logits rank as scores do, and stay distinct where scores round to 0 or 1.
    _, ids = lax.top_k(logits if bias is None else scores + bias, routing.top_k)
    weights = jnp.take_along_axis(scores, ids, axis=1)
    if routing.renormalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    return ids, weights * routing.scale
