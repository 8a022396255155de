"""What a user asks to record, and the trace that comes of it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from moejax.probes.positions import Positions
from moejax.utils import display
from moejax.utils.arguments import as_tuple
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_models.config import expert_layers
from moejax_models.layers.selection import sparse_layers
from moejax_models.point_names import ModelPoints, Point


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What to record of each token.

    Attributes:
        values: names from `lm.points()`, which may have wildcards, as in "layers.*.input".
        experts: the experts that each MoE layer chose, and their weights.
        blocks: the blocks that each sparse layer chose.
        hidden: the layers whose input, the residual stream, is kept; or "all". The number of
            layers stands for the last layer's output.
        positions: the tokens to record: an index, a slice or a list of indices. Negative ones count
            from the end. By default, all tokens are recorded.
    """

    values: Any = ()
    experts: bool = False
    blocks: bool = False
    hidden: Any = ()
    positions: Any = None


class Recording:
    """A `Record` that has been checked against a model.

    Attributes:
        values, experts, weights, blocks, hidden: the points behind each field of the trace.
    """

    def __init__(self, record: Any, points: ModelPoints) -> None:
        if not isinstance(record, Record):
            raise ArgumentError(f"record takes a moejax.Record; got {record!r:.60}")
        config, layers = points.config, as_tuple(record.hidden)
        if isinstance(record.hidden, str) and record.hidden == "all":
            layers = tuple(range(len(config.layers) + 1))
        for layer in layers:
            check_integer("a layer in hidden, unless it is 'all',", layer, 0, len(config.layers))
        if record.experts and not expert_layers(config):
            raise ArgumentError("experts cannot be recorded: this model has no expert layer")
        if record.blocks and not sparse_layers(config):
            raise ArgumentError("blocks cannot be recorded: this model has no sparse attention")
        moes = expert_layers(config) if record.experts else {}
        sparse = sparse_layers(config) if record.blocks else {}
        self.values = [one for name in as_tuple(record.values) for one in points.find(name)]
        self.experts = [Point(layer, "moe.experts") for layer in moes]
        self.weights = [Point(layer, "moe.weights") for layer in moes]
        self.blocks = [Point(layer, "attention.blocks") for layer in sparse]
        self.hidden = [Point(layer, "input") for layer in sorted(set(map(int, layers)))]
        self.points = [*self.values, *self.hidden, *self.experts, *self.weights, *self.blocks]
        if not self.points:
            raise ArgumentError(
                "this Record asks for nothing; set values, experts, blocks or hidden"
            )
        self.positions = Positions(record.positions)
        self._expert_count = max((moe.experts for moe in moes.values()), default=None)
        self._block_size = next((one.selection.block_size for one in sparse.values()), None)

    def trace(
        self, positions: np.ndarray, token_ids: list[int], tokens: list[str],
        values: Mapping[Point, np.ndarray],
    ) -> "Trace":  # fmt: skip
        """The trace of the tokens at `positions`, from each point's values [tokens, ...]."""

        def by_layer(points: list[Point]) -> dict[int, np.ndarray]:
            return {point.layer: values[point] for point in points}

        def starts(chosen: np.ndarray) -> np.ndarray:
            ordered = np.sort(chosen.view(np.uint32)).view(np.int32)  # This puts -1 last.
            return np.where(ordered < 0, -1, ordered * (self._block_size or 0))

        return Trace(
            positions=positions,
            token_ids=np.array(token_ids, np.int32),
            tokens=tokens,
            values={str(point): values[point] for point in self.values},
            experts=by_layer(self.experts),
            expert_weights=by_layer(self.weights),
            blocks={layer: starts(chosen) for layer, chosen in by_layer(self.blocks).items()},
            hidden=by_layer(self.hidden),
            expert_count=self._expert_count,
            block_size=self._block_size,
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace(display.Report):
    """NumPy arrays by name or by layer number, with a row for each token that was recorded.

    Attributes:
        positions: [tokens], each row's position. Unless the record chose some, row t has t.
        token_ids: int32 [tokens].
        tokens: their texts; or their ids as text, if the model has no tokenizer.
        values: by a point's name, its values [tokens, ...]. Floats are float32.
        experts: int32 [tokens, k], best first, with -1 in an empty place.
        expert_weights: float32 [tokens, k], what each of those experts' outputs is multiplied by.
        blocks: int32 [tokens, KV heads, k], the position at which each chosen block starts, in
            ascending order, and then -1.
        hidden: float32 [tokens, hidden], the residual stream that enters a layer.
        expert_count: the most experts in a layer, if experts were recorded.
        block_size: the number of tokens in a block, if blocks were recorded.
    """

    token_ids: np.ndarray
    tokens: list[str]
    experts: dict[int, np.ndarray]
    expert_weights: dict[int, np.ndarray]
    blocks: dict[int, np.ndarray]
    hidden: dict[int, np.ndarray]
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    positions: Any = None
    expert_count: int | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        if self.positions is None:
            vars(self)["positions"] = np.arange(len(self.token_ids))

    def __len__(self) -> int:
        return len(self.token_ids)

    def expert_load(self) -> dict[int, np.ndarray]:
        """By layer, how many tokens chose each expert: [expert_count]."""
        count = self.expert_count or 0
        return {n: np.bincount(ids[ids >= 0], minlength=count) for n, ids in self.experts.items()}

    def _blocks(self) -> list[display.Block]:
        fields = {n: getattr(self, n) for n in ("experts", "expert_weights", "blocks", "hidden")}
        for name, array in self.values.items():
            parts = re.fullmatch(r"layers\.(\d+)\.(.*)", name)
            key, layer = (f"layers.*.{parts[2]}", int(parts[1])) if parts else (name, None)
            fields.setdefault(f'values["{key}"]', {})[layer] = array
        rows = [["recorded", "layers", "each array"]]
        for name, arrays in fields.items():
            if arrays:
                layers, one = sorted(arrays.keys() - {None}), next(iter(arrays.values()))
                run = len(layers) > 2 and layers[-1] - layers[0] + 1 == len(layers)
                which = f"{layers[0]} to {layers[-1]}" if run else ", ".join(map(str, layers))
                rows.append([name, which, f"{one.dtype} {list(one.shape)}"])
        return [f"A trace of {len(self):,} tokens", rows]
