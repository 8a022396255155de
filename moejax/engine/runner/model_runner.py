"""Owns a model's KV cache, and calls the compiled programs for the engine."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.engine.runner import inputs, programs
from moejax.engine.runner.flat_model import Flattener
from moejax.engine.runner.inputs import SlotState, Span, bucket, decode_inputs, padded
from moejax.engine.runner.limits import (
    LOGIT_ROWS,
    MAX_DECODE_STEPS,
    PREFILL_CHUNK,
    Limits,
    RecordingLimits,
    pages_for_call,
    recording_limits,
)
from moejax.engine.runner.sampling import Samples
from moejax.engine.runner.spmd import new_cache
from moejax.probes.capture import BatchProbes
from moejax.probes.edits import RowEdits, edits_of_rows
from moejax.probes.request_probe import RequestProbe
from moejax.probes.windows import SlotWindow, batch_probes, distribute_rows
from moejax.utils import progress
from moejax_kernels.errors import MoejaxError
from moejax_models.cache import pages_for
from moejax_models.decoder import Decoder
from moejax_models.point_names import Point


class Sampled(NamedTuple):
    """One slot's new tokens, which include `accepted` of the `drafted` draft tokens.

    `top` has the likeliest tokens [tokens, n] and their log-probabilities, if they were asked for.
    """

    tokens: list[int]
    logprobs: list[float]
    top: tuple[np.ndarray, np.ndarray] | None = None
    drafted: int = 0
    accepted: int = 0


def as_sampled(samples: Samples, index: Any) -> Sampled:
    """The samples on the host that `index` picks."""
    tokens, logprobs, *top = (array[index] for array in samples if array is not None)
    return Sampled(tokens.tolist(), logprobs.tolist(), tuple(top) or None)


class Prefilled(NamedTuple):
    """A chunk after its prefill.

    Attributes:
        hidden: the final hidden states [T, hidden].
        last, last_rows: each slot's last one [B, hidden], and its row [B].
        logit_edits: the edits of the rows' logits, if there are any.
    """

    hidden: jax.Array
    last: jax.Array
    last_rows: np.ndarray
    logit_edits: RowEdits | None


class ModelRunner:
    """Allocates the cache on first use, or for each call: see `Limits`.

    Attributes:
        min_chunk, max_chunk: the range of a prefill step's padded number of tokens.
        short_decode, long_decode: the steps between two visits to the host, when it does and when
            it does not have anything to do.
        tokens_per_step: the most tokens that a slot generates in one step.
        recording: what one program of the current call may record.
        lookahead: how many later tokens the cache's entry for a token depends on.
    """

    def __init__(self, model: Decoder, limits: Limits) -> None:
        self.limits, self.tokens_per_step, self.lookahead = limits, 1, 0
        # A CPU pays for padding and takes long over a step; an accelerator pays for each visit.
        on_cpu = jax.default_backend() == "cpu"
        self.min_chunk, self.max_chunk = (16, 512) if on_cpu else (512, PREFILL_CHUNK)
        self.short_decode, self.long_decode = (1, 16) if on_cpu else (8, MAX_DECODE_STEPS)
        self._flatten: Flattener | None = Flattener(model)
        # These are weak, so that the weights of a module that the user replaces are freed.
        self._loaded = [weakref.ref(array) for array in jax.tree.leaves(model)]
        self._flat: Any = None
        self._cache: Any = None
        self._pages, self._compiled = limits.pages, set[str]()
        self.recording = RecordingLimits()

    @property
    def model(self) -> Decoder:
        return self._open().model

    @property
    def loaded_arrays(self) -> list[jax.Array | None]:
        """The model's arrays as they were loaded, with None for any that has since been freed."""
        return [ref() for ref in self._loaded]

    def forget_arrays(self) -> None:
        """Drops the flattened model, which the next call makes again."""
        self._flatten = Flattener(self.model)

    def close(self) -> None:
        """Frees the cache and the loaded weights, whoever else still refers to them."""
        for array in jax.tree.leaves((self._cache, self.loaded_arrays)):
            array.delete()
        self._flatten = self._cache = None

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Inside, the programs run on the model as it is now."""
        self._flat = self._open()()
        try:
            yield
        finally:
            self._flat, self._cache = None, None if self.limits.per_call else self._cache

    def plan_call(self, slots: int, probe: RequestProbe | None, decodes: bool) -> int:
        """Bounds what one program records, and returns the number of pages that this leaves."""
        self.recording = RecordingLimits()
        if probe and probe.call.recorded:
            sizes = probe.call.row_bytes(self.model.dtype), self.max_chunk
            step_rows = slots * self.tokens_per_step * decodes
            is_summed = probe.call.accumulator is not None
            self.recording = recording_limits(self.limits, *sizes, step_rows, is_summed)
        devices = self.model.options.parallel.devices
        self._pages = pages_for_call(self.limits, slots, self.recording.bytes, devices)
        return self._pages

    def page_table(self, pages: Sequence[Sequence[int]]) -> np.ndarray:
        return padded(pages, pages_for(self.limits.max_context), 0)

    def prefill(self, spans: Sequence[Span], table: np.ndarray) -> Prefilled:
        """Puts a chunk of tokens in the cache, and records what their probes ask for."""
        tokens, batch = inputs.prefill_inputs(spans, table, self.min_chunk)
        windows = [
            SlotWindow(span.probe, span.position, int(row), len(span.tokens))
            for span, row in zip(spans, batch.starts, strict=False)
        ]
        rows = min(self._recorded_rows(windows), self.recording.rows)
        probes = batch_probes(windows, len(tokens), rows if rows < len(tokens) else 0)
        what = f"prefill for {len(tokens)} tokens, batch {len(spans)}"
        hidden, last = self._run(what, self._prefill, windows, probes, tokens, batch, spans)
        edits = self._logit_edits(probes, tokens, spans) if probes else None
        return Prefilled(hidden, last, np.asarray(batch.starts)[1:] - 1, edits)

    def sample(self, chunk: Prefilled, slots: Sequence[SlotState | None]) -> list[list[Sampled]]:
        """Samples each slot's first token from the prompt's last hidden state."""
        state, sampling, _ = decode_inputs(slots, self.model.config.vocab_size)
        edits = edits_of_rows(chunk.logit_edits, chunk.last_rows)
        samples = programs.first_token(self._flat, chunk.last, edits, sampling, state.num_generated)
        samples = jax.device_get(samples)
        return [[as_sampled(samples, slice(slot, slot + 1))] for slot in range(len(slots))]

    def decode(
        self, slots: Sequence[SlotState | None], table: np.ndarray, steps: int
    ) -> list[list[Sampled]]:
        """Runs the decode loop, which blocks this thread until it ends."""
        state, sampling, stops = decode_inputs(slots, self.model.config.vocab_size)
        steps = min(steps, self.recording.steps)
        places, most = self.recording.steps * self.tokens_per_step, steps * self.tokens_per_step
        windows = [
            SlotWindow(slot.probe if slot else None, int(length) - 1, number * places, most)
            for number, (slot, length) in enumerate(zip(slots, state.length, strict=True))
        ]
        what, args = f"the decode loop for batch {len(slots)}", (state, table, sampling, stops)
        probes = batch_probes(windows, places * len(slots))
        (results,) = self._run(what, self._decode, windows, probes, *args, np.int32(steps))
        results = jax.tree.map(lambda array: array[:steps], jax.device_get(results))
        return [self._sampled(results, number) if slot else [] for number, slot in enumerate(slots)]

    def logits(self, chunk: Prefilled, count: int) -> np.ndarray:
        """The float32 logits [count, vocabulary] of a chunk's first rows."""
        return self._in_host_array(
            count, lambda rows: programs.logits(self._flat, *_gather(chunk, rows))
        )

    def unembed(self, residual: np.ndarray) -> np.ndarray:
        """A residual stream [T, hidden] -> float32 logits [T, vocabulary]."""
        x = residual.astype(self.model.dtype)
        return self._in_host_array(len(x), lambda rows: programs.unembed(self._flat, x[rows]))

    def token_logprobs(
        self, chunk: Prefilled, rows: np.ndarray, tokens: np.ndarray
    ) -> tuple[list[float], list[bool]]:
        """Each token's log-probability after its row of a chunk, and whether it is the argmax."""
        logprobs, greedy = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
        for part, some in _in_batches(rows):
            targets = np.resize(tokens[part], len(some))
            results = programs.token_logprobs(self._flat, *_gather(chunk, some), targets)
            logprobs[part], greedy[part] = (a[: len(rows[part])] for a in jax.device_get(results))
        return logprobs.tolist(), greedy.tolist()

    def _in_host_array(self, count: int, logits: Callable[[np.ndarray], jax.Array]) -> np.ndarray:
        """Collects the logits of `count` rows, of which the device holds only some at a time."""
        out = np.empty((count, self.model.config.vocab_size), np.float32)
        for part, rows in _in_batches(np.arange(count, dtype=np.int32)):
            out[part] = np.asarray(logits(rows))[: len(out[part])]
        return out

    def _recorded_rows(self, windows: Sequence[SlotWindow]) -> int:
        """The rows to pack a chunk's recording into. Each number is compiled, so there are few."""
        wanted = sum(len(window.wanted()) for window in windows if window.probe)
        is_recording = any(window.probe and window.probe.call.recorded for window in windows)
        if not is_recording or wanted == sum(window.size for window in windows):
            return 2**30
        return next(rows for n in itertools.count() if (rows := 16 * 8**n) >= wanted)

    def _logit_edits(
        self, probes: BatchProbes, tokens: Any, spans: Sequence[Span]
    ) -> RowEdits | None:
        """The edits of a chunk's logits, for the programs that apply the head."""
        lengths = [len(span.tokens) for span in spans]
        slots = np.repeat(np.arange(len(spans), dtype=np.int32), lengths)
        positions = np.arange(len(slots), dtype=np.int32) - probes.offsets[slots]
        described = probes.tokens(tokens[: len(slots)], slots, positions)
        return probes.edits_at(Point(len(self.model.config.layers), "logits"), slots, described)

    def _open(self) -> Flattener:
        if self._flatten is None:
            raise MoejaxError("this model is closed; load it again")
        return self._flatten

    def _run(
        self, what: str, program: Callable[..., Any], windows: list[SlotWindow],
        probes: BatchProbes | None, *args: Any,
    ) -> list[Any]:  # fmt: skip
        """Calls a program that consumes the cache. If it fails, the next call makes a new cache."""
        cache, self._cache = self._cache or self._new_cache(), None
        is_new = what not in self._compiled
        with progress.notice(f"Compiling {what}...") if is_new else contextlib.nullcontext():
            cache, *results, buffers = program(cache, *args, probes)
        self._compiled.add(what)
        jax.block_until_ready(results)
        self._cache = cache
        distribute_rows(windows, buffers, is_packed=bool(probes and probes.max_rows))
        return results

    # A `SpeculativeRunner` overrides the rest.

    def _new_cache(self) -> Any:
        return new_cache(Decoder.empty_cache, (self._pages,), self._flat)

    def _prefill(self, cache: Any, tokens: Any, batch: Any, spans: Any, probes: Any) -> Any:
        return programs.prefill(self._flat, cache, tokens, batch, probes)

    def _decode(self, cache: Any, *args: Any) -> Any:
        return programs.decode(self._flat, cache, *args)

    def _sampled(self, results: Any, slot: int) -> list[Sampled]:
        return [as_sampled(results, (slice(None), slot))]


def _gather(chunk: Prefilled, rows: np.ndarray) -> tuple[jax.Array, RowEdits | None]:
    """Some rows' final hidden states, and the edits of their logits."""
    return programs.gather_rows(chunk.hidden, rows), edits_of_rows(chunk.logit_edits, rows)


def _in_batches(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of at most LOGIT_ROWS of `rows`, each with its rows padded to a power of two."""
    for first in range(0, len(rows), LOGIT_ROWS):
        part = slice(first, first + LOGIT_ROWS)
        yield part, np.resize(rows[part], bucket(len(rows[part]), 16))
