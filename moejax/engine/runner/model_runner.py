"""Owns a model's KV cache, and calls the compiled programs for the engine."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.engine.runner import compile_cache, head, inputs, programs
from moejax.engine.runner.flat_model import Flattener
from moejax.engine.runner.head import Chunk
from moejax.engine.runner.inputs import IDLE, SlotState, Span, decode_inputs, padded
from moejax.engine.runner.limits import (
    CHUNK_BUCKETS,
    MAX_DECODE_STEPS,
    PREFILL_CHUNK,
    Limits,
    RecordingLimits,
    chunk_with_scores,
    pages_for_call,
    recording_limits,
)
from moejax.engine.runner.prefill import Prefilled, prefill
from moejax.engine.runner.program import Program, only_traced
from moejax.engine.runner.sampling import Samples
from moejax.engine.runner.spmd import new_cache
from moejax.probes.capture import BatchProbes, gather_rows
from moejax.probes.request_probe import RequestProbe
from moejax.probes.windows import (
    RowCopier,
    SlotWindow,
    batch_probes,
    distribute_rows,
    with_bans,
    with_routes,
)
from moejax_kernels.errors import MoejaxError
from moejax_models.cache import pages_for
from moejax_models.config import has_recurrent_layers
from moejax_models.decoder import Decoder

_MIN_COPIED_ROWS = 32  # Each number of rows compiles a gather, so short prompts share one.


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


class ModelRunner:
    """Allocates the cache on first use, or for each call: see `Limits`.

    Attributes:
        min_chunk, max_chunk: the range of a prefill step's tokens, padded to a power of two.
        chunk_buckets: the sizes that an accelerator pads to, unless probes shorten the chunks.
        short_decode, long_decode: the steps between two visits to the host, when it does and when
            it does not have anything to do.
        tokens_per_step: the most tokens that a slot generates in one step.
        chunk_size: the most tokens that a prefill step of the current call takes.
        recording: what one program of the current call may record.
        copier: brings the decode loop's recordings to the host. Wait for it before reading them.
        warm_up: the end of any tracing that began while the weights were downloading.
        lookahead: how many later tokens the cache's entry for a token depends on.
        is_recurrent: whether some layers keep a state for each slot in place of pages.
    """

    def __init__(self, model: Decoder, limits: Limits) -> None:
        self.limits, self.tokens_per_step, self.lookahead = limits, 1, 0
        self.is_recurrent = has_recurrent_layers(model.config)
        # A CPU pays for padding and takes long over a step; an accelerator pays for each visit.
        on_cpu = jax.default_backend() == "cpu"
        self.min_chunk, self.max_chunk = (16, 512) if on_cpu else (512, PREFILL_CHUNK)
        self.chunk_buckets = () if on_cpu else CHUNK_BUCKETS
        self.short_decode, self.long_decode = (1, 16) if on_cpu else (8, MAX_DECODE_STEPS)
        self._flatten: Flattener | None = Flattener(model)
        # These are weak, so that the weights of a module that the user replaces are freed.
        arrays = (leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array))
        self._loaded = list(map(weakref.ref, arrays))
        self._flat: Any = None
        self._cache: Any = None
        self._pages, self._decode_sizes = limits.pages, set[tuple[int, int]]()
        self.chunk_size, self.recording = self.max_chunk, RecordingLimits()
        self.copier = RowCopier()
        self.warm_up: Future[None] | None = None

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
            if self.warm_up:
                self.warm_up.exception()
            with compile_cache.enabled():
                yield
        finally:
            self._flat, self._cache = None, None if self.limits.per_call else self._cache
            self.copier.wait()

    def plan_call(self, slots: int, needed: int, probe: RequestProbe | None, decodes: bool) -> int:
        """Bounds what one program records, and sizes the cache for up to `needed` pages."""
        self.chunk_size, self.recording, reserved = self.max_chunk, RecordingLimits(), 0
        if probe and (score_bytes := probe.call.score_bytes):
            self.chunk_size, reserved = chunk_with_scores(
                self.limits, score_bytes, self.min_chunk, self.max_chunk
            )
        if probe and probe.call.recorded:
            sizes = probe.call.row_bytes(self.model.dtype), self.chunk_size
            step_rows = slots * self.tokens_per_step * decodes
            is_summed = probe.call.accumulator is not None
            self.recording = recording_limits(self.limits, *sizes, step_rows, is_summed)
            reserved += self.recording.bytes
        devices = self.model.options.parallel.devices
        self._pages = pages_for_call(self.limits, needed, reserved, devices)
        return self._pages

    def page_table(self, pages: Sequence[Sequence[int]]) -> np.ndarray:
        return padded(pages, pages_for(self.limits.max_context), 0)

    def prefill(self, spans: Sequence[Span], table: np.ndarray) -> Chunk:
        """Puts a chunk of tokens in the cache, and records what their probes ask for."""
        windows, tokens, batch, padded_spans, probes = self._prefill_inputs(spans, table)
        self.copier.wait()
        cache, done = self._prefill(self._take_cache(), tokens, batch, padded_spans, probes)
        jax.block_until_ready(done.last)
        self._cache, last_rows = cache, batch.starts[1 : len(spans) + 1] - 1
        recorded, used = done.recorded, inputs.bucket(int(batch.starts[-1]), _MIN_COPIED_ROWS)
        if recorded and used < len(tokens) and not (probes.max_rows or probes.reduction):
            recorded = gather_rows(recorded, np.arange(used))  # The padding stays on the device.
        distribute_rows(windows, recorded, is_packed=bool(probes.max_rows))
        return Chunk(self._flat, done.output.hidden, done.last, last_rows, done.logit_edits)

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copies the recurrent state of the first slot in each pair to the second."""
        if copies:
            pairs = padded([*copies, *[()] * (self.limits.state_slots - len(copies))], 2, 0)
            arguments = self._take_cache(), pairs, np.int32(len(copies))
            (self._cache,) = programs.copy_states(self._flat.whole, *arguments)

    def sample(self, chunk: Chunk, slots: Sequence[SlotState | None]) -> list[list[Sampled]]:
        """Samples each slot's first token from the prompt's last hidden state."""
        state, sampling, _ = decode_inputs(slots, self.model.config.vocab_size)
        edits, count = chunk.edits_of(chunk.last_rows), state.num_generated
        samples = programs.first_token(self._flat.whole, chunk.last, edits, sampling, count)
        samples = jax.device_get(samples)
        return [[as_sampled(samples, slice(slot, slot + 1))] for slot in range(len(slots))]

    def compile_decode(self, slots: Sequence[SlotState | None], table: np.ndarray) -> None:
        """Starts to compile sampling and the decode loop, if none has this size yet.

        `sample` and `decode` wait for that.
        """
        size = len(slots), self._pages
        # The processes of a mesh must compile their programs in the same order.
        if size not in self._decode_sizes and self._flat.whole.mesh is None:
            self._decode_sizes.add(size)
            self._cache = self._take_cache()
            _, *args = self._decode_inputs(slots, table, 0)
            program, *models = self._decode_program()
            with only_traced(Program.start_compiling):
                self._trace_first_token(slots)
                program(*models, self._cache, *args)

    def decode(
        self, slots: Sequence[SlotState | None], table: np.ndarray, steps: int
    ) -> list[list[Sampled]]:
        """Runs the decode loop, which blocks this thread until it ends."""
        steps = min(steps, self.recording.steps)
        windows, *args = self._decode_inputs(slots, table, steps)
        program, *models = self._decode_program()
        cache, results, buffers = program(*models, self._take_cache(), *args)
        results = jax.tree.map(lambda array: array[:steps], jax.device_get(results))
        self._cache = cache
        self.copier.start(windows, buffers)
        return [self._sampled(results, number) if slot else [] for number, slot in enumerate(slots)]

    def unembed(self, residual: np.ndarray) -> np.ndarray:
        """A residual stream [T, hidden] -> float32 logits [T, vocabulary]."""
        return head.unembed(self._flat, residual.astype(self.model.dtype))

    def trace_first_call(self) -> None:
        """Calls the programs that continue one short prompt. It must run inside `only_traced`."""
        with self.one_call():
            self._pages, table = self.limits.small_pages, self.page_table([[]])
            cache = jax.eval_shape(self._new_cache)
            programs.decode(self._flat.whole, cache, *self._decode_inputs([None], table, 0)[1:])
            self._prefill(cache, *self._prefill_inputs([Span([0])], table)[1:])
            self._trace_first_token([None])

    def _trace_first_token(self, slots: Sequence[SlotState | None]) -> None:
        config = self.model.config
        state, sampling, _ = decode_inputs(slots, config.vocab_size)
        last = jax.ShapeDtypeStruct((self.limits.max_batch, config.hidden_size), self.model.dtype)
        programs.first_token(self._flat.whole, last, None, sampling, state.num_generated)

    def _prefill_inputs(self, spans: Sequence[Span], table: np.ndarray) -> tuple[Any, ...]:
        """The slots' windows, and then the arguments of `_prefill` that follow the cache.

        Idle slots pad the batch to `max_batch`, so that its programs serve any number of prompts.
        """
        slots, idle = len(spans), self.limits.max_batch - len(spans)
        spans, table = [*spans, *[IDLE] * idle], np.pad(table, ((0, idle), (0, 0)))
        tokens, batch = inputs.prefill_inputs(spans, table, self._min_padded_size(spans))
        windows = [
            SlotWindow(span.probe, span.position, row, len(span.tokens))
            for span, row in zip(spans, batch.starts.tolist(), strict=False)
        ]
        rows = min(self._recorded_rows(windows[:slots]), self.recording.rows)
        probes = batch_probes(windows, len(tokens), rows if rows < len(tokens) else 0)
        return windows[:slots], tokens, batch, spans, self._with_defaults(probes)

    def _min_padded_size(self, spans: Sequence[Span]) -> int:
        """The chunk's bucket, or a smaller size if the call's probes leave no memory for that."""
        count = sum(len(span.tokens) for span in spans)
        bucket = next((size for size in self.chunk_buckets if size >= count), 0)
        return max(min(bucket, self.chunk_size, self.recording.rows), self.min_chunk)

    def _recorded_rows(self, windows: Sequence[SlotWindow]) -> int:
        """The rows to pack a chunk's recording into. Each number is compiled, so there are few."""
        wanted = sum(len(window.wanted()) for window in windows if window.probe)
        is_recording = any(window.probe and window.probe.call.recorded for window in windows)
        if not is_recording or wanted == sum(window.size for window in windows):
            return 2**30
        return next(rows for n in itertools.count() if (rows := 16 * 8**n) >= wanted)

    def _decode_inputs(
        self, slots: Sequence[SlotState | None], table: np.ndarray, steps: int
    ) -> tuple[Any, ...]:
        """The slots' windows, and then the decode loop's arguments that follow the cache."""
        state, sampling, stops = decode_inputs(slots, self.model.config.vocab_size)
        places, most = self.recording.steps * self.tokens_per_step, steps * self.tokens_per_step
        windows = [
            SlotWindow(slot.probe if slot else None, int(length) - 1, number * places, most)
            for number, (slot, length) in enumerate(zip(slots, state.length, strict=True))
        ]
        probes = self._with_defaults(batch_probes(windows, places * len(slots)), with_routes)
        return windows, state, table, sampling, stops, np.int32(steps), probes

    def _with_defaults(self, probes: BatchProbes, *more: Callable[..., BatchProbes]) -> BatchProbes:
        """Adds what is cheap enough to be in every program. A changed model may not support it."""
        for add in (with_bans, *more) if self._flat.is_stock else ():
            probes = add(probes, self._flat.config)
        return probes

    def _open(self) -> Flattener:
        if self._flatten is None:
            raise MoejaxError("this model is closed; load it again")
        return self._flatten

    def _take_cache(self) -> Any:
        """The cache, for a program to consume. If that fails, the next call makes a new one."""
        cache, self._cache = self._cache or self._new_cache(), None
        return cache

    # A `SpeculativeRunner` overrides the rest.

    def _new_cache(self) -> Any:
        sizes = self._pages, self.limits.state_slots
        return new_cache(Decoder.empty_cache, sizes, self._flat.whole)

    def _prefill(
        self, cache: Any, tokens: Any, batch: Any, spans: Sequence[Span], probes: BatchProbes
    ) -> tuple[Any, Prefilled]:
        done = prefill(self._flat, cache, tokens, batch, probes)
        return done.output.cache, done

    def _decode_program(self) -> tuple[Any, ...]:
        """The decode loop, and the models that are its first arguments."""
        return programs.decode, self._flat.whole

    def _sampled(self, results: Any, slot: int) -> list[Sampled]:
        return [as_sampled(results, (slice(None), slot))]
