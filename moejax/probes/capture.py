"""The device's side of probes: hooks for the model's points, and the buffers that capture them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moejax.probes.accumulation import Reduction
from moejax.probes.edits import CallEdits, RowEdits, edits_of_rows
from moejax.probes.functions import Token
from moejax.probes.layer_probes import InputProbes, LayerProbes, ProbedRows
from moejax_kernels import RaggedBatch
from moejax_kernels.errors import ArgumentError
from moejax_kernels.paging import locate
from moejax_models.cache import Cache
from moejax_models.config import ModelConfig, expert_layers
from moejax_models.context import Step
from moejax_models.decoder import Decoder, Output
from moejax_models.layers.selection import sparse_layers
from moejax_models.point_names import Point
from moejax_models.points import point_shapes

# Each point's name, and its layers. If its shape differs among them, each shape has an entry.
RecordedPoints = tuple[tuple[str, tuple[int, ...]], ...]
Buffers = dict[str, Any]  # By a point's name, its values [rows, layers, ...].

SUMS = "sums"  # The only entry of the buffers, if a reduction has summed the rows.
_OUTSIDE_LAYERS = {"input", "logits"}  # These points have programs of their own in prefill.
_SKIPPED = "a module of your own computes that step without it"


def by_buffer(recorded: RecordedPoints) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each entry by its key in the buffers: the point's name, unless an earlier entry has that."""
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, layers in recorded:
        entries[f"{name} from layer {layers[0]}" if name in entries else name] = name, layers
    return entries


class Rules(NamedTuple):
    """What is changed for every token of each of B sequences. What is not in use is None.

    Attributes:
        banned_experts: bool [B, expert layers, experts].
        top_k: int32 [B, expert layers], how many experts a token takes.
        block_preference: int8 [B, sparse layers, blocks], in which 1 forces a block and -1 bans it.
        steering_vectors: float32 [B, S, hidden], which are added to the residual stream.
        steering_layers: int32 [B, S], the layer at which each is added, or -1 for none.
    """

    banned_experts: Any = None
    top_k: Any = None
    block_preference: Any = None
    steering_vectors: Any = None
    steering_layers: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchProbes:
    """Everything that a program is told about recording and intervening.

    Each token that the program may meet has a place in a window of W places.

    Attributes:
        offsets: int32 [B]. Sequence b's token at position p has the place `offsets[b] + p`.
        prompt_lengths: int32 [B].
        wanted: bool [W], whether a token is recorded.
        keys: the longest context that patterns and block scores are recorded over.
        max_rows: in prefill, the wanted rows are packed into this many. Otherwise it is 0.
        replay: earlier values [W, layers, ...] of "moe.experts" and "attention.blocks", which are
            chosen again in rows that are not all -1; and of "input", which replace the stream.
        variants: int32 [B, groups], which variant of each group of `edits` a sequence gets.
        rows_are_slots: whether row b of every step belongs to sequence b, as in the decode loop.
        reduction: if given, its sums are returned in place of the recorded rows.
    """

    offsets: Any
    prompt_lengths: Any
    wanted: Any
    recorded: RecordedPoints = dataclasses.field(default=(), metadata={"static": True})
    keys: int = dataclasses.field(default=0, metadata={"static": True})
    max_rows: int = dataclasses.field(default=0, metadata={"static": True})
    rows_are_slots: bool = dataclasses.field(default=False, metadata={"static": True})
    rules: Rules = dataclasses.field(default_factory=Rules)
    replay: Buffers = dataclasses.field(default_factory=dict)
    edits: CallEdits = dataclasses.field(default_factory=CallEdits)
    variants: Any = None
    reduction: Reduction | None = None

    @property
    def reads_rows(self) -> bool:
        """Whether anything needs `describe_rows`."""
        is_steering = self.rules.steering_vectors is not None
        return is_steering or bool(self.recorded or self.replay or self.edits.groups)

    def describe_rows(self, ids: jax.Array, step: Step) -> ProbedRows:
        """Describes a step's rows, which hold the token ids [T]. No edit changes padding."""
        sequences, positions, is_token = step.sequences, step.positions, step.positions >= 0
        tokens = Token(positions, ids, positions >= self.prompt_lengths[sequences])
        places = self.offsets[sequences] + positions
        is_wanted = is_token & self.wanted[places]
        if self.max_rows:
            wanted = jnp.nonzero(is_wanted, size=self.max_rows, fill_value=-1)[0]
        else:
            wanted = jnp.where(is_wanted, jnp.arange(len(ids)), -1)
        variants = None
        if self.edits.groups:
            variants = jnp.where(is_token[:, None], self.variants[sequences], -1)
        return ProbedRows(tokens, places, wanted, variants)

    def recorded_in(self, layer: int) -> set[str]:
        return {name for name, layers in self.recorded if layer in layers}

    def by_layer(
        self, config: ModelConfig, count: int
    ) -> list[tuple[InputProbes | None, LayerProbes]]:
        """For `count` layers and one more, what changes its input, if anything, and its own probes.

        The arrays may be NumPy's, so that the host can take them apart.
        """
        rules, replay, moes = self.rules, self.replay, expert_layers(config)
        moe_rows, sparse_rows = (
            {layer: row for row, layer in enumerate(layers)}
            for layers in (moes, sparse_layers(config))
        )

        def entering(layer: int) -> InputProbes | None:
            steering = rules.steering_vectors is not None
            probes = InputProbes(
                (rules.steering_vectors, rules.steering_layers == layer) if steering else None,
                self.edits.at(Point(layer, "input")),
                replay["input"][:, layer] if "input" in replay else None,
            )
            return probes if any(part is not None for part in probes) else None

        def inside(layer: int) -> LayerProbes:
            def own(array: Any, rows: dict[int, int]) -> Any:
                return None if array is None or layer not in rows else _column(array, rows[layer])

            edited = sorted(self.edits.names_in(layer) - _OUTSIDE_LAYERS)
            edits: Any = {name: self.edits.at(Point(layer, name)) for name in edited}
            # Edited points are recorded too, which shows whether a user's module has skipped one.
            recorded = frozenset(self.recorded_in(layer).union(edited) - _OUTSIDE_LAYERS)
            banned = own(rules.banned_experts, moe_rows)
            return LayerProbes(
                banned_experts=None if banned is None else banned[:, : moes[layer].experts],
                top_k=own(rules.top_k, moe_rows),
                block_preference=own(rules.block_preference, sparse_rows),
                pinned_experts=own(replay.get("moe.experts"), moe_rows),
                pinned_blocks=own(replay.get("attention.blocks"), sparse_rows),
                edits=edits,
                recorded=recorded,
                keys=self.keys * ("attention.pattern" in recorded),
                rows_are_slots=self.rows_are_slots,
            )

        return [(entering(layer), inside(layer)) for layer in range(count + 1)]

    def logit_edits(self, config: ModelConfig, rows: ProbedRows) -> RowEdits | None:
        edits = self.edits.at(Point(len(config.layers), "logits"))
        return edits.of_rows(rows.variants, rows.tokens) if edits else None

    def to_record(
        self, config: ModelConfig, layer: int, values: Buffers, rows: ProbedRows
    ) -> Buffers:
        """What is recorded of the `values` that a layer reported. Raises if one is missing."""
        for name in self.edits.names_in(layer) - _OUTSIDE_LAYERS - values.keys():
            raise ArgumentError(f"{Point(layer, name)} cannot be edited: {_SKIPPED}")
        kept = {}
        for name in self.recorded_in(layer):
            value = values.get("final" if name == "logits" else name)  # The head comes later.
            if value is None:
                raise ArgumentError(
                    f"to record {Point(layer, name)}, its layer must report it: {_SKIPPED}"
                )
            if name == "attention.block_scores":
                value = value[..., : point_shapes(config, layer, self.keys)[name][-1]]
            is_packed = self.max_rows and name != "attention.pattern"
            kept[name] = gather_rows(value, rows.wanted) if is_packed else value
        return kept


def _column(array: Any, index: int) -> Any:
    """`array[:, index]`. With a static index, XLA would compile a kernel for each layer."""
    if isinstance(array, jax.core.Tracer):
        dynamic = lax.optimization_barrier(jnp.int32(index))
        return lax.dynamic_index_in_dim(array, dynamic, 1, False, allow_negative_indices=False)
    return array[:, index]


@jax.jit
def gather_rows(values: Any, rows: jax.Array) -> Any:
    """A program of its own, so that larger ones are not compiled for every number of rows."""
    return jax.tree.map(lambda array: array[rows], values)


class Probed(NamedTuple):
    """A forward pass, what it recorded, and the edits that its logits are to go through."""

    output: Output
    recorded: Buffers
    logit_edits: RowEdits | None = None


def edited_logits(model: Decoder, hidden: jax.Array, edits: RowEdits | None) -> jax.Array:
    """Final hidden states [T, hidden] -> the point "logits", float32 [T, vocabulary]."""
    return edits(model.logits(hidden)) if edits else model.logits(hidden)


def probed_forward(
    model: Decoder, probes: BatchProbes | None
) -> Callable[[jax.Array, RaggedBatch, Cache], Probed]:
    """The model with the probes, as a function of token ids [T], their batch and the cache.

    A loop calls this before it starts, so that its steps do not take the probes apart again.
    """
    if probes is None:
        return lambda ids, batch, cache: Probed(model(ids, batch, cache), {})
    config, layers = model.config, probes.by_layer(model.config, len(model.layers))

    def forward(ids: jax.Array, batch: RaggedBatch, cache: Cache) -> Probed:
        rows = probes.describe_rows(ids, Step.of(batch, len(ids)))

        def attach(layer: int, step: Step) -> Step:
            entering, inside = layers[layer]
            step = inside.attach(step, rows)
            return entering.attach(step, rows) if entering else step

        output = model(ids, batch, cache, attach)
        kept = [probes.to_record(config, *numbered, rows) for numbered in enumerate(output.points)]
        return Probed(output, collect(model, probes, rows, kept), probes.logit_edits(config, rows))

    return forward


def collect(model: Decoder, probes: BatchProbes, rows: ProbedRows, kept: list[Buffers]) -> Buffers:
    """Stacks by name what was `kept` of each layer, or else sums it with the probes' reduction."""
    packed: Any = rows.wanted if probes.max_rows else slice(None)

    def value_at(layer: int, name: str) -> jax.Array:
        if name != "logits":
            return kept[layer][name]
        edits = edits_of_rows(probes.logit_edits(model.config, rows), packed)
        return edited_logits(model, kept[layer][name], edits)

    if probes.reduction:
        values = [value_at(*point) for point in probes.reduction.points]
        tokens = Token(*(array[packed] for array in rows.tokens))
        return {SUMS: probes.reduction(values, tokens, rows.wanted >= 0)}
    recorded = {}
    for key, (name, layers) in by_buffer(probes.recorded).items():
        values = [value_at(layer, name) for layer in layers]
        if name == "moe.router_logits":  # Pruned layers have fewer, and the host cuts them again.
            most = max(value.shape[1] for value in values)
            values = [jnp.pad(value, ((0, 0), (0, most - value.shape[1]))) for value in values]
        if len({value.shape for value in values}) > 1:
            raise ArgumentError(f"to record {name}, every layer must report it in the same shape")
        recorded[key] = jnp.stack(values, 1)
    return recorded


def empty_buffers(probes: BatchProbes | None, one_step: Callable[[], Probed]) -> Buffers:
    """Zeroed buffers with a row for each place of the window, for a decode loop to record in."""
    if probes is None or not probes.recorded:
        return {}
    shapes, rows = jax.eval_shape(lambda: one_step().recorded), len(probes.wanted)
    return jax.tree.map(lambda row: jnp.zeros((rows, *row.shape[1:]), row.dtype), shapes)


def write_rows(
    buffers: Buffers, rows: Buffers, batch: RaggedBatch, probes: BatchProbes | None
) -> Buffers:
    """Scatters a step's rows into the buffers. A later row replaces a rejected draft token's."""
    if probes is None or not rows:
        return buffers
    sequences, positions = locate(batch, len(next(iter(rows.values()))))
    index = jnp.where(positions >= 0, probes.offsets[sequences] + positions, 2**30)
    return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), buffers, rows)
