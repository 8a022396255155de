"""Latent prefill on expanded keys and values, with the Mosaic attention kernel.

For DeepSeek's sizes, a query and a key take 640 operations for each head, where the absorbed form
takes 2,176. Expanded keys are far larger than latents, so the batch's pages are expanded in rounds,
whose results are merged by their log-sum-exps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from moejax_kernels.mosaic_parts import Ref
from moejax_kernels.ops import mla
from moejax_kernels.ops.attention.mosaic import attend_pages
from moejax_kernels.ops.attention.mosaic_kernel import Operands, Problem
from moejax_kernels.ops.attention.mosaic_tiles import Keys
from moejax_kernels.ops.mla_heads.absorbed import attend_absorbed
from moejax_kernels.paging import CHUNK, KVCache, RaggedBatch, read_pages

MIN_ROUND = 2048  # Keys. In a shorter round, launching and merging would take most of the time.
# Expanding and merging cost as much for each key as absorbing costs for this many of its queries.
BREAK_EVEN = 128


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_nope: jax.Array, q_rope: jax.Array, up: jax.Array, cache: KVCache, batch: RaggedBatch,
    scale: float,
) -> jax.Array:  # fmt: skip
    """q_nope [T, heads, N], q_rope [T, heads, R], up [heads, N + V, C] -> [T, heads, V]."""
    arrays = q_nope, q_rope, up, cache, batch
    page_size, new = cache.keys.shape[2], jnp.diff(batch.starts)
    # A round holds a chunk's own keys, and the partly filled pages of a few more sequences.
    size = pl.cdiv(min(max(len(q_nope), MIN_ROUND), CHUNK), page_size) + min(len(new) - 1, 16)
    size = min(size, batch.page_table.size)
    pages = jnp.where(new > 0, pl.cdiv(batch.lengths, page_size), 0)
    rounds = pl.cdiv(pages.sum(), size)
    one_round = functools.partial(_attend_round, *arrays, pages, size=size, scale=scale)

    def add_round(number: jax.Array, state: list[jax.Array]) -> list[jax.Array]:
        (out, log_sum), (part, log_part) = state, one_round(number)
        share = jax.nn.sigmoid((log_part - log_sum) * jnp.log(2))[..., None]
        return [out + share * (part - out), jnp.logaddexp2(log_sum, log_part)]

    def all_rounds() -> jax.Array:
        shape = (*q_nope.shape[:2], up.shape[1] - q_nope.shape[2])
        nothing = [jnp.zeros(shape, jnp.float32), jnp.full(shape[:2], -jnp.inf, jnp.float32)]
        return lax.fori_loop(0, rounds, add_round, nothing)[0].astype(q_nope.dtype)

    def absorbed() -> jax.Array:
        return attend_absorbed(mla.latent_attention, *arrays, scale)

    pairs = (new.astype(jnp.float32) * batch.lengths).sum()
    has_few_queries = pairs < BREAK_EVEN * page_size * pages.sum(dtype=jnp.float32)
    way = jnp.where(rounds <= 1, 0, 1 + has_few_queries)
    return lax.switch(way, [lambda: one_round(jnp.int32(0))[0], all_rounds, absorbed])


@functools.partial(jax.jit, static_argnames=("size", "scale"))
def _attend_round(
    q_nope: jax.Array, q_rope: jax.Array, up: jax.Array, cache: KVCache, batch: RaggedBatch,
    pages: jax.Array, number: jax.Array, size: int, scale: float,
) -> list[jax.Array]:  # fmt: skip
    """Attends to `size` of the batch's pages, laid end to end. Each sequence has `pages` [B].

    Returns the output [T, heads, V] and the log2 of each softmax's sum [T, heads].
    """
    nope, width, page_size = q_nope.shape[2], up.shape[1], cache.keys.shape[2]
    first = jnp.cumsum(pages) - pages - number * size  # Each sequence's, from the round's start.
    index = jnp.arange(size)
    sequence = (index[:, None] >= first[1:]).sum(1)
    chosen = batch.page_table.at[sequence, index - first[sequence]].get(mode="clip")
    latents, keys = (
        read_pages(a, chosen)[:, 0].astype(q_nope.dtype) for a in (cache.values, cache.keys)
    )
    scales = None
    if cache.scales is not None:  # The kernel has one scale for both parts of a key.
        keys = (keys * (cache.scales[0] / cache.scales[1])).astype(keys.dtype)
        scales = cache.scales[1].repeat(2)
    expanded = latents @ up.reshape(-1, up.shape[2]).astype(latents.dtype).T

    def read(pages: Any, page: jax.Array, slots: Any, head: jax.Array) -> tuple[list[Ref], Ref]:
        own = pages[0].at[page, slots, pl.ds(head * width, nope)]
        values = pages[0].at[page, slots, pl.ds(head * width + nope, width - nope)]
        return [own, pages[1].at[page, slots]], values

    problem = Problem(read, latents.dtype, 1, width - nope, page_size, scale, log_sums=True)
    operands = Operands([q_nope, q_rope], (expanded, keys), index, scales)
    in_round = Keys(table=first, low=-first * page_size, high=(size - first) * page_size)
    return attend_pages(problem, operands, batch, in_round)
