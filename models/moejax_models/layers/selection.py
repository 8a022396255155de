"""What the kinds of sparse attention have in common: an indexer, and a rule for what it selects."""

import dataclasses
from typing import Any

from moejax_kernels import Selection
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.paging import empty_pages
from moejax_models.cache import PAGE_SIZE, LayerCache
from moejax_models.config import AttentionConfig, ModelConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseConfig(AttentionConfig):
    """Attention over the blocks that an indexer selects. A block may be a single token.

    A subclass lists this base first, and then the dense kind of attention that it extends.

    Attributes:
        index_dim: the size of an index head.
        dense: whether to ignore the indexer and attend to all tokens, for ablations.
    """

    index_dim: int
    selection: Selection
    dense: bool = False

    @property
    def selections(self) -> int:
        """How many selections are made for each query, each for its own group of heads."""
        return 1

    @property
    def selects(self) -> bool:
        """Whether the layer runs an indexer of its own."""
        return not self.dense and not self.reuses_selection

    def empty_cache(self, pages: int, slots: int, dtype: str, fp8: bool) -> LayerCache:
        """Index keys stay in `dtype`, so that an FP8 cache does not blur the selection."""
        cache: Any = super().empty_cache(pages, slots, dtype, fp8)  # type: ignore[safe-super]
        shape = pages, 1, PAGE_SIZE, self.index_dim
        return LayerCache(cache.kv, empty_pages(shape, dtype) if self.selects else None)

    def point_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        dense = super().point_shapes(keys)  # type: ignore[safe-super]
        shapes: dict[str, tuple[int, ...]] = {
            "attention.block_scores": (self.selections, -(-keys // self.selection.block_size)),
            "attention.blocks": (self.selections, self.selection.top_k),
        }
        return dense | shapes if self.selects else dense

    def tokens_read(self, context: int) -> int:
        budget = self.selection.top_k * self.selection.block_size
        return context if self.dense else min(context, budget)


def sparse_layers(config: ModelConfig) -> dict[int, SparseConfig]:
    """The config of each layer that selects blocks, by layer number."""
    attentions = enumerate(layer.attention for layer in config.layers)
    return {n: one for n, one in attentions if isinstance(one, SparseConfig) and one.selects}


def with_top_blocks(config: ModelConfig, top_blocks: int | str | None) -> ModelConfig:
    """The config with another number of blocks for each query, or with "all": dense attention."""
    if top_blocks is None:
        return config
    if not any(isinstance(layer.attention, SparseConfig) for layer in config.layers):
        raise ArgumentError(f"top_blocks needs sparse attention, which this {config.family} lacks")
    if top_blocks != "all":
        check_integer("top_blocks, unless it is 'all',", top_blocks, 1)

    def change(attention: Any) -> Any:
        if not isinstance(attention, SparseConfig):
            return attention
        if top_blocks == "all":
            return dataclasses.replace(attention, dense=True)
        selection = dataclasses.replace(attention.selection, top_k=int(top_blocks))
        return dataclasses.replace(attention, selection=selection, dense=False)

    layers = (dataclasses.replace(one, attention=change(one.attention)) for one in config.layers)
    return dataclasses.replace(config, layers=tuple(layers))
