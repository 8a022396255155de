"""What the probes tell one layer. It holds no layer's number, so equal layers share a program."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax.probes.edits import PointEdits, RowEdits
from moejax.probes.functions import Token
from moejax_models.context import Constraints, Step
from moejax_models.points import Points


class ProbedRows(NamedTuple):
    """What the probes know of the T rows of one step.

    Attributes:
        tokens: arrays [T].
        places: int32 [T], each row's place in the window of `BatchProbes`.
        wanted: int32 [max_rows or T], the rows that are recorded, with -1 for none.
        variants: int32 [T, groups], the variant of each group of edits that a row gets, or -1.
    """

    tokens: Token
    places: jax.Array
    wanted: jax.Array
    variants: jax.Array | None


class InputProbes(NamedTuple):
    """What changes the residual stream that enters a layer. What is not in use is None.

    Attributes:
        steering: float32 vectors [B, S, hidden], and bool [B, S], whether each is added here.
        replay: [W, hidden], by place in the window, the values that replace the stream.
    """

    steering: tuple[Any, Any] | None
    edits: PointEdits | None
    replay: Any

    def attach(self, step: Step, rows: ProbedRows) -> Step:
        """Adds these changes to a step's points."""
        edit: Any = self.edits and self.edits.of_rows(rows.variants, rows.tokens)
        if self.steering:
            vectors, is_here = self.steering
            total = jnp.where(is_here[..., None], vectors, 0).sum(1)
            edit = jax.tree_util.Partial(_steer, total[step.sequences], edit)
        point = dataclasses.replace(
            step.point,
            edits=step.point.edits | ({"input": edit} if edit else {}),
            overrides={} if self.replay is None else {"input": self.replay[rows.places]},
        )
        return dataclasses.replace(step, point=point)


def _steer(vectors: jax.Array, edits: RowEdits | None, x: jax.Array) -> jax.Array:
    return edits(x + vectors) if edits else x + vectors


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerProbes:
    """What is recorded and changed inside one layer, for B sequences and a window of W places.

    Attributes:
        banned_experts, top_k, block_preference: this layer's part of the `Rules`, [B, ...].
        pinned_experts, pinned_blocks: its part of the replayed choices, [W, ...].
        recorded: the names of the points that it must report.
        keys: the context that the attention pattern is computed over, or 0 if it is not recorded.
        rows_are_slots: whether row b of the step belongs to sequence b, as in a decode step.
    """

    banned_experts: Any = None
    top_k: Any = None
    block_preference: Any = None
    pinned_experts: Any = None
    pinned_blocks: Any = None
    edits: dict[str, PointEdits] = dataclasses.field(default_factory=dict)
    recorded: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    keys: int = dataclasses.field(default=0, metadata={"static": True})
    rows_are_slots: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def reads_rows(self) -> bool:
        """Whether `attach` needs the step's `ProbedRows`."""
        is_pinned = self.pinned_experts is not None or self.pinned_blocks is not None
        return is_pinned or bool(self.edits or self.keys)

    def attach(self, step: Step, rows: Any) -> Step:
        """Gives a step its constraints and points. `rows` may be None unless `reads_rows`."""

        def by_sequence(array: Any) -> jax.Array | None:
            return array if array is None or self.rows_are_slots else array[step.sequences]

        def by_place(array: Any) -> jax.Array | None:
            return None if array is None else array[rows.places]

        constraints = Constraints(
            by_sequence(self.banned_experts),
            by_sequence(self.top_k),
            by_place(self.pinned_experts),
            self.block_preference,
            by_place(self.pinned_blocks),
        )
        edits: dict[str, Any] = {
            name: own.of_rows(rows.variants, rows.tokens) for name, own in self.edits.items()
        }
        points = Points(edits, self.recorded, {}, rows.wanted if self.keys else None, self.keys)
        return dataclasses.replace(step, constraints=constraints, point=points)
