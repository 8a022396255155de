"""Block-sparse attention, as in MiniMax-M3: an indexer picks the blocks that each query reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels import Selection, select_blocks, sparse_attention, write_pages
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.block_select import block_scores, drop_banned, top_blocks
from moejax_models.cache import LayerCache, pages_for
from moejax_models.config import HeadAxis, ModelConfig
from moejax_models.context import Step
from moejax_models.layers import fused
from moejax_models.layers.gqa import GqaConfig, GroupedQueryAttention
from moejax_models.layers.heads import head_point, local_heads, record_pattern
from moejax_models.layers.linear import Linear
from moejax_models.layers.norm import RMSNorm
from moejax_models.layers.rope import apply_rope, scale_queries
from moejax_models.layers.scope import Scope
from moejax_models.layers.selection import SparseConfig
from moejax_models.parallel.mesh import AXES


class Indexer(nnx.Module):
    """Projects one index query for each KV head, and one index key that they share."""

    def __init__(self, scope: Scope, config: "BlockSparseConfig", model: ModelConfig) -> None:
        self.config = config
        self.q = Linear(scope / "q", model.hidden_size, config.kv_heads * config.index_dim)
        self.k = Linear(scope / "k", model.hidden_size, config.index_dim)
        self.q_norm = RMSNorm(scope / "q_norm", config.index_dim, model)
        self.k_norm = RMSNorm(scope / "k_norm", config.index_dim, model)

    def __call__(self, x: jax.Array, step: Step) -> list[jax.Array]:
        """x [T, hidden] -> the index queries [T, KV heads, D] and the index keys [T, 1, D]."""
        by_head = len(x), -1, self.config.index_dim
        q, k = self.q_norm(self.q(x).reshape(by_head)), self.k_norm(self.k(x).reshape(by_head))
        return [apply_rope(one, step.positions, self.config.rope).astype(x.dtype) for one in (q, k)]


class BlockSparseAttention(GroupedQueryAttention):
    config: "BlockSparseConfig"

    def __init__(self, scope: Scope, config: "BlockSparseConfig", model: ModelConfig) -> None:
        super().__init__(scope, config, model)
        self.indexer = Indexer(scope / "indexer", config, model)

    def __call__(self, x: jax.Array, cache: LayerCache, step: Step) -> Any:
        """x [T, hidden] -> [T, hidden], the cache, and the chosen blocks [T, KV heads, k]."""
        if self.config.dense:
            return super().__call__(x, cache, step)
        q, index_q, cache = self.qkv_and_index(x, cache, step)
        q = scale_queries(q, step.positions, self.config.rope)
        blocks, size = self.select(index_q, cache, step), self.config.selection.block_size
        heads = sparse_attention(
            q,
            cache.kv,
            step.batch,
            blocks,
            block_size=size,
            scale=self.config.scale,
            backend=self.options.sparse_attention,
        )

        def logits_in_blocks(row: jax.Array, keys: jax.Array) -> jax.Array:
            chosen = (blocks[row][:, :, None] == keys // size).any(1)
            chosen = chosen.repeat(self.local_config.group_size, 0)
            return jnp.where(chosen, self.logits_of_row(q, cache, step, row, keys), -jnp.inf)

        record_pattern(self, step, logits_in_blocks)
        out = self.o(head_point(self, step, "attention.heads", heads).reshape(len(x), -1))
        return out, cache, self._all_gather(blocks, step)

    @fused.fused_as(fused.qkv_and_index)
    def qkv_and_index(self, x: jax.Array, cache: LayerCache, step: Step) -> Any:
        """Returns the queries, the index queries, and the cache with the new index keys too."""
        (q, cache), (index_q, index_k) = self.qkv(x, cache, step), self.indexer(x, step)
        assert cache.index_keys is not None
        return q, index_q, LayerCache(cache.kv, write_pages(cache.index_keys, index_k, step.batch))

    def select(self, index_q: jax.Array, cache: LayerCache, step: Step) -> jax.Array:
        """Chooses the blocks [T, local KV heads, k], within the step's constraints."""
        assert cache.index_keys is not None
        rule, prefer = self.config.selection, step.constraints.block_preference
        scoring, backend = (index_q, cache.index_keys, step.batch), self.options.selection
        if step.point.watches("attention.block_scores"):
            scores = block_scores(*scoring, block_size=rule.block_size, backend=backend)
            scores = head_point(self, step, "attention.block_scores", scores, per_kv_head=True)
            blocks = top_blocks(scores, step.batch, rule, prefer=prefer, backend=backend)
        else:
            blocks = select_blocks(*scoring, rule, prefer=prefer, backend=backend)
        if step.constraints.pinned_blocks is None:
            return blocks
        own = local_heads(self, per_kv_head=True)
        pinned = step.constraints.pinned_blocks.at[:, own].get(mode="clip")
        blocks = jnp.where((pinned >= 0).any(2, keepdims=True), pinned, blocks)
        return (
            blocks if prefer is None else drop_banned(blocks, step.batch, prefer, rule.block_size)
        )

    def _all_gather(self, blocks: jax.Array, step: Step) -> jax.Array:
        """Joins the devices' blocks for recording, by a maximum as KV heads may be replicated."""
        if self.options.parallel.devices == 1 or not step.point.watches("attention.blocks"):
            return blocks
        empty = jnp.full((len(blocks), self.config.kv_heads, blocks.shape[2]), -1, jnp.int32)
        own = local_heads(self, per_kv_head=True)
        return lax.pmax(empty.at[:, own].set(blocks, mode="drop"), AXES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSparseConfig(SparseConfig, GqaConfig):
    """Grouped-query attention over the blocks that an indexer selects for each KV head."""

    def __post_init__(self) -> None:
        if self.window is not None or self.sinks:
            raise ArgumentError("block-sparse attention has neither a window nor sinks")
        if self.output_gate:
            raise ArgumentError("block-sparse attention has no output gate")
        if self.qk_norm_across_heads or self.clip:
            raise ArgumentError("block-sparse attention has no norm across heads and no clipping")

    @classmethod
    def over(cls, gqa: GqaConfig, index_dim: int, selection: Selection) -> "BlockSparseConfig":
        """Adds an indexer to the config of a dense attention."""
        return cls(**vars(gqa), index_dim=index_dim, selection=selection)

    @property
    def selections(self) -> int:
        return self.kv_heads

    def build(self, scope: Scope, model: ModelConfig) -> BlockSparseAttention:
        return BlockSparseAttention(scope, self, model)

    def head_axes(self) -> dict[str, HeadAxis]:
        return super().head_axes() | {"indexer.q": HeadAxis(0, self.index_dim, per_kv_head=True)}

    def scratch_floats(self, max_context: int) -> int:
        scores = 2 * self.kv_heads * pages_for(max_context)
        partial_results = self.heads * self.head_dim * self.selection.top_k // 2  # In bfloat16.
        return super().scratch_floats(max_context) + (0 if self.dense else scores + partial_results)

    def describe(self) -> str:
        blocks = f", over the top {self.selection.top_k} blocks of {self.selection.block_size}"
        return super().describe() + ("" if self.dense else blocks)
