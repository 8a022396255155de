"""What each layer keeps of past tokens: pages that all layers number alike, or a state."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels import KVCache
from moejax_kernels.paging import empty_pages, value_dtype
from moejax_kernels.quantization.minifloats import FP8

PAGE_SIZE = 128  # Tokens in a page. The GPU's sparse kernels need it to equal the block size.


class LayerCache(NamedTuple):
    """One layer's keys and values, and in a sparse layer its index keys [pages, 1, page size, D].

    In a latent layer, the keys are the shared RoPE keys and the values are the latents.
    """

    kv: KVCache
    index_keys: jax.Array | None = None


class RecurrentState(NamedTuple):
    """What a recurrent layer keeps in place of pages. Entry i of a batch uses slot i.

    Attributes:
        recent: for each convolution, its last inputs [slots, width - 1, channels].
        memory: float32 [slots, heads, key size, value size].
    """

    recent: tuple[jax.Array, ...]
    memory: jax.Array


AnyLayerCache = LayerCache | RecurrentState
Cache = tuple[AnyLayerCache, ...]


def pages_for(tokens: int) -> int:
    """The number of pages that hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


def empty_kv_cache(pages: int, heads: int, dims: tuple[int, int], dtype: str, fp8: bool) -> KVCache:
    """A zeroed cache whose keys and values have the two sizes in `dims`."""
    keys, values = (empty_pages((pages, heads, PAGE_SIZE, n), FP8 if fp8 else dtype) for n in dims)
    return KVCache(keys, values, jnp.ones(2, jnp.float32) if fp8 else None)


def with_scales(kv: KVCache, scales: jax.Array) -> KVCache:
    """Gives an FP8 cache a layer's scales [2] for keys and values. Other caches have none."""
    return kv if kv.scales is None else dataclasses.replace(kv, scales=scales)


def as_floats(cache: Cache) -> Cache:
    """Views a cache as floating-point numbers. A CPU's cache holds bits, which have no gradient."""
    return jax.tree.map(lambda pages: pages.view(value_dtype(pages)), cache)


def with_state_copied(cache: Cache, source: jax.Array, target: jax.Array) -> Cache:
    """The cache with every recurrent layer's state in slot `source` in slot `target` too."""

    def copy(slots: jax.Array) -> jax.Array:
        return slots.at[target].set(slots[source])

    return tuple(jax.tree.map(copy, n) if isinstance(n, RecurrentState) else n for n in cache)
