"""Paged attention in plain JAX: tiles of queries, and an online softmax over their pages."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels import paging
from moejax_kernels.gemm.xla import contract
from moejax_kernels.paging import KVCache, RaggedBatch, cache_scales, query_len, read_tokens

KEYS_PER_STEP = 128
_MASKED = -1e30  # Finite, so that a row with nothing to see yet gives no NaN.

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, sum and weighted values.


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def attend(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, sinks: jax.Array | None, scale: float,
    window: int | None,
) -> jax.Array:  # fmt: skip
    """q [T, heads, D], sinks [heads] -> [T, heads, D]."""
    (_, heads, width), dtype = q.shape, q.dtype
    kv_heads, (key_scale, value_scale) = cache.keys.shape[1], cache_scales(cache)

    def attend_tile(
        q: jax.Array, sequence: jax.Array, position: jax.Array, seen: jax.Array
    ) -> jax.Array:
        grouped = q.reshape(len(q), kv_heads, -1, width).swapaxes(0, 1)
        q = grouped.reshape(kv_heads, -1, width)
        oldest = jnp.maximum(position[0] + 1 - window, 0) if window else 0

        def add_keys(step: jax.Array, state: Softmax) -> Softmax:
            key = step * KEYS_PER_STEP + jnp.arange(KEYS_PER_STEP)
            head = jnp.arange(kv_heads)[:, None]
            k, v = (read_tokens(a, batch, sequence, head, key) for a in (cache.keys, cache.values))
            v = jnp.where(((key >= oldest) & (key < seen))[:, None], v, 0)
            age = position.repeat(heads // kv_heads)[:, None] - key
            visible = (age >= 0) & (age < window) if window else age >= 0
            logits = contract("gqd,gkd->gqk", q, k, dtype) * (scale * key_scale)
            return softmax_step(
                state, logits, visible, lambda p: contract("gqk,gkd->gqd", p, v, dtype)
            )

        top, total, out = softmax_start(q.shape[:2], width)
        if sinks is not None:
            each_row = jnp.tile(sinks.reshape(kv_heads, -1, 1), (1, len(position), 1))
            top, total = jnp.maximum(top, each_row), total + 1
        steps = oldest // KEYS_PER_STEP, -(-seen // KEYS_PER_STEP)
        state = lax.fori_loop(*steps, add_keys, (top, total, out))
        out = softmax_finish(state) * value_scale
        return out.reshape(grouped.shape).swapaxes(0, 1).reshape(-1, heads, width)

    return each_tile(attend_tile, q, batch, width).astype(q.dtype)


def each_tile(
    function: Callable[..., jax.Array], q: jax.Array, batch: RaggedBatch, width: int
) -> jax.Array:
    """Maps over tiles of `q` [T, heads, D] within one sequence -> float32 [T, heads, width].

    `function` gets a tile's queries, its sequence, its positions, and how many keys it sees.
    Padding rows give zeros.
    """
    rows = len(q)
    tile = min(query_len(batch, rows), 128)
    tiles, used = paging.split_into_tiles(batch, rows, tile)
    # float32, because XLA on the CPU converts a whole bfloat16 array to slice or update it.
    queries = jnp.pad(q.astype(jnp.float32), ((0, tile), (0, 0), (0, 0)))

    def run(index: jax.Array, out: jax.Array) -> jax.Array:
        sequence, first, start, seen = tiles[:, index]
        position = start + jnp.arange(tile)
        result = function(lax.dynamic_slice_in_dim(queries, first, tile), sequence, position, seen)
        # A last tile runs over into later sequences' rows, which they then overwrite.
        result = jnp.where((position < seen)[:, None, None], result, 0)
        return lax.dynamic_update_slice_in_dim(out, result, first, 0)

    empty = jnp.zeros((*queries.shape[:2], width), jnp.float32)
    return lax.fori_loop(0, used, run, empty)[:rows]


def softmax_start(shape: tuple[int, ...], width: int) -> Softmax:
    """The state of a softmax for each of `shape` queries, before any key."""
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    return zeros((*shape, 1)) + _MASKED, zeros((*shape, 1)), zeros((*shape, width))


def softmax_step(
    state: Softmax, logits: jax.Array, visible: jax.Array, weigh: Callable[[jax.Array], jax.Array]
) -> Softmax:
    """Adds the `visible` of `logits` [..., keys]; `weigh` sums their values by probability."""
    top, total, values = state
    logits = jnp.where(visible, logits, -jnp.inf)
    new_top = jnp.maximum(top, logits.max(-1, keepdims=True))
    p, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
    return new_top, total * decay + p.sum(-1, keepdims=True), values * decay + weigh(p)


def softmax_finish(state: Softmax) -> jax.Array:
    """The attention output [..., D]; zeros for a query that saw nothing."""
    _, total, values = state
    return values / jnp.where(total == 0, 1, total)
