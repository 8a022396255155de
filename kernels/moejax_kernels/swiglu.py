"""The activation between an MLP's two GEMMs."""

import dataclasses
import math

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True, kw_only=True)
class Swiglu:
    """`g * sigmoid(alpha * g) * (u + offset)`, for `g = min(gate, limit)`, `u = clip(up, +-limit)`.

    The defaults are the plain SwiGLU. MiniMax-M3 has alpha 1.702, limit 7 and offset 1.
    """

    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0


def activate(gate: jax.Array, up: jax.Array, swiglu: Swiglu) -> jax.Array:
    """Applies `swiglu` to two float32 arrays of one shape."""
    if swiglu.limit < math.inf:
        gate = jnp.minimum(gate, swiglu.limit)
        up = jnp.maximum(jnp.minimum(up, swiglu.limit), -swiglu.limit)
    up = up + swiglu.offset if swiglu.offset else up
    return gate * jax.nn.sigmoid(swiglu.alpha * gate) * up
