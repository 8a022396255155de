"""The loop that runs every request: schedule, prefill in chunks, then decode for several steps."""

import contextlib
import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from moejax.engine import scoring
from moejax.engine.call_progress import CallProgress
from moejax.engine.request import GenerationRequest, Request
from moejax.engine.runner.inputs import SlotState, Span, bucket
from moejax.engine.runner.model_runner import ModelRunner
from moejax.engine.scheduler import RunningSequence, Scheduler
from moejax.utils.memory import out_of_memory_named
from moejax_kernels.errors import MoejaxError
from moejax_models.cache import pages_for

Slots = Sequence[RunningSequence | None]


class Engine:
    """Runs one call's requests at a time, since a call may take every page of the cache."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._lock, self._busy = threading.RLock(), False

    def run_all(self, requests: Sequence[Request], streaming: bool = False) -> None:
        """Runs the requests, and shows their progress unless their text is streaming."""
        with contextlib.closing(CallProgress(requests, hidden=streaming)) as shown:
            self.run(requests, len(requests), shown.on_step, shown.on_finish, streaming)

    def run(
        self,
        requests: Iterable[Request],
        count: int,
        on_step: Callable[[Slots, int, int], None],
        on_finish: Callable[[Any], None] = lambda _: None,
        streaming: bool = False,
    ) -> None:
        """Runs up to `count` requests of one kind, each of which must fit the context.

        After each step, `on_step` gets the slots and the tokens that were prefilled and generated.
        In scoring, a model with recurrent layers uses half of its slots, and keeps in the others
        the states after the contexts.
        """
        runner, upcoming = self.runner, iter(requests)
        width = min(bucket(count), runner.limits.max_batch)
        needed = _most_pages(requests, width, runner.limits.max_context)
        with self._in_use(), ThreadPoolExecutor(1) as reader:
            first = list(itertools.islice(upcoming, 1))  # All requests record the same points.
            if runner.is_recurrent and any(isinstance(r, scoring.ScoringRequest) for r in first):
                width = min(width, runner.limits.state_slots // 2)
            decodes = any(isinstance(request, GenerationRequest) for request in first)
            pages = runner.plan_call(width, needed, first[0].probe if first else None, decodes)
            horizon = runner.long_decode * runner.tokens_per_step
            requests = itertools.chain(first, upcoming)
            sharing = runner.lookahead, not runner.is_recurrent
            scheduler = Scheduler(requests, width, pages, horizon, *sharing)
            while scheduler.schedule():
                slots = scheduler.slots
                table = runner.page_table([slot.pages if slot else [] for slot in slots])
                states = _decode_states(slots)
                if any(state and state.state.remaining > 1 for state in states):
                    runner.compile_decode(states, table)  # Prefill compiles and runs meanwhile.
                if streaming:  # A decode of no steps compiles the loop, so the text never stalls.
                    self._decode(slots, table, 0)
                while spans := scheduler.next_spans(runner.chunk_size, runner.recording.rows):
                    generated = self._prefill(slots, spans, table)
                    on_step(slots, sum(len(span.tokens) for span in spans), generated)
                # Only the host can show text, see a stop string, or fill an idle slot.
                urgent = streaming or scheduler.has_waiting
                urgent = urgent or any(slot.request.has_stop_strings for slot in slots if slot)
                prefetching = reader.submit(scheduler.prefetch, width)
                steps = runner.short_decode if urgent else runner.long_decode
                generated = self._decode(slots, table, steps)
                prefetching.result()
                on_step(slots, 0, generated)
                for request in scheduler.retire():
                    runner.copier.wait()
                    on_finish(request)

    def unembed(self, residual: np.ndarray) -> np.ndarray:
        """A residual stream [tokens, hidden] -> float32 logits [tokens, vocabulary]."""
        with self._in_use():
            return self.runner.unembed(residual)

    @contextlib.contextmanager
    def changing_model(self) -> Iterator[None]:
        """Inside, no call runs, and the engine keeps no replaced weight alive."""
        with self._lock, out_of_memory_named():
            if self._busy:
                raise MoejaxError("this model is running; on_text cannot change it")
            self.runner.forget_arrays()
            yield

    def close(self) -> None:
        with self._lock:
            if self._busy:
                raise MoejaxError("this model is running; on_text cannot close it")
            self.runner.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Makes other threads wait until this call is over."""
        with self._lock, out_of_memory_named():
            if self._busy:
                raise MoejaxError("this model is already running; on_text cannot call it")
            self._busy = True
            try:
                with self.runner.one_call():
                    yield
            finally:
                self._busy = False

    def _prefill(self, slots: Slots, spans: list[Span], table: np.ndarray) -> int:
        """Prefills a chunk, and samples for the prompts that it completes. Returns their number."""
        if self.runner.is_recurrent:
            copies = (s.state_copy(spans[s.slot], len(slots) + s.slot) for s in slots if s)
            self.runner.copy_states(list(filter(None, copies)))
        chunk = self.runner.prefill(spans, table)
        requests = [slot.request if slot else None for slot in slots]
        scoring.read_out(chunk, spans, requests)
        ready = [r if span.ends_prompt else None for r, span in zip(requests, spans, strict=True)]
        states = [request.decode_state() if request else None for request in ready]
        return _deliver(ready, self.runner.sample(chunk, states)) if any(states) else 0

    def _decode(self, slots: Slots, table: np.ndarray, steps: int) -> int:
        """Decodes up to `steps` steps without returning to the host. Returns the new tokens."""
        requests, states = [slot and slot.request for slot in slots], _decode_states(slots)
        return _deliver(requests, self.runner.decode(states, table, steps)) if any(states) else 0


def _decode_states(slots: Slots) -> list[SlotState | None]:
    return [slot.request.decode_state() if slot else None for slot in slots]


def _most_pages(requests: Iterable[Request], slots: int, max_context: int) -> int:
    """The most pages that the slots can fill. Requests that are not read yet may be any length."""
    if not isinstance(requests, Sequence):
        return slots * pages_for(max_context)
    return sum(heapq.nlargest(slots, (pages_for(one.length_after(2**31)) for one in requests)))


def _deliver(requests: Sequence[Any], results: Sequence[Sequence[Any]]) -> int:
    """Gives each slot's request its `Sampled` results, and returns how many tokens they took."""
    return sum(
        request.extend(*sampled)
        for request, each in zip(requests, results, strict=True)
        if isinstance(request, GenerationRequest)
        for sampled in each
    )
