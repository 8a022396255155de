"""The causal convolution in plain JAX."""

import jax
import jax.numpy as jnp

from moejax_kernels.ops.causal_conv import Arrays
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.paging import RaggedBatch, locate
from moejax_kernels.states import Spans


@jax.jit
def convolve(
    inputs: tuple[ColumnSlice, ...], weights: Arrays, recent: Arrays, batch: RaggedBatch
) -> tuple[Arrays, Arrays]:
    parts = zip(inputs, weights, recent, strict=True)
    results = (_convolve(x.take(), weight, before, batch) for x, weight, before in parts)
    outputs, recent = zip(*results, strict=True)
    return outputs, recent


def _convolve(
    x: jax.Array, weight: jax.Array, recent: jax.Array, batch: RaggedBatch
) -> tuple[jax.Array, jax.Array]:
    """x [T, C], weight [C, W] and recent [slots, W - 1, C] -> [T, C] and the new `recent`."""
    spans, kept = Spans.of(batch), recent.shape[1]

    def input_at(sequence: jax.Array, row: jax.Array) -> jax.Array:
        """A sequence's input at a row of `x`. Before its first row come its recent inputs."""
        offset = row - spans.begin[sequence]
        earlier = recent.at[sequence, offset + kept].get(mode="clip")
        earlier = jnp.where(spans.resumes[sequence, None], earlier, 0)
        return jnp.where(offset[..., None] >= 0, x.at[row].get(mode="clip"), earlier)

    (sequence, position), rows = locate(batch, len(x)), jnp.arange(len(x))
    window = input_at(sequence[:, None], rows[:, None] + jnp.arange(-kept, 1))
    window = jnp.where(position[:, None, None] >= 0, window, 0).astype(jnp.float32)
    out = jax.nn.silu((window * weight.T.astype(jnp.float32)).sum(1))

    slots = jnp.arange(len(spans.end))
    last = input_at(slots[:, None], spans.end[:, None] + jnp.arange(-kept, 0))
    last = jnp.where((spans.begin < spans.end)[:, None, None], last, recent[: len(slots)])
    return out.astype(x.dtype), recent.at[: len(slots)].set(last)
