"""Random inputs for the attention benchmarks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax_kernels import KVCache, RaggedBatch
from moejax_kernels.quantization.minifloats import FP8
from moejax_models.cache import PAGE_SIZE, pages_for
from moejax_models.weights.random_init import unit_normal


@functools.partial(jax.jit, static_argnums=(1, 2))
def noise(seed: int, shape: tuple[int, ...], dtype: Any = jnp.bfloat16) -> jax.Array:
    return unit_normal(jnp.array([seed, 1], jnp.uint32), shape).astype(dtype)


def random_cache(pages: int, kv_heads: int, widths: Sequence[int], fp8: bool) -> KVCache:
    """A cache whose keys and values have these `widths`."""
    dtype = FP8 if fp8 else jnp.bfloat16
    keys, values = (noise(n, (pages, kv_heads, PAGE_SIZE, w), dtype) for n, w in enumerate(widths))
    return KVCache(keys, values, jnp.ones(2) if fp8 else None)


def shuffled_batches(
    copies: int, sequences: int, new: int, length: int
) -> tuple[int, list[RaggedBatch]]:
    """Returns a number of pages, and `copies` batches on disjoint ones, which can flush L2."""
    pages = copies * sequences * pages_for(length)
    tables = np.random.default_rng(0).permutation(pages).reshape(copies, sequences, -1)
    starts, lengths = np.arange(sequences + 1) * new, np.full(sequences, length)
    as_int32 = functools.partial(jnp.asarray, dtype=jnp.int32)
    return pages, [
        RaggedBatch(as_int32(starts), as_int32(lengths), as_int32(table), max_query_len=new)
        for table in tables
    ]
