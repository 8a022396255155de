"""What each layer keeps of past tokens. Index keys lie on the same pages as keys and values."""

from typing import NamedTuple

import jax

from moejax_kernels import KVCache
from moejax_kernels.paging import empty_pages
from moejax_kernels.quantized import FP8
from moejax_models.config import AttentionConfig

PAGE_SIZE = 128  # Tokens a page. The GPU's sparse kernels need it to be the block size.


class LayerCache(NamedTuple):
    """Keys and values, and in a sparse layer the index keys [pages, 1, page size, D]."""

    kv: KVCache
    index_keys: jax.Array | None


Cache = tuple[LayerCache, ...]


def empty_layer(config: AttentionConfig, pages: int, dtype: str, fp8: bool) -> LayerCache:
    """One layer's cache. Index keys stay in `dtype`, so that FP8 does not blur the selection."""
    kv = KVCache.zeros((pages, config.kv_heads, PAGE_SIZE, config.head_dim), FP8 if fp8 else dtype)
    if config.indexer is None or config.dense:
        return LayerCache(kv, None)
    return LayerCache(kv, empty_pages((pages, 1, PAGE_SIZE, config.indexer.head_dim), dtype))
