"""Token selection in plain JAX, for any sizes."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.gemm.xla import contract
from moejax_kernels.gradients import gemm_dtype
from moejax_kernels.ops.attention import autodiff
from moejax_kernels.ops.attention.xla import KEYS_PER_STEP, each_tile
from moejax_kernels.paging import RaggedBatch, read_tokens


def _pack(q: jax.Array, weights: jax.Array) -> jax.Array:
    """Joins each token's queries and weights into one float32 row [T, 1, heads * (D + 1)]."""
    return jnp.concatenate([q, weights[..., None]], 2).reshape(len(q), 1, -1)


def _score(packed: jax.Array, keys: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Rows from `_pack` and keys [K, D] -> [T, 1, K]."""
    heads = packed.reshape(len(packed), -1, keys.shape[1] + 1)
    logits = contract("thd,kd->thk", heads[..., :-1], keys, gemm_dtype(dtype))
    return (heads[..., -1:] * jax.nn.relu(logits)).sum(1, keepdims=True)


@jax.jit
def token_scores(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch
) -> jax.Array:
    """q [T, heads, D], weights [T, heads] -> [T, K], with any value after a query's position."""
    width = batch.page_table.shape[1] * keys.shape[2]

    def score_tile(
        packed: jax.Array, sequence: jax.Array, position: jax.Array, seen: jax.Array
    ) -> jax.Array:
        def add_keys(step: jax.Array, scores: jax.Array) -> jax.Array:
            key = step * KEYS_PER_STEP + jnp.arange(KEYS_PER_STEP)
            new = _score(packed, read_tokens(keys, batch, sequence, 0, key), q.dtype)
            return lax.dynamic_update_slice_in_dim(scores, new, step * KEYS_PER_STEP, 2)

        empty = jnp.zeros((len(packed), 1, width + -width % KEYS_PER_STEP), jnp.float32)
        return lax.fori_loop(0, -(-seen // KEYS_PER_STEP), add_keys, empty)[..., :width]

    return each_tile(score_tile, _pack(q, weights), batch, width)[:, 0]


def token_scores_autodiff(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch
) -> jax.Array:
    """`token_scores` for JAX to differentiate, as a loss on the indexer does."""

    def score_tile(packed: jax.Array, sequence: jax.Array, position: jax.Array) -> jax.Array:
        visible = autodiff.visible_keys(keys, batch, position)
        return _score(packed, autodiff.read_sequence(keys, batch, sequence, visible)[0], q.dtype)

    return autodiff.map_tiles(score_tile, _pack(q, weights), batch)[:, 0]


@functools.partial(jax.jit, static_argnames="top_k")
def top_tokens(scores: jax.Array, positions: jax.Array, top_k: int) -> jax.Array:
    """scores [T, K], each query's position [T] -> [T, top_k]."""
    none = scores.shape[1]
    # `top_k` would rank -0 below 0, and NaN by its sign.
    scores = jnp.where(scores == 0, 0, jnp.where(jnp.isnan(scores), jnp.inf, scores))
    scores = jnp.where(jnp.arange(none) <= positions[:, None], scores, -jnp.inf)
    values, best = lax.top_k(scores, min(top_k, none))
    best = jnp.sort(jnp.where(values == -jnp.inf, none, best))
    spare = (0, 0), (0, top_k - best.shape[1])
    return jnp.pad(jnp.where(best == none, -1, best), spare, constant_values=-1)
