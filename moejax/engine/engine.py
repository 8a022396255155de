"""Runs requests: the host schedules, then the device prefills and decodes for a trip, in turn."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from moejax import progress
from moejax.engine import programs
from moejax.engine.inputs import bucket, decode_inputs, padded, prefill_inputs
from moejax.engine.request import Request
from moejax.engine.scheduler import Scheduler, pages_for
from moejax.memory import Limits, out_of_memory_named
from moejax_models.decoder import Cache, Decoder

_HEAD_ROWS = 256  # Rows of logits that are on the device at once.


class Engine:
    """Owns a model's cache, which it allocates on first use."""

    def __init__(self, model: Decoder, limits: Limits) -> None:
        self.model, self.limits = model, limits
        on_cpu = jax.default_backend() == "cpu"
        # A CPU pays for padding and takes long over a step; an accelerator pays for each trip.
        self.least_chunk, self.most_chunk = (16, 512) if on_cpu else (128, 8192)
        self.short_trip, self.long_trip = (1, 16) if on_cpu else (8, programs.MOST_STEPS)
        self._cache: Cache | None = None
        self._lock = threading.Lock()
        self._compiled: set[str] = set()

    def generate(self, requests: Sequence[Request], streaming: bool = False) -> None:
        """Fills in every request. Each must fit the context."""
        width = min(bucket(len(requests)), self.limits.max_batch)
        scheduler = Scheduler(requests, width, self.limits.pages)
        total = sum(len(r.prompt) - 1 + r.settings.max_new_tokens for r in requests)
        stop_strings = any(r.settings.stop for r in requests)
        with self._in_use() as model, progress.bar("Generating", total, "tok", hidden=streaming) as bar:
            while scheduler.refill():
                slots = scheduler.slots
                table = self._page_table([s.pages if s else [] for s in slots])
                while any(chunk := scheduler.next_chunk(self.most_chunk)):
                    self._prefill(model, chunk, [s.prefilled if s else 0 for s in slots], table)
                    bar.update(sum(map(len, chunk)))
                # Only the host can show text, see a stop string, or fill an idle slot.
                watched = streaming or stop_strings or scheduler.waiting
                steps = self.short_trip if watched else self.long_trip
                bar.update(self._decode(model, scheduler, table, steps))

    def logits(self, prompt: list[int]) -> np.ndarray:
        """The logits after each token of a prompt that fits: float32 [tokens, vocabulary]."""
        out = np.empty((len(prompt), self.model.config.vocab_size), np.float32)
        table = self._page_table([range(pages_for(len(prompt)))])
        with self._in_use() as model, progress.bar("Computing logits", len(prompt), "tok") as bar:
            for start in range(0, len(prompt), self.most_chunk):
                chunk = prompt[start : start + self.most_chunk]
                hidden = np.asarray(self._prefill(model, [chunk], [start + len(chunk)], table))
                for row in range(0, len(chunk), _HEAD_ROWS):
                    logits = np.asarray(programs.head(model, hidden[row : row + _HEAD_ROWS]))
                    count = min(_HEAD_ROWS, len(chunk) - row)
                    out[start + row : start + row + count] = logits[:count]
                    bar.update(count)
        return out

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[programs.FlatModel]:
        with self._lock, out_of_memory_named():
            yield programs.FlatModel(*jax.tree.flatten(self.model))

    def _page_table(self, pages: Sequence[Sequence[int]]) -> Any:
        return padded(pages, pages_for(self.limits.max_context), 0)

    def _prefill(
        self, model: programs.FlatModel, chunk: list[list[int]], lengths: list[int], table: Any
    ) -> jax.Array:
        tokens, batch = prefill_inputs(chunk, lengths, table, self.least_chunk)
        what = f"prefill for {len(tokens)} tokens, batch {len(chunk)}"
        return self._run(what, programs.prefill, model, tokens, batch)[0]

    def _decode(self, model: programs.FlatModel, scheduler: Scheduler, table: Any, steps: int) -> int:
        """Makes one trip, and returns how much of the requests' budgets it settled."""
        slots, sampling, stops = decode_inputs(scheduler.slots, self.model.config.vocab_size)
        what = f"the decode loop for batch {len(table)}"
        results = self._run(what, programs.decode, model, slots, table, sampling, stops, np.int32(steps))
        tokens, logprobs = (result[:steps].T.tolist() for result in jax.device_get(results))
        settled = 0
        for slot, running in enumerate(scheduler.slots):
            if running:
                request = running.request
                for token, logprob in zip(tokens[slot], logprobs[slot], strict=True):
                    if not request.finish_reason:
                        request.add(token, logprob)
                settled += int(slots.budget[slot]) if request.finish_reason else steps
        return settled

    def _run(self, what: str, program: Callable[..., Any], model: Any, *args: Any) -> list[Any]:
        """Calls a program that consumes the cache. If it fails, the next call makes a new cache."""
        cache, self._cache = self._cache or self.model.empty_cache(self.limits.pages), None
        first = what not in self._compiled
        with progress.notice(f"Compiling {what}...") if first else contextlib.nullcontext():
            cache, *results = program(model, cache, *args)
        self._compiled.add(what)
        jax.block_until_ready(results)
        self._cache = cache
        return results
