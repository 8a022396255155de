"""The attention module, dense or block-sparse."""

import dataclasses

import jax
from flax import nnx

from moejax_kernels import paged_attention, sparse_attention
from moejax_models.cache import LayerCache
from moejax_models.config import AttentionConfig, ModelConfig
from moejax_models.indexer import Indexer
from moejax_models.layers import Linear, RMSNorm, rotate
from moejax_models.step import Step
from moejax_models.weights import Scope


class Attention(nnx.Module):
    def __init__(
        self, scope: Scope, config: AttentionConfig, model: ModelConfig, fp8_cache: bool
    ) -> None:
        self.config = config
        hidden, width = model.hidden_size, config.head_dim
        self.q = Linear(scope / "q", hidden, config.heads * width)
        self.k = Linear(scope / "k", hidden, config.kv_heads * width)
        self.v = Linear(scope / "v", hidden, config.kv_heads * width)
        self.o = Linear(scope / "o", config.heads * width, hidden)
        if config.qk_norm:
            self.q_norm = RMSNorm(scope / "q_norm", width, model)
            self.k_norm = RMSNorm(scope / "k_norm", width, model)
        if config.indexer:
            self.indexer = Indexer(scope / "indexer", config, model)
        if fp8_cache:
            self.cache_scales = (scope / "cache_scales").param("cache scales", 2)

    def __call__(self, x: jax.Array, cache: LayerCache, step: Step) -> tuple[jax.Array, LayerCache]:
        """x [T, hidden] -> [T, hidden], and the cache with these tokens in it."""
        config = self.config
        q, k, v = (
            project(x, step).reshape(len(x), -1, config.head_dim)
            for project in (self.q, self.k, self.v)
        )
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate(a, step, config) for a in (q, k))
        kv, index_keys = cache
        if kv.scales is not None:
            kv = dataclasses.replace(kv, scales=self.cache_scales.get_value())
        kv, options = kv.write(k, v, step.batch), step.options
        if index_keys is None:
            out = paged_attention(q, kv, step.batch, scale=config.scale, backend=options.attention)
        else:
            blocks, index_keys = self.indexer(x, index_keys, step)
            out = sparse_attention(
                q,
                kv,
                step.batch,
                blocks,
                block_size=self.indexer.config.selection.block_size,
                scale=config.scale,
                backend=options.sparse_attention,
            )
        return self.o(out.reshape(len(x), -1), step), LayerCache(kv, index_keys)
