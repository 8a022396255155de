"""What a user asks to change, checked against a model and turned into arrays."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from moejax.probes.capture import Buffers, Rules
from moejax.probes.edits import edit_digests
from moejax.probes.functions import Token
from moejax.probes.recording import Trace
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_models.cache import PAGE_SIZE, pages_for
from moejax_models.config import ModelConfig, expert_layers
from moejax_models.layers.selection import sparse_layers
from moejax_models.point_names import ModelPoints


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Intervention:
    """Changes to every token of a request, those of its prompt included.

    Each attribute except `edit` and `replay` takes a dict by layer number. Those other than `steer`
    also take one value for every layer. In a model that selects tokens, a block is one token.

    Attributes:
        edit: by a name from `lm.points()`, which may have wildcards, a JAX function `(x, token)`
            that returns a new value for one token's float32 `x`. The token has the scalars
            `position`, `id` and `generated`.
        ban_experts: experts that are never chosen, as ids or as a boolean mask: [experts], or
            [layers, experts] with a row for each of the model's layers.
        top_k: how many experts a token takes, from 0 to the model's own number.
        replay: a trace, whose experts and blocks are chosen again at its positions.
        force_blocks: positions, whose blocks every later query attends to.
        ban_blocks: positions, whose blocks no query in another block attends to.
        steer: a vector [hidden] that is added to the residual stream as it enters a layer.
    """

    edit: Mapping[str, Callable[[Any, Token], Any]] | None = None
    ban_experts: Any = None
    top_k: Any = None
    replay: Trace | None = None
    force_blocks: Any = None
    ban_blocks: Any = None
    steer: Mapping[int, Any] | None = None


def summary(given: Intervention, points: ModelPoints) -> dict[str, Any]:
    """What an intervention sets, as JSON values. A function or a long array becomes a digest."""

    def brief(value: Any) -> Any:
        if isinstance(value, Trace):
            return {
                name: brief(getattr(value, name)) for name in ("experts", "blocks", "positions")
            }
        if isinstance(value, Mapping):
            return {str(layer): brief(own) for layer, own in value.items()}
        array = _array("an intervention", value)
        return (
            array.tolist() if array.size <= 32 else hashlib.sha256(array.tobytes()).hexdigest()[:16]
        )

    fields = {name: value for name, value in vars(given).items() if value is not None}
    return {
        name: edit_digests(value, points) if name == "edit" else brief(value)
        for name, value in fields.items()
    }


@dataclasses.dataclass(frozen=True)
class FieldsInUse:
    """What any intervention of a call sets. All of the call's requests get arrays for these.

    Attributes:
        steering_vectors: the most vectors that one intervention adds, or 0 if none steers.
    """

    ban_experts: bool
    top_k: bool
    blocks: bool
    steering_vectors: int
    replayed_experts: bool
    replayed_blocks: bool

    @classmethod
    def of(cls, interventions: Sequence[Intervention]) -> "FieldsInUse":
        def given(*names: str) -> list[Any]:
            values = (getattr(one, name) for one in interventions for name in names)
            return [value for value in values if value is not None]

        traces, steering = given("replay"), given("steer")
        for trace in traces:
            if not isinstance(trace, Trace) or not (trace.experts or trace.blocks):
                raise ArgumentError(
                    f"replay takes a trace with experts or blocks; got {trace!r:.60}"
                )
        for vectors in steering:
            if not isinstance(vectors, Mapping):
                raise ArgumentError(f"steer takes a dict of vectors by layer; got {vectors!r:.60}")
        return cls(
            ban_experts=bool(given("ban_experts")),
            top_k=bool(given("top_k")),
            blocks=bool(given("force_blocks", "ban_blocks")),
            steering_vectors=max((len(vectors) or 1 for vectors in steering), default=0),
            replayed_experts=any(trace.experts for trace in traces),
            replayed_blocks=any(trace.blocks for trace in traces),
        )


def rules_of(
    given: Intervention, used: FieldsInUse, config: ModelConfig, max_context: int
) -> Rules:
    """The rules for one sequence, with an array for each field that is in use."""
    rules = Rules()
    if used.ban_experts:
        rules = rules._replace(banned_experts=expert_mask("ban_experts", given.ban_experts, config))
    if used.top_k:
        layers, moe = _moes("top_k", config)
        keep = np.full(len(layers), moe.routing.top_k, np.int32)
        for row, value in _by_layer("top_k", given.top_k, layers):
            check_integer("an intervention's top_k", value, 0, moe.routing.top_k)
            keep[row] = value
        rules = rules._replace(top_k=keep)
    if used.blocks:
        rules = rules._replace(block_preference=_preferences(given, config, max_context))
    if used.steering_vectors:
        vectors, at = _steering(given.steer, config, used.steering_vectors)
        rules = rules._replace(steering_vectors=vectors, steering_layers=at)
    return rules


def replay_of(given: Intervention, used: FieldsInUse, config: ModelConfig) -> Buffers:
    """The choices to pin, with a row for each position that has any."""
    trace, replay = given.replay, {}
    if used.replayed_experts:
        layers, moe = _moes("replay", config)
        own = trace.experts if trace else {}
        if trace and own and trace.expert_count not in (None, moe.experts):
            raise ArgumentError(
                f"replay's trace is of a model with {trace.expert_count} experts, and this one "
                f"has {moe.experts}"
            )
        ids = _rows("replay's experts", own, layers, (moe.routing.top_k,), moe.experts)
        replay["moe.experts"] = _unrepeated("an expert", ids)
    if used.replayed_blocks:
        layers, attention = _sparse("replay", config)
        rule, own = attention.selection, trace.blocks if trace else {}
        if trace and own and trace.block_size not in (None, rule.block_size):
            raise ArgumentError(
                f"replay's trace has blocks of {trace.block_size} tokens, and this model's have "
                f"{rule.block_size}"
            )
        starts = _rows("replay's blocks", own, layers, (attention.selections, rule.top_k), 2**31)
        replay["attention.blocks"] = _unrepeated("a block", starts // rule.block_size)
    if trace is None or np.array_equal(trace.positions, np.arange(len(trace.positions))):
        return replay
    return {name: _at_positions(rows, trace.positions) for name, rows in replay.items()}


def _at_positions(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Spreads the rows of a trace of some positions over all, with -1 at the others."""
    spread = np.full((positions.max() + 1, *rows.shape[1:]), -1, np.int32)
    spread[positions[: len(rows)]] = rows[: len(positions)]
    return spread


def expert_mask(name: str, given: Any, config: ModelConfig) -> np.ndarray:
    """The experts that an argument names, as bool [expert layers, the most experts in a layer]."""
    (layers, largest), moes = _moes(name, config), expert_layers(config)
    if not isinstance(given, Mapping | None):
        given = _array(name, given)
        if given.ndim == 2 and given.dtype == bool:
            if len(given) != len(config.layers):
                raise ArgumentError(
                    f"a mask in {name} needs a row for each of {len(config.layers)} layers; "
                    f"got {len(given)}"
                )
            given = {layer: given[layer] for layer in layers}
    mask = np.zeros((len(layers), largest.experts), bool)
    for row, value in _by_layer(name, given, layers):
        ids, count = _array(name, value), moes[layers[row]].experts
        is_mask = ids.dtype == bool and ids.shape == (count,)
        mask[row, np.flatnonzero(ids) if is_mask else _indices(name, ids, count)] = True
    return mask


def _preferences(given: Intervention, config: ModelConfig, max_context: int) -> np.ndarray:
    layers, attention = _sparse("forcing or banning blocks", config)
    rule, reach = attention.selection, pages_for(max_context) * PAGE_SIZE
    prefer = np.zeros((len(layers), -(-reach // rule.block_size)), np.int8)
    for name, wish in (("force_blocks", 1), ("ban_blocks", -1)):
        for row, value in _by_layer(name, getattr(given, name), layers):
            blocks = _indices(name, _array(name, value), max_context) // rule.block_size
            if (prefer[row, blocks] == -wish).any():
                raise ArgumentError(f"a block of layer {layers[row]} is both forced and banned")
            prefer[row, blocks] = wish
    room = rule.top_k - rule.first_blocks - rule.local_blocks
    if (most := (prefer[:, rule.first_blocks :] > 0).sum(1).max()) > room:
        raise ArgumentError(f"force_blocks names {most} blocks, and a query has room for {room}")
    return prefer


def _steering(given: Any, config: ModelConfig, count: int) -> tuple[np.ndarray, np.ndarray]:
    vectors = np.zeros((count, config.hidden_size), np.float32)
    layers = np.full(count, -1, np.int32)
    for row, (layer, value) in enumerate(_by_layer("steer", given, range(len(config.layers) + 1))):
        with np.errstate(over="ignore"):  # What overflows float32 is refused just below.
            vector = _array("steer", value).astype(np.float32)
        if vector.shape != (config.hidden_size,) or not np.isfinite(vector).all():
            raise ArgumentError(
                f"steer takes finite vectors of shape ({config.hidden_size},), and the one for "
                f"layer {layer} is not; it has shape {vector.shape}"
            )
        vectors[row], layers[row] = vector, layer
    return vectors, layers


def _rows(
    name: str, arrays: Any, layers: Sequence[int], shape: tuple[int, ...], end: int
) -> np.ndarray:
    """Arrays [tokens, *shape] by layer -> [tokens, layers, *shape], with -1 where none is given."""
    given = {row: _array(name, value) for row, value in _by_layer(name, arrays, layers)}
    for array in given.values():
        if array.shape[1:] != shape:
            raise ArgumentError(
                f"{name} have shape {array.shape}, and this model chooses {shape} for each token"
            )
    out = np.full((max(map(len, given.values()), default=0), len(layers), *shape), -1, np.int32)
    for row, array in given.items():
        out[: len(array), row] = _integers(name, array, end, least=-1)
    return out


def _unrepeated(what: str, choices: np.ndarray) -> np.ndarray:
    ordered = np.sort(choices)
    if ((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0)).any():
        raise ArgumentError(f"replay gives a token {what} twice")
    return choices


def _by_layer(name: str, given: Any, layers: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Yields the index of each value's layer within `layers`, and that value."""
    if given is None:
        return
    by_layer = given if isinstance(given, Mapping) else dict.fromkeys(layers, given)
    for layer, value in by_layer.items():
        if isinstance(layer, bool | np.bool_) or layer not in layers:
            raise ArgumentError(
                f"{name} cannot apply to layer {layer!r}; the first that it can is {layers[0]}, "
                f"and the last {layers[-1]}"
            )
        yield layers.index(layer), value


def _array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(sorted(value) if isinstance(value, set | frozenset) else value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biufV":  # NumPy takes bfloat16 for the last kind.
        raise ArgumentError(f"{name} takes numbers; got {value!r:.60}")
    is_list = isinstance(value, list | tuple | set | frozenset)
    if is_list and array.dtype != bool and not {bool, np.bool_}.isdisjoint(map(type, value)):
        raise ArgumentError(f"{name} is ambiguous: {value!r:.60} mixes booleans and numbers")
    return array


def _indices(name: str, array: np.ndarray, end: int) -> np.ndarray:
    """Expert ids or positions below `end`. Refuses what may have been meant as something else."""
    if array.ndim > 1:
        raise ArgumentError(
            f"{name} is ambiguous: an array of shape {array.shape} could hold pairs, ranges or a "
            "row for each layer; give a flat list for every layer, or a dict of them by layer"
        )
    indices = _integers(name, array, end)
    if indices.size > 1:
        binary, full = indices.max() <= 1, indices.size == end
        repeats = np.unique(indices).size < indices.size
        if (binary and full) or (repeats and (binary or full)):
            mask = ", or a mask with dtype bool" if name in ("ban_experts", "prune") else ""
            raise ArgumentError(
                f"{name} is ambiguous: {indices[:64].tolist()!s:.60} could be indices or a mask; "
                f"give each index once, as np.flatnonzero(mask) does{mask}"
            )
    return indices


def _integers(name: str, array: np.ndarray, end: int, least: int = 0) -> np.ndarray:
    wrong = array[(array < least) | (array >= end)] if array.dtype.kind in "iu" else array.ravel()
    if wrong.size:
        raise ArgumentError(f"{name} must be integers from {least} to {end - 1}; got {wrong[0]}")
    return array.astype(np.int32)


def _moes(name: str, config: ModelConfig) -> tuple[list[int], Any]:
    """The expert layers, and the config of one with the most experts."""
    if not (layers := expert_layers(config)):
        raise ArgumentError(f"{name} needs an expert layer, and this model has none")
    return list(layers), max(layers.values(), key=lambda moe: moe.experts)


def _sparse(name: str, config: ModelConfig) -> tuple[list[int], Any]:
    if not (layers := list(sparse_layers(config))):
        raise ArgumentError(f"{name} needs sparse attention, and this model has none")
    return layers, config.layers[layers[0]].attention
