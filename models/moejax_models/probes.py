"""What a forward pass writes down, and what it is told to change, as arrays in a compiled program.

Arrays count the expert layers and the sparse layers by themselves, in order. The residual stream
has a place before each layer, and one more after the last.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.errors import ArgumentError, check_integer
from moejax_models.config import ModelConfig, MoeConfig


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What to record of each token.

    Attributes:
        experts: each expert layer's choices and their weights.
        blocks: each sparse layer's choices.
        hidden: the layers whose input, the residual stream, is kept; or "all". The number of
            layers stands for the last one's output.
    """

    experts: bool = False
    blocks: bool = False
    hidden: Any = ()

    def on(self, config: ModelConfig) -> "Record":
        """With `hidden` as a sorted tuple. Raises if the model lacks something that it asks for."""
        places: Any = self.hidden
        if isinstance(places, str) and places == "all":
            places = range(len(config.layers) + 1)
        places = list(places) if isinstance(places, Iterable) else [places]
        for place in places:
            check_integer("a layer in hidden, unless it is 'all',", place, 0, len(config.layers))
        if self.experts and not expert_layers(config):
            raise ArgumentError("experts cannot be recorded: this model has no expert layer")
        if self.blocks and not sparse_layers(config):
            raise ArgumentError("blocks cannot be recorded: this model has no sparse attention")
        if not (self.experts or self.blocks or places):
            raise ArgumentError("this Record asks for nothing; set experts, blocks or hidden")
        hidden = tuple(sorted(set(map(int, places))))
        return Record(experts=bool(self.experts), blocks=bool(self.blocks), hidden=hidden)


def expert_layers(config: ModelConfig) -> list[int]:
    return [n for n, one in enumerate(config.layers) if isinstance(one.feed_forward, MoeConfig)]


def sparse_layers(config: ModelConfig) -> list[int]:
    attentions = enumerate(layer.attention for layer in config.layers)
    return [n for n, attention in attentions if attention.indexer and not attention.dense]


class Tape(NamedTuple):
    """A row for each of R tokens. What is not in use is None.

    Attributes:
        experts: int32 [R, expert layers, k], with -1 in an empty place.
        weights: float32, likewise.
        blocks: int32 [R, sparse layers, KV heads, k], with -1 in an empty place.
        hidden: [R, places, hidden].
    """

    experts: Any = None
    weights: Any = None
    blocks: Any = None
    hidden: Any = None


class Rules(NamedTuple):
    """What is changed for every token of each of B sequences. What is not in use is None.

    Attributes:
        banned: bool [B, expert layers, E].
        keep: int32 [B, expert layers], how many experts a token takes.
        prefer: int8 [B, sparse layers, blocks]: 1 forces a block, and -1 bans it.
        vectors: float32 [B, S, hidden], which are added to the residual stream.
        places: int32 [B, S], where each is added; -1 is nowhere.
    """

    banned: Any = None
    keep: Any = None
    prefer: Any = None
    vectors: Any = None
    places: Any = None


class LayerEdits(NamedTuple):
    """One layer's arguments to `route` and `select_blocks`, and its pinned blocks [T, heads, k]."""

    banned: jax.Array | None = None
    keep: jax.Array | None = None
    experts: jax.Array | None = None
    prefer: jax.Array | None = None
    blocks: jax.Array | None = None


class Probes(NamedTuple):
    """Everything that a program is told about recording and intervening.

    Attributes:
        offsets: int32 [B]. Sequence b's token at position p has row `offsets[b] + p` of a tape.
        replay: choices to pin, in rows that are not all -1; and a residual stream for every place.
    """

    record: Record | None
    offsets: Any
    rules: Rules
    replay: Tape

    def edits(
        self, config: ModelConfig, layer: int, sequence: jax.Array, positions: jax.Array
    ) -> LayerEdits:
        """For the rows whose sequences and positions [T] these are."""

        def pick(array: Any, layers: Sequence[int], rows: Any) -> jax.Array | None:
            if array is None or layer not in layers:
                return None
            return array[rows, layers.index(layer)]

        moes, sparse = expert_layers(config), sparse_layers(config)
        row = self.offsets[sequence] + positions
        return LayerEdits(
            pick(self.rules.banned, moes, sequence),
            pick(self.rules.keep, moes, sequence),
            pick(self.replay.experts, moes, row),
            pick(self.rules.prefer, sparse, slice(None)),
            pick(self.replay.blocks, sparse, row),
        )

    @property
    def change_the_stream(self) -> bool:
        return self.rules.vectors is not None or self.replay.hidden is not None

    def steer(self, x: jax.Array, place: int, sequence: jax.Array) -> jax.Array:
        """The residual stream [T, hidden], with the vectors of this place."""
        if self.rules.vectors is None:
            return x
        vectors = jnp.where((self.rules.places == place)[..., None], self.rules.vectors, 0).sum(1)
        return (x + vectors[sequence]).astype(x.dtype)

    def patch(
        self, x: jax.Array, place: int, sequence: jax.Array, positions: jax.Array
    ) -> jax.Array:
        """The replayed residual stream [T, hidden] in place of `x`, if there is one."""
        if self.replay.hidden is None:
            return x
        return self.replay.hidden[self.offsets[sequence] + positions, place].astype(x.dtype)
