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
from moejax.engine.programs import FlatModel
from moejax.engine.request import Request
from moejax.engine.scheduler import Running, Scheduler, pages_for
from moejax.memory import Limits, out_of_memory_named
from moejax_kernels.errors import MoejaxError
from moejax_models.cache import Cache
from moejax_models.decoder import Decoder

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
        self._lock, self._busy = threading.RLock(), False
        self._compiled: set[str] = set()

    def generate(self, requests: Sequence[Request], streaming: bool = False) -> None:
        """Fills in every request. Each must fit the context."""
        width = min(bucket(len(requests)), self.limits.max_batch)
        scheduler = Scheduler(requests, width, self.limits.pages)
        total = sum(len(r.prompt) + r.settings.max_new_tokens for r in requests)
        watched = streaming or any(r.settings.stop for r in requests)
        bar = progress.bar("Generating", total, "tok", hidden=streaming)
        with self._in_use() as model, bar:
            while scheduler.refill():
                slots = scheduler.slots
                table = self._page_table([s.pages if s else [] for s in slots])
                if streaming:  # A trip of no steps compiles the loop, so the text never stalls.
                    self._decode(model, slots, table, 0)
                while any(chunk := scheduler.next_chunk(self.most_chunk)):
                    lengths = [s.prefilled if s else 0 for s in slots]
                    _, last = self._prefill(model, chunk, lengths, table)
                    bar.update(sum(map(len, chunk)) + self._first_tokens(model, slots, last))
                # Only the host can show text, see a stop string, or fill an idle slot.
                steps = self.short_trip if watched or scheduler.waiting else self.long_trip
                bar.update(self._decode(model, slots, table, steps))

    def logits(self, prompt: list[int]) -> np.ndarray:
        """The logits after each token of a prompt that fits: float32 [tokens, vocabulary]."""
        out = np.empty((len(prompt), self.model.config.vocab_size), np.float32)
        table = self._page_table([range(pages_for(len(prompt)))])
        with self._in_use() as model, progress.bar("Computing logits", len(prompt), "tok") as bar:
            for start in range(0, len(prompt), self.most_chunk):
                chunk = prompt[start : start + self.most_chunk]
                hidden = np.asarray(self._prefill(model, [chunk], [start + len(chunk)], table)[0])
                for row in range(0, len(chunk), _HEAD_ROWS):
                    logits = np.asarray(programs.head(model, hidden[row : row + _HEAD_ROWS]))
                    count = min(_HEAD_ROWS, len(chunk) - row)
                    out[start + row : start + row + count] = logits[:count]
                    bar.update(count)
        return out

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[FlatModel]:
        """Makes other threads wait, since a call takes every page of the cache for its own."""
        with self._lock, out_of_memory_named():
            if self._busy:
                raise MoejaxError("this model is already running; on_text cannot call it")
            self._busy = True
            try:
                yield FlatModel(*jax.tree.flatten(self.model))
            finally:
                self._busy = False

    def _page_table(self, pages: Sequence[Sequence[int]]) -> Any:
        return padded(pages, pages_for(self.limits.max_context), 0)

    def _prefill(
        self, model: FlatModel, chunk: list[list[int]], lengths: list[int], table: Any
    ) -> list[jax.Array]:
        tokens, batch = prefill_inputs(chunk, lengths, table, self.least_chunk)
        what = f"prefill for {len(tokens)} tokens, batch {len(chunk)}"
        return self._run(what, programs.prefill, model, tokens, batch)

    def _first_tokens(
        self, model: FlatModel, slots: Sequence[Running | None], last: jax.Array
    ) -> int:
        """Samples for the prompts that the last chunk completed."""
        ready = [
            s if s and s.prefilled == len(s.request.prompt) and not s.request.token_ids else None
            for s in slots
        ]
        if not any(ready):
            return 0
        _, sampling, _ = decode_inputs(ready, self.model.config.vocab_size)
        tokens, logprobs = jax.device_get(programs.first_token(model, last, sampling))
        return _deliver(ready, tokens[None], logprobs[None])

    def _decode(
        self, model: FlatModel, slots: Sequence[Running | None], table: Any, steps: int
    ) -> int:
        """Makes one trip through the decode loop."""
        state, sampling, stops = decode_inputs(slots, self.model.config.vocab_size)
        if not state.budget.any():
            return 0
        args = (state, table, sampling, stops, np.int32(steps))
        results = self._run(
            f"the decode loop for batch {len(table)}", programs.decode, model, *args
        )
        return _deliver(slots, *(result[:steps] for result in jax.device_get(results)))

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


def _deliver(slots: Sequence[Running | None], tokens: np.ndarray, logprobs: np.ndarray) -> int:
    """Gives the requests their tokens [steps, B]. Returns how much budget that settles."""
    settled = 0
    for running, *results in zip(slots, tokens.T.tolist(), logprobs.T.tolist(), strict=True):
        if running is None or running.request.finish_reason:
            continue
        request = running.request
        budget = request.settings.max_new_tokens - len(request.token_ids)
        for token, logprob in zip(*results, strict=True):
            request.add(token, logprob)
            if request.finish_reason:
                break
        settled += budget if request.finish_reason else len(tokens)
    return settled
