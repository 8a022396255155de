"""What the kinds of sparse attention have in common: an indexer, and a rule for what it selects."""

import dataclasses

from moejax_kernels import Selection
from moejax_models.config import AttentionConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseConfig(AttentionConfig):
    """Attention over the blocks that an indexer selects. A block may be a single token.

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

    def selection_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the indexer's points, in a context of `keys` tokens."""
        shapes: dict[str, tuple[int, ...]] = {
            "attention.block_scores": (self.selections, -(-keys // self.selection.block_size)),
            "attention.blocks": (self.selections, self.selection.top_k),
        }
        return shapes if self.selects else {}

    def tokens_read(self, context: int) -> int:
        budget = self.selection.top_k * self.selection.block_size
        return context if self.dense else min(context, budget)
