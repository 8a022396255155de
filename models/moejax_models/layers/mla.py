"""Multi-head latent attention (MLA), which caches one latent and one RoPE key for each token."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels.gemm.xla import contract
from moejax_kernels.ops.mla_heads import latent_heads
from moejax_kernels.ops.mla_heads.xla import latent_queries
from moejax_kernels.paging import cache_scales, read_tokens
from moejax_kernels.quantization.formats import Weight
from moejax_models.cache import LayerCache, empty_kv_cache, with_scales
from moejax_models.config import AttentionConfig, HeadAxis, ModelConfig, RopeConfig
from moejax_models.context import Step
from moejax_models.layers import fused
from moejax_models.layers.heads import head_point, record_pattern
from moejax_models.layers.linear import Linear, RowParallelLinear
from moejax_models.layers.norm import RMSNorm
from moejax_models.layers.rope import apply_rope, scale_queries
from moejax_models.layers.scope import Scope, local_size


class LatentAttention(nnx.Module):
    """The attention kernel takes `kv_up`'s matrix, and absorbs it or expands the latents by it.

    So `kv_up` itself is called only to record keys and values, and never rounds its inputs to FP8.
    """

    def __init__(self, scope: Scope, config: "MlaConfig", model: ModelConfig) -> None:
        hidden, heads, rank = model.hidden_size, config.heads, config.rank
        self.config, self.options = config, scope.options
        if config.query_rank:
            self.q_down = Linear(scope / "q_down", hidden, config.query_rank)
            self.q_norm = RMSNorm(scope / "q_norm", config.query_rank, model, config.norm_eps)
            self.q_up = Linear(scope / "q_up", config.query_rank, heads * config.head_dim)
        else:
            self.q = Linear(scope / "q", hidden, heads * config.head_dim)
        self.kv_down = Linear(scope / "kv_down", hidden, rank + config.rope.dim)
        self.kv_norm = RMSNorm(scope / "kv_norm", rank, model, config.norm_eps)
        self.kv_up = Linear(scope / "kv_up", rank, heads * (config.nope_dim + config.value_dim))
        self.kv_up.options = dataclasses.replace(scope.options, activations="unquantized")
        self.o = RowParallelLinear(scope / "o", heads * config.value_dim, hidden)
        self.cache_scales = (scope / "cache_scales").param("cache scales", 2)
        local_heads = local_size(self.o.weight, 1) // config.value_dim
        self.local_config = dataclasses.replace(config, heads=local_heads)

    def __call__(self, x: jax.Array, cache: LayerCache, step: Step) -> tuple[jax.Array, LayerCache]:
        """x [T, hidden] -> [T, hidden], and the cache with these tokens in it."""
        q, cache = self.compress(x, cache, step)
        queries = self.queries(q, x.dtype, step)
        heads = latent_heads(
            *queries, cache.kv, step.batch, scale=self.config.scale, backend=self.options.attention
        )
        record_pattern(self, step, functools.partial(self.logits_of_row, queries, cache, step))
        return self.o(head_point(self, step, "attention.heads", heads).reshape(len(x), -1)), cache

    def queries(
        self, q: jax.Array, dtype: jnp.dtype, step: Step
    ) -> tuple[jax.Array, jax.Array, Weight]:
        """What `compress` gave -> q_nope [T, heads, N], q_rope [T, heads, R], `kv_up` by head."""
        config = self.local_config
        q = (self.q_up(q) if config.query_rank else q).reshape(len(q), config.heads, -1)
        q = scale_queries(head_point(self, step, "attention.q", q), step.positions, config.rope)
        q_nope, q_rope = jnp.split(q, [config.nope_dim], -1)

        q_nope, up = fused.matrices_of(self.kv_up, config.heads, config.rank, q_nope)
        q_rope = apply_rope(q_rope, step.positions, config.rope)
        return q_nope.astype(dtype), q_rope.astype(dtype), up

    @fused.fused_as(fused.compress)
    def compress(self, x: jax.Array, cache: LayerCache, step: Step) -> tuple[jax.Array, LayerCache]:
        """Returns the queries or their low-rank form, and the cache with the new latents."""
        q = self.q_norm(self.q_down(x)) if self.config.query_rank else self.q(x)
        latent, key = jnp.split(self.kv_down(x), [self.config.rank], -1)
        latent = step.point("attention.latent", self.kv_norm(latent))
        if step.point.watches("attention.k", "attention.v"):
            self._record_expanded(latent, key, step)
        key = apply_rope(key[:, None], step.positions, self.config.rope)
        kv = with_scales(cache.kv, self.cache_scales.get_value())
        return q, LayerCache(kv.write(key, latent[:, None], step.batch))

    def _record_expanded(self, latent: jax.Array, key: jax.Array, step: Step) -> None:
        """Records the keys and values that latents [T, rank] and RoPE keys [T, R] stand for."""
        config = self.local_config
        expanded = self.kv_up(latent).reshape(len(latent), config.heads, -1)
        k_nope, v = jnp.split(expanded, [config.nope_dim], -1)
        k = jnp.concatenate([k_nope, key[:, None].repeat(config.heads, 1)], -1)
        head_point(self, step, "attention.k", k)
        head_point(self, step, "attention.v", v)

    def logits_of_row(
        self, queries: tuple[Any, ...], cache: LayerCache, step: Step, row: jax.Array,
        keys: jax.Array,
    ) -> jax.Array:  # fmt: skip
        """One row's attention logits [heads, K], from what `latent_heads` was given."""
        q_nope, q_rope, up = queries
        own = latent_queries(q_nope[row], up), q_rope[row]
        parts = zip(own, (cache.kv.values, cache.kv.keys), strict=True)
        on_latents, on_keys = (
            contract("hc,kc->hk", q, read_tokens(k, step.batch, step.sequences[row], 0, keys))
            for q, k in parts
        )
        key_scale, latent_scale = cache_scales(cache.kv)
        return (on_latents * latent_scale + on_keys * key_scale) * self.config.scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlaConfig(AttentionConfig):
    """Latent attention.

    Attributes:
        nope_dim: the channels of a query head that come before the ones that RoPE rotates.
        rank: the size of the cached latent.
        query_rank: the size of the queries' low-rank form, or None if they have none.
    """

    # The cache holds latents, so an edit of expanded keys or values could not last.
    read_only_points = (*AttentionConfig.read_only_points, "attention.k", "attention.v")

    rope: RopeConfig
    nope_dim: int
    value_dim: int
    rank: int
    query_rank: int | None
    norm_eps: float = 1e-6

    @property
    def head_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    def build(self, scope: Scope, model: ModelConfig) -> LatentAttention:
        return LatentAttention(scope, self, model)

    def empty_cache(self, pages: int, slots: int, dtype: str, fp8: bool) -> LayerCache:
        return LayerCache(empty_kv_cache(pages, 1, (self.rope.dim, self.rank), dtype, fp8))

    def head_axes(self) -> dict[str, HeadAxis]:
        axes = {
            "kv_up": HeadAxis(0, self.nope_dim + self.value_dim),
            "o": HeadAxis(1, self.value_dim),
        }
        return axes | dict.fromkeys(("q", "q_up"), HeadAxis(0, self.head_dim))

    def point_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        dims = dict.fromkeys("qk", self.head_dim) | dict.fromkeys(("v", "heads"), self.value_dim)
        shapes = {f"attention.{name}": (self.heads, dim) for name, dim in dims.items()}
        return shapes | {"attention.latent": (self.rank,), "attention.pattern": (self.heads, keys)}

    def scratch_floats(self, max_context: int) -> int:
        return 2 * self.heads * (self.head_dim + self.rank)

    def describe(self) -> str:
        return f"{self.heads} heads of {self.head_dim} on a latent of {self.rank}"
