"""Sampling on the device. The settings are arrays, so changing them compiles nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Sampling(NamedTuple):
    """Each row's settings.

    Attributes:
        temperature: float32 [B]; 0 is greedy.
        top_k: int32 [B]; the vocabulary's size keeps all.
        top_p: float32 [B]; 1 keeps all.
        stream: uint32 [B, 4]: the seed's two halves, the request's index and its sample index.
    """

    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    stream: jax.Array


def sample(logits: jax.Array, sampling: Sampling, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Picks a token for each row of `logits` [B, V], as draw number `draws` [B] of its stream.

    Returns the tokens [B] and their log-probabilities before temperature and truncation [B].
    """
    best = logits.argmax(1).astype(jnp.int32)
    random = sampling.temperature > 0
    truncated = random & ((sampling.top_k < logits.shape[1]) | (sampling.top_p < 1))

    def draw(truncate: bool) -> jax.Array:
        scaled = logits - logits.max(1, keepdims=True)
        scaled /= jnp.where(random, sampling.temperature, 1)[:, None]
        if truncate:
            scaled = jnp.where(scaled >= _threshold(scaled, sampling), scaled, -jnp.inf)
        drawn = jax.vmap(jax.random.categorical)(jax.vmap(_key)(sampling.stream, draws), scaled)
        return jnp.where(random, drawn.astype(jnp.int32), best)

    # Only the work that some row needs is done.
    needs = random.any().astype(jnp.int32) + truncated.any()
    tokens = lax.switch(needs, [lambda: best, lambda: draw(False), lambda: draw(True)])
    return tokens, logprobs_of(tokens, logits)


def logprobs_of(tokens: jax.Array, logits: jax.Array) -> jax.Array:
    """The log-probabilities [B] of `tokens` [B] under `logits` [B, V]."""
    return jnp.take_along_axis(logits, tokens[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)


def _key(stream: jax.Array, draw: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
    for number in (stream[2], stream[3], draw):
        key = jax.random.fold_in(key, number)
    return key


def _threshold(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """The least logit [B, 1] that top-k, and then top-p over what is left, keep."""
    ranked = -jnp.sort(-logits, axis=1, stable=False)
    rank = jnp.arange(logits.shape[1])
    kept = rank < sampling.top_k[:, None]
    p = jax.nn.softmax(ranked, axis=1, where=kept)
    top_p = sampling.top_p[:, None]
    kept &= (jnp.cumsum(p, axis=1) - p < top_p) | (top_p >= 1) | (rank == 0)
    return jnp.where(kept, ranked, jnp.inf).min(1, keepdims=True)
