"""Paged attention in plain JAX: tiles of queries, and an online softmax over their pages."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.paging import KVCache, RaggedBatch, read_pages

_KEYS_A_STEP = 128
_MASKED = -1e30  # Finite, so that a row with nothing to see yet gives no NaN.

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Running maximum, sum and weighted values.


@functools.partial(jax.jit, static_argnames="scale")
def attend(q: jax.Array, cache: KVCache, batch: RaggedBatch, scale: float) -> jax.Array:
    """q [T, heads, D] -> [T, heads, D]."""
    rows, heads, width = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    group = heads // kv_heads
    pages_a_step = max(1, _KEYS_A_STEP // page_size)
    keys_a_step = pages_a_step * page_size
    counts = jnp.diff(batch.starts)
    tile = min(max(1, rows // len(counts)), 128)
    ends = jnp.cumsum(-(-counts // tile))
    # float32, because XLA on the CPU converts a whole bfloat16 array to slice or update it.
    queries = jnp.pad(q.astype(jnp.float32), ((0, tile), (0, 0), (0, 0)))
    queries = queries.reshape(rows + tile, kv_heads, group, width)

    def attend_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        sequence = (index >= ends).sum()
        tiles_left = ends[sequence] - index
        first = batch.starts[sequence] + (-(-counts[sequence] // tile) - tiles_left) * tile
        length = batch.lengths[sequence]
        position = length - (batch.starts[sequence + 1] - first) + jnp.arange(tile)
        seen = jnp.minimum(position[-1] + 1, length)
        tile_q = lax.dynamic_slice_in_dim(queries, first, tile).swapaxes(0, 1)
        tile_q = tile_q.reshape(kv_heads, tile * group, width) * scale

        def add_pages(step: jax.Array, state: Softmax) -> Softmax:
            pages = batch.page_table[sequence, step * pages_a_step + jnp.arange(pages_a_step)]
            key = step * keys_a_step + jnp.arange(keys_a_step)
            k, v = (
                read_pages(a, pages).swapaxes(0, 1).reshape(kv_heads, keys_a_step, width)
                for a in (cache.keys, cache.values)
            )
            logits = contract("gqd,gkd->gqk", tile_q, k)
            v = jnp.where(key[:, None] < seen, v, 0)
            visible = key <= position.repeat(group)[:, None]
            return softmax_step(state, logits, visible, lambda p: contract("gqk,gkd->gqd", p, v))

        state = softmax_start(tile_q.shape[:2], width)
        state = lax.fori_loop(0, -(-seen // keys_a_step), add_pages, state)
        result = softmax_finish(state).reshape(kv_heads, tile, group, width).swapaxes(0, 1)
        # A last tile runs over into later sequences' rows, which they then overwrite.
        result = jnp.where((position < length)[:, None, None, None], result, 0)
        return lax.dynamic_update_slice_in_dim(out, result, first, 0)

    out = lax.fori_loop(0, ends[-1], attend_tile, jnp.zeros_like(queries))
    return out[:rows].reshape(q.shape).astype(q.dtype)


def contract(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum in full float32."""
    return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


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
