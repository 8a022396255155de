"""The attention module and the cache that it keeps."""

import jax
from flax import nnx

from moejax_kernels import KVCache, paged_attention
from moejax_models.config import AttentionConfig, ModelConfig
from moejax_models.layers import Linear, RMSNorm, rotate
from moejax_models.step import Step
from moejax_models.weights import Scope

PAGE_SIZE = 128  # Tokens a page.


class Attention(nnx.Module):
    def __init__(self, scope: Scope, config: AttentionConfig, model: ModelConfig) -> None:
        self.config = config
        hidden, width = model.hidden_size, config.head_dim
        self.q = Linear(scope / "q", hidden, config.heads * width)
        self.k = Linear(scope / "k", hidden, config.kv_heads * width)
        self.v = Linear(scope / "v", hidden, config.kv_heads * width)
        self.o = Linear(scope / "o", config.heads * width, hidden)
        if config.qk_norm:
            self.q_norm = RMSNorm(scope / "q_norm", width, model.norm_eps)
            self.k_norm = RMSNorm(scope / "k_norm", width, model.norm_eps)

    def __call__(self, x: jax.Array, cache: KVCache, step: Step) -> tuple[jax.Array, KVCache]:
        """x [T, hidden] -> [T, hidden], and the cache with these tokens in it."""
        config = self.config
        q, k, v = (
            project(x, step).reshape(len(x), -1, config.head_dim)
            for project in (self.q, self.k, self.v)
        )
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (rotate(a, step.positions, config.rope_theta) for a in (q, k))
        cache = cache.write(k, v, step.batch)
        backend = step.options.attention
        out = paged_attention(q, cache, step.batch, scale=config.scale, backend=backend)
        return self.o(out.reshape(len(x), -1), step), cache


def empty_cache(config: AttentionConfig, pages: int, dtype: str) -> KVCache:
    """One layer's cache of `pages` pages."""
    return KVCache.zeros((pages, config.kv_heads, PAGE_SIZE, config.head_dim), dtype)
