"""Sparse latent attention in Pallas Mosaic GPU: the dense kernel, with a producer that gathers.

Triton gives both of its warpgroups all the logits of 64 heads, so its tensor cores do half as much
again as they must. Here one warpgroup makes them and hands the softmax's terms to the other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import mosaic_gather
from moejax_kernels.mosaic_parts import Ref
from moejax_kernels.ops.mla.mosaic import HEADS, KEYS, Block, launch
from moejax_kernels.ops.sparse_mla import slots_in_use
from moejax_kernels.paging import KVCache


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, slots: jax.Array, scale: float
) -> jax.Array:
    """q_latent [T, heads, C], q_rope [T, heads, R], rows of the cache [T, k] -> [T, heads, C]."""
    rows = KVCache(*(pages.reshape(-1, pages.shape[3]) for pages in (cache.keys, cache.values)))
    table = jnp.pad(slots, ((0, 0), (0, -slots.shape[1] % KEYS)), constant_values=-1)
    queries, last = jnp.arange(len(slots), dtype=jnp.int32), slots_in_use(slots) - 1
    return launch(_GatheringBlock, q_latent, q_rope, rows, scale, table, queries, last)


class _GatheringBlock(Block):
    """Each query is a sequence of its own, and its row of the table holds rows of the cache."""

    def slots_of(self, query: jax.Array, step: jax.Array) -> Ref:
        return self.table.at[query, pl.ds(step * KEYS, KEYS)]

    def load_keys(self, sequence: jax.Array) -> None:
        ring = self.shared.cache

        @pl.loop(self.low, self.high)
        def _(step: jax.Array) -> None:
            rows, slot = self.slots_of(sequence, step), ring.slot(step)
            plgpu.barrier_wait(ring.empty.at[slot])
            for source, targets in zip(self.pages, ring.slots, strict=True):
                mosaic_gather.gather_whole_rows(source, rows, targets, ring.full, slot)

    def mask_for(self, step: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The slots are loaded now, so that the logits' GEMM hides the latency."""
        per_key = plgpu.Layout.WGMMA.reduce(0)
        slots = plgpu.load(self.slots_of(self.token, step), layout=per_key, optimized=False)
        return lambda logits: jnp.where(
            lax.broadcast_in_dim(slots, (HEADS, KEYS), (1,)) >= 0, logits, -jnp.inf
        )
