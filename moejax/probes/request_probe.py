"""The host's side of probes: what one call and each of its requests record and change."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from moejax.probes.accumulation import Accumulator
from moejax.probes.capture import Buffers, RecordedPoints, Rules, by_buffer
from moejax.probes.edits import CallEdits, group_edits
from moejax.probes.intervention import FieldsInUse, Intervention, replay_of, rules_of
from moejax.probes.positions import Positions
from moejax.probes.recording import Record, Recording, Trace
from moejax.utils.memory import OutOfMemoryError, free_on_host, show_bytes
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import ArgumentError
from moejax_kernels.powers import next_power_of_2
from moejax_models.point_names import ModelPoints, Point

# The points that are as wide as the context, and those that have four bytes in any model.
_OVER_KEYS = "attention.pattern", "attention.block_scores"
_FOUR_BYTES = {*_OVER_KEYS, "attention.blocks", "attention.log_decay", "attention.beta"}
_FOUR_BYTES |= {"moe.router_logits", "moe.experts", "moe.weights"}


class Job(NamedTuple):
    """A request to be probed: its prompt's length, and the most tokens that it may generate."""

    prompt_length: int
    intervention: Intervention | None = None
    max_new_tokens: int = 0

    @property
    def max_length(self) -> int:
        """The most tokens that go through the model. The last generated one never does."""
        return self.prompt_length + max(self.max_new_tokens - 1, 0)


@dataclasses.dataclass(eq=False)
class CallProbes:
    """What all the requests of one call have in common.

    Attributes:
        keys: the context over which patterns and block scores are computed, or 0 if none are.
    """

    points: ModelPoints
    token_text: Callable[[int], str]
    recording: Recording | None
    accumulator: Accumulator | None
    edits: CallEdits
    recorded: RecordedPoints
    keys: int

    @functools.cached_property
    def buffers(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The name and the layers of what each buffer holds, by its key."""
        return by_buffer(self.recorded)

    def row_bytes(self, dtype: Any, keys: int | None = None) -> int:
        """The size of what is recorded of one token, where the activations have this dtype."""
        total = 0
        for name, layers in self.recorded:
            shape = self.points.shape(Point(layers[0], name), self.keys if keys is None else keys)
            itemsize = 4 if name in (*_FOUR_BYTES, "logits") else jnp.dtype(dtype).itemsize
            total += len(layers) * math.prod(shape) * itemsize
        return total

    @property
    def score_bytes(self) -> int:
        """The size of a token's block scores in one layer, or 0 if none are recorded or edited.

        A layer computes them over the longest context, however few of them are kept.
        """
        recorded = (Point(layers[0], name) for name, layers in self.recorded)
        watched = itertools.chain(recorded, *self.edits.points)
        shapes = (self.points.shape(one) for one in watched if one.name == "attention.block_scores")
        return 4 * max(map(math.prod, shapes), default=0)


@dataclasses.dataclass(eq=False)
class RequestProbe:
    """What is recorded and changed for one request.

    Attributes:
        wanted: bool [the request's most tokens], whether a position is recorded.
        replay: has a row for each position of the sequence.
        variants: int32 [groups], which variant of each group of the call's edits it gets.
        salt: requests share the prefix cache only if this is the same.
    """

    call: CallProbes
    prompt_length: int
    wanted: np.ndarray
    rules: Rules
    replay: Buffers
    variants: np.ndarray
    salt: int
    _rows: list[tuple[np.ndarray, Buffers]] = dataclasses.field(default_factory=list, init=False)

    def append(self, positions: np.ndarray, rows: np.ndarray, buffers: Buffers) -> None:
        """Copies the buffers' `rows`, in place of any earlier ones for those `positions`."""
        length = len(self.wanted)
        own = {key: self._cut(key, buffers[key], length)[rows] for key in self.call.buffers}
        self._rows.append((positions, own))

    def trace(self, token_ids: Sequence[int]) -> Trace | None:
        """Gives up the recorded rows as the trace of the tokens that went through the model."""
        call, length = self.call, len(token_ids)
        if call.recording is None:
            return None
        positions, values = call.recording.positions.of(length), dict[Point, np.ndarray]()
        for key, (name, layers) in call.buffers.items():
            stacked = self._collect(key, positions, length)
            values |= {Point(n, name): array for n, array in zip(layers, stacked, strict=True)}
        for point in values:
            if point.name == "moe.router_logits":
                values[point] = values[point][:, : call.points.shape(point)[0]]
        self._rows.clear()
        ids = [token_ids[position] for position in positions]
        return call.recording.trace(positions, ids, list(map(call.token_text, ids)), values)

    def _collect(self, key: str, positions: np.ndarray, length: int) -> np.ndarray:
        """One buffer's values [layers, positions, ...], with floats as float32."""
        name, layers = self.call.buffers[key]
        shape = self.call.points.shape(Point(layers[0], name), length)
        if self._rows and name not in _OVER_KEYS:  # A user's module may report another shape.
            shape = self._rows[0][1][key].shape[2:]
        dtype = np.int32 if name in ("moe.experts", "attention.blocks") else np.float32
        distinct, order = np.unique(positions, return_inverse=True)
        whole = np.empty((len(layers), len(distinct), *shape), dtype)
        row_at = np.full(len(self.wanted), -1)
        row_at[distinct] = np.arange(len(distinct))
        for held, buffers in self._rows:
            rows = row_at[held]
            values = self._cut(key, buffers[key], length)[rows >= 0]
            whole[:, rows[rows >= 0]] = values.swapaxes(0, 1)
        return whole if np.array_equal(distinct, positions) else whole[:, order]

    def _cut(self, key: str, rows: np.ndarray, length: int) -> np.ndarray:
        """Cuts a value that is as wide as the context to a sequence of `length` tokens."""
        name, layers = self.call.buffers[key]
        if name not in _OVER_KEYS:
            return rows
        return rows[..., : self.call.points.shape(Point(layers[0], name), length)[-1]]


def make_probes(
    points: ModelPoints, tokenizer: Tokenizer | None, jobs: Sequence[Job],
    record: Record | None = None, accumulator: Accumulator | None = None,
) -> list[RequestProbe | None]:  # fmt: skip
    """A probe for each job, all with arrays of the same shapes; or all None, if none needs one."""
    for job in jobs:
        if not isinstance(job.intervention, Intervention | None):
            raise ArgumentError(
                f"intervention takes a moejax.Intervention; got {job.intervention!r:.60}"
            )
    if record is None and accumulator is None and not any(job.intervention for job in jobs):
        return [None] * len(jobs)
    recording, nothing = None if record is None else Recording(record, points), Intervention()
    distinct = list(dict.fromkeys(job.intervention or nothing for job in jobs))
    used, config = FieldsInUse.of(distinct), points.config
    edits, variants = group_edits([one.edit for one in distinct], points)
    arrays = {
        one: (rules_of(one, used, config, points.max_context), replay_of(one, used, config), own, n)
        for n, (one, own) in enumerate(zip(distinct, variants, strict=True))
    }

    @functools.cache  # Decoding every token anew would take longer than all the rest of a trace.
    def token_text(token: int) -> str:
        if tokenizer is None:
            return str(token)
        return tokenizer.decode([token], clean_up_tokenization_spaces=False)

    @functools.cache
    def wanted(least: int, most: int) -> np.ndarray:
        if recording is None and accumulator is None:
            return np.zeros(0, bool)
        return (recording.positions if recording else Positions(None)).possible(least, most)

    read = recording.points if recording else accumulator.reduction.points if accumulator else ()
    keys = 0
    if any(point.name in _OVER_KEYS for point in read):
        keys = max(job.max_length for job in jobs)
        if recording:  # A trace is cut to its length, so few widths need to be compiled.
            keys = min(max(next_power_of_2(keys), 128), points.max_keys)
    recorded = _by_name_and_shape(read, points)
    call = CallProbes(points, token_text, recording, accumulator, edits, recorded, keys)
    probes = [
        RequestProbe(
            call,
            job.prompt_length,
            wanted(job.prompt_length, job.max_length),
            *arrays[job.intervention or nothing],
        )
        for job in jobs
    ]
    if recording:
        # Replies may end early. Only `values` can be so large that it is not worth waiting to see.
        ends = [None if recording.values else probe.prompt_length for probe in probes]
        _check_fits_host(
            call, [probe.wanted[:end] for probe, end in zip(probes, ends, strict=True)]
        )
    return list(probes)


def _by_name_and_shape(read: Sequence[Point], points: ModelPoints) -> RecordedPoints:
    """Router logits stay together, since those of pruned layers are padded."""
    groups: dict[tuple[str, Any], list[int]] = {}
    for point in sorted(set(read), key=lambda point: (point.name, point.layer)):
        shape = None if point.name == "moe.router_logits" else points.shape(point)
        groups.setdefault((point.name, shape), []).append(point.layer)
    return tuple((name, tuple(layers)) for (name, _), layers in groups.items())


def _check_fits_host(call: CallProbes, masks: Sequence[np.ndarray]) -> None:
    """Raises unless the host can hold the traces of the positions that the masks mark."""
    row_bytes = functools.cache(functools.partial(call.row_bytes, np.float32))
    sizes = [int(mask.sum()) * row_bytes(len(mask) * bool(call.keys)) for mask in masks]
    needed, free = sum(sizes) + max(sizes), free_on_host()  # A trace is a copy of its rows.
    if free is not None and needed > free:
        raise OutOfMemoryError(
            f"recording {' and '.join(dict(call.recorded))} needs "
            f"{show_bytes(needed)}, and this machine has {show_bytes(free)} free; ask for fewer "
            "layers, positions, prompts or new tokens, or sum them with lm.accumulate"
        )
