"""Token-level sparse attention, as in DeepSeek-V3.2: latent attention over the tokens chosen.

To probes, a token is a block of size 1, and all the heads of a query share one selection. On a
mesh, every device runs the whole indexer, so the selection needs no communication.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import (
    Selection,
    select_tokens,
    sparse_latent_attention,
    token_scores,
    top_tokens,
    write_pages,
)
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.block_select import drop_banned
from moejax_kernels.ops.mla_heads.absorbed import attend_absorbed
from moejax_kernels.ops.token_select import SCORED_ROWS
from moejax_kernels.paging import CHUNK
from moejax_models.cache import LayerCache
from moejax_models.config import ModelConfig
from moejax_models.context import Step
from moejax_models.layers.heads import head_point, record_pattern
from moejax_models.layers.linear import Linear
from moejax_models.layers.mla import LatentAttention, MlaConfig
from moejax_models.layers.moe import Router
from moejax_models.layers.norm import LayerNorm
from moejax_models.layers.rope import apply_rope
from moejax_models.layers.scope import Scope
from moejax_models.layers.selection import SparseConfig


class HeadWeights(Router):
    """Gives each index head a float32 weight. Like a router, it is never quantized."""

    def __init__(self, scope: Scope, heads: int, hidden: int) -> None:
        self.weight, self.bias = scope.param("router", heads, hidden), None


class TokenIndexer(nnx.Module):
    """Projects a token's index queries, a weight for each of them, and its one index key."""

    def __init__(self, scope: Scope, config: "TokenSparseConfig", hidden: int) -> None:
        assert config.query_rank is not None
        self.config, heads, dim = config, config.index_heads, config.index_dim
        self.q = Linear(scope / "q", config.query_rank, heads * dim)
        self.k = Linear(scope / "k", hidden, dim)
        self.k_norm = LayerNorm(scope / "k_norm", dim, config.norm_eps)
        self.head_weights = HeadWeights(scope / "head_weights", heads, hidden)

    def __call__(self, x: jax.Array, q_latent: jax.Array, step: Step) -> tuple[jax.Array, ...]:
        """x [T, hidden], q_latent [T, rank] -> q [T, heads, D], weights [T, heads], k [T, 1, D]."""
        heads, dim = self.config.index_heads, self.config.index_dim
        rope = dataclasses.replace(self.config.rope, interleaved=self.config.index_interleaved)
        q = apply_rope(self.q(q_latent).reshape(len(x), heads, dim), step.positions, rope)
        k = apply_rope(self.k_norm(self.k(x))[:, None], step.positions, rope)
        weights = self.head_weights(x).astype(jnp.float32) * (heads * dim) ** -0.5
        return q.astype(x.dtype), weights, k.astype(x.dtype)


class TokenSparseAttention(LatentAttention):
    config: "TokenSparseConfig"

    def __init__(self, scope: Scope, config: "TokenSparseConfig", model: ModelConfig) -> None:
        super().__init__(scope, config, model)
        if config.has_indexer:
            self.indexer = TokenIndexer(scope / "indexer", config, model.hidden_size)

    def __call__(self, x: jax.Array, cache: LayerCache, step: Step) -> Any:
        """x [T, hidden] -> [T, hidden], the cache, and the chosen tokens [T, 1, k]."""
        if self.config.dense:
            return super().__call__(x, cache, step)
        index_keys = cache.index_keys
        q_latent, cache = self.compress(x, cache, step)
        if self.config.has_indexer:
            assert index_keys is not None
            index_q, weights, index_k = self.indexer(x, q_latent, step)
            index_keys = write_pages(index_keys, index_k, step.batch)
            chosen = self.select(index_q, weights, index_keys, step)
        elif step.previous_selection is not None:
            chosen = step.previous_selection
        else:
            raise ArgumentError(
                "a layer with no indexer reuses the tokens that the layer before it chose, and got "
                "none; start the model at a layer with an indexer, and have an attention module of "
                "your own return its tokens"
            )

        queries, backend = self.queries(q_latent, x.dtype, step), self.options.sparse_attention
        attend = functools.partial(sparse_latent_attention, tokens=chosen[:, 0], backend=backend)
        heads = attend_absorbed(attend, *queries, cache.kv, step.batch, self.config.scale, backend)

        def logits_of_chosen(row: jax.Array, keys: jax.Array) -> jax.Array:
            logits = self.logits_of_row(queries, cache, step, row, keys)
            return jnp.where(jnp.isin(keys, chosen[row, 0]), logits, -jnp.inf)

        record_pattern(self, step, logits_of_chosen)
        out = self.o(head_point(self, step, "attention.heads", heads).reshape(len(x), -1))
        return out, LayerCache(cache.kv, index_keys), chosen

    def select(self, q: jax.Array, weights: jax.Array, keys: jax.Array, step: Step) -> jax.Array:
        """Chooses the tokens [T, 1, k], within the step's constraints."""
        top_k, prefer = self.config.selection.top_k, step.constraints.block_preference
        scoring, backend = (q, weights, keys, step.batch), self.options.selection
        if step.point.watches("attention.block_scores"):
            scores = token_scores(*scoring, backend=backend)
            scores = step.point("attention.block_scores", scores[:, None])[:, 0]
            chosen = top_tokens(scores, step.batch, top_k, prefer=prefer, backend=backend)
        else:
            chosen = select_tokens(*scoring, top_k, prefer=prefer, backend=backend)
        if (pinned := step.constraints.pinned_blocks) is None:
            return chosen[:, None]
        chosen = jnp.where((pinned >= 0).any(2, keepdims=True), pinned, chosen[:, None])
        return chosen if prefer is None else drop_banned(chosen, step.batch, prefer, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenSparseConfig(SparseConfig, MlaConfig):
    """Latent attention over the tokens that an indexer selects.

    Attributes:
        index_heads: the number of index queries that a token has.
        index_interleaved: whether the indexer's RoPE pairs neighbouring channels. It has the
            attention's frequencies, and rotates the first channels of an index head.
        has_indexer: if not, the layer attends to the tokens that the layer before it did.
    """

    index_heads: int
    index_interleaved: bool = False
    has_indexer: bool = True

    def __post_init__(self) -> None:
        if self.selection != self.top(self.selection.top_k):
            raise ArgumentError("token-level sparse attention has blocks of 1, and forces none")
        if not self.query_rank:
            raise ArgumentError("the indexer needs the queries' low-rank form, and there is none")
        if self.index_dim < self.rope.dim:
            raise ArgumentError(
                f"an index head of {self.index_dim} has no room for RoPE's {self.rope.dim} channels"
            )

    @staticmethod
    def top(top_k: int) -> Selection:
        """The rule that keeps the best `top_k` tokens, whether or not the query is among them."""
        return Selection(block_size=1, top_k=top_k, local_blocks=0)

    @classmethod
    def over(cls, mla: MlaConfig, top_k: int, **indexer: Any) -> "TokenSparseConfig":
        """Adds an indexer to the config of a dense latent attention."""
        return cls(**vars(mla), selection=cls.top(top_k), **indexer)

    @property
    def reuses_selection(self) -> bool:
        return not self.has_indexer and not self.dense

    def build(self, scope: Scope, model: ModelConfig) -> TokenSparseAttention:
        return TokenSparseAttention(scope, self, model)

    def scratch_floats(self, max_context: int) -> int:
        # Part of a chunk is scored at a time. Forcing, banning and `xla` copy those scores.
        scores = 3 * max_context * SCORED_ROWS // CHUNK + 2 * self.index_heads * self.index_dim
        chosen = 0 if self.dense else 3 * self.selection.top_k
        return super().scratch_floats(max_context) + chosen + scores * self.selects

    def describe(self) -> str:
        if self.dense:
            return super().describe()
        whose = "" if self.has_indexer else " of the layer before"
        return f"{super().describe()}, over the top {self.selection.top_k:,} tokens{whose}"
