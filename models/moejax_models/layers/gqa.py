"""Grouped-query attention, with an optional sliding window, attention sinks and output gate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import paged_attention
from moejax_kernels.gemm.xla import contract
from moejax_kernels.paging import cache_scales, read_tokens
from moejax_models.cache import LayerCache, empty_kv_cache, with_scales
from moejax_models.config import AttentionConfig, HeadAxis, ModelConfig, RopeConfig
from moejax_models.context import Step
from moejax_models.layers import fused
from moejax_models.layers.heads import head_point, record_pattern
from moejax_models.layers.linear import Linear, RowParallelLinear
from moejax_models.layers.norm import ProjectionNorm, RMSNorm
from moejax_models.layers.rope import apply_rope, scale_queries
from moejax_models.layers.scope import Scope, local_size


class GroupedQueryAttention(nnx.Module):
    def __init__(
        self, scope: Scope, config: "GqaConfig", model: ModelConfig, inputs: int | None = None
    ) -> None:
        hidden, inputs, dim = model.hidden_size, inputs or model.hidden_size, config.head_dim
        self.config, self.options = config, scope.options
        self.q = Linear(scope / "q", inputs, config.heads * dim, config.bias)
        self.k = Linear(scope / "k", inputs, config.kv_heads * dim, config.bias)
        self.v = Linear(scope / "v", inputs, config.kv_heads * dim, config.bias)
        if config.output_gate:
            self.output_gate = Linear(
                scope / "output_gate", inputs, config.heads * dim, config.bias
            )
        has_bias = config.bias and config.output_bias
        self.o = RowParallelLinear(scope / "o", config.heads * dim, hidden, has_bias)
        heads, kv_heads = (local_size(layer.weight, 0) // dim for layer in (self.q, self.k))
        self.local_config = dataclasses.replace(config, heads=heads, kv_heads=kv_heads)
        self.q_norm: RMSNorm
        self.k_norm: RMSNorm
        if config.qk_norm_across_heads:
            replicas = max(config.group_size // heads, 1)
            self.q_norm = ProjectionNorm(scope / "q_norm", config.heads * dim, model)
            self.k_norm = ProjectionNorm(scope / "k_norm", config.kv_heads * dim, model, replicas)
        elif config.qk_norm:
            self.q_norm = RMSNorm(scope / "q_norm", dim, model)
            self.k_norm = RMSNorm(scope / "k_norm", dim, model)
        if config.sinks:
            self.sinks = (scope / "sinks").param("sinks", config.heads)
        self.cache_scales = (scope / "cache_scales").param("cache scales", 2)

    def __call__(self, x: jax.Array, cache: LayerCache, step: Step) -> tuple[jax.Array, LayerCache]:
        """x [T, hidden] -> [T, hidden], and the cache with these tokens in it."""
        q, cache = self.qkv(x, cache, step)
        q = scale_queries(q, step.positions, self.config.rope)
        sinks = self.sinks.get_value() if self.config.sinks else None
        heads = paged_attention(
            q,
            cache.kv,
            step.batch,
            scale=self.config.scale,
            window=self.config.window,
            sinks=sinks,
            backend=self.options.attention,
        )
        record_pattern(self, step, functools.partial(self.logits_of_row, q, cache, step), sinks)
        if self.config.output_gate:
            gate = self.output_gate(x).reshape(heads.shape).astype(jnp.float32)
            heads = (heads * jax.nn.sigmoid(gate)).astype(heads.dtype)
        return self.o(head_point(self, step, "attention.heads", heads).reshape(len(x), -1)), cache

    @fused.fused_as(fused.qkv)
    def qkv(self, x: jax.Array, cache: LayerCache, step: Step) -> tuple[jax.Array, LayerCache]:
        """Returns the queries [T, heads, D], and the cache with the new keys and values."""
        q, k, v = self.normalize(self.q(x), self.k(x), self.v(x))
        q = head_point(self, step, "attention.q", q)
        k = head_point(self, step, "attention.k", k, per_kv_head=True)
        v = head_point(self, step, "attention.v", v, per_kv_head=True)
        q, k = (apply_rope(one, step.positions, self.config.rope) for one in (q, k))
        kv = with_scales(cache.kv, self.cache_scales.get_value()).write(k, v, step.batch)
        return q.astype(x.dtype), cache._replace(kv=kv)

    def normalize(self, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
        """Applies any norms and clipping to the projections [T, heads * D] -> [T, heads, D]."""
        config, by_head = self.config, (len(q), -1, self.config.head_dim)
        if config.qk_norm_across_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        elif config.qk_norm:
            q, k = self.q_norm(q.reshape(by_head)), self.k_norm(k.reshape(by_head))
        clipped = (one.clip(-config.clip, config.clip) if config.clip else one for one in (q, k, v))
        return [one.reshape(by_head) for one in clipped]

    def logits_of_row(
        self, q: jax.Array, cache: LayerCache, step: Step, row: jax.Array, keys: jax.Array
    ) -> jax.Array:
        """The attention logits [heads, K] of one row of q [T, heads, D], for positions [K]."""
        config, kv_heads = self.local_config, jnp.arange(self.local_config.kv_heads)[:, None]
        k = read_tokens(cache.kv.keys, step.batch, step.sequences[row], kv_heads, keys)
        logits = contract("ghd,gkd->ghk", q[row].reshape(len(k), -1, config.head_dim), k)
        logits = logits.reshape(config.heads, -1) * (config.scale * cache_scales(cache.kv)[0])
        if config.window is None:
            return logits
        return jnp.where(step.positions[row] - keys < config.window, logits, -jnp.inf)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GqaConfig(AttentionConfig):
    """Grouped-query attention.

    Attributes:
        qk_norm: whether each head of the queries and keys is normalized before RoPE.
        qk_norm_across_heads: whether that norm is over all of a token's heads together.
        clip: the largest magnitude of a query's, key's or value's channel after the norms.
        bias: whether the projections have biases. That of `o` also needs `output_bias`.
        window: how many tokens a query sees, itself included. None means all of them.
        sinks: whether each head has a learned logit that takes attention and gives no value.
        output_gate: whether the heads' outputs are multiplied by the sigmoid of a projection.
    """

    rope: RopeConfig
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    clip: float | None = None
    bias: bool = False
    output_bias: bool = True
    window: int | None = None
    sinks: bool = False
    output_gate: bool = False

    def build(self, scope: Scope, model: ModelConfig) -> GroupedQueryAttention:
        return GroupedQueryAttention(scope, self, model)

    def empty_cache(self, pages: int, slots: int, dtype: str, fp8: bool) -> LayerCache:
        return LayerCache(empty_kv_cache(pages, self.kv_heads, (self.head_dim,) * 2, dtype, fp8))

    def head_axes(self) -> dict[str, HeadAxis]:
        axes = {"o": HeadAxis(1, self.head_dim), "sinks": HeadAxis(0, 1)}
        for name in ("q", "k", "v", "output_gate"):
            axes[name] = axes[f"{name}.bias"] = HeadAxis(0, self.head_dim, name in ("k", "v"))
        if self.qk_norm_across_heads:
            axes |= {"q_norm": axes["q"], "k_norm": axes["k"]}
        return axes

    def point_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads, "heads": self.heads}
        shapes = {f"attention.{name}": (count, self.head_dim) for name, count in heads.items()}
        return shapes | {"attention.pattern": (self.heads, keys)}

    def scratch_floats(self, max_context: int) -> int:
        return (2 + self.output_gate) * self.heads * self.head_dim

    def describe(self) -> str:
        window = f", over a window of {self.window:,}" if self.window else ""
        heads = "gated heads" if self.output_gate else "heads"
        return f"{self.heads} {heads} of {self.head_dim} on {self.kv_heads} KV heads{window}"

    @property
    def group_size(self) -> int:
        return self.heads // self.kv_heads

    def tokens_read(self, context: int) -> int:
        return min(self.window or context, context)
