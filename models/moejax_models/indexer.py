"""The indexer of a block-sparse layer, which chooses the blocks that each query attends to."""

import jax
from flax import nnx

from moejax_kernels import select_blocks, write_pages
from moejax_models.config import AttentionConfig, ModelConfig
from moejax_models.layers import Linear, RMSNorm
from moejax_models.rope import rotate
from moejax_models.step import Step
from moejax_models.weights import Scope


class Indexer(nnx.Module):
    """One query head for each KV head, and one key that they share."""

    def __init__(self, scope: Scope, config: AttentionConfig, model: ModelConfig) -> None:
        assert config.indexer is not None
        width = config.indexer.head_dim
        self.attention, self.config = config, config.indexer
        self.q = Linear(scope / "q", model.hidden_size, config.kv_heads * width)
        self.k = Linear(scope / "k", model.hidden_size, width)
        self.q_norm = RMSNorm(scope / "q_norm", width, model)
        self.k_norm = RMSNorm(scope / "k_norm", width, model)

    def __call__(self, x: jax.Array, keys: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
        """x [T, hidden] and the pages of index keys -> blocks [T, KV heads, k], and the pages."""
        q, k = (
            rotate(
                norm(project(x, step).reshape(len(x), -1, self.config.head_dim)),
                step.positions,
                self.attention,
            )
            for project, norm in ((self.q, self.q_norm), (self.k, self.k_norm))
        )
        keys, rule = write_pages(keys, k, step.batch), self.config.selection
        prefer, backend = step.edits.prefer, step.options.selection
        return select_blocks(q, keys, step.batch, rule, prefer=prefer, backend=backend), keys
