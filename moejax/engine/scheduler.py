"""Gives requests their slots and cache pages. It never touches a device array."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

from moejax.engine.page_pool import PagePool, prefix_hashes
from moejax.engine.request import Request
from moejax.engine.runner.inputs import IDLE, Span
from moejax.utils.memory import OutOfMemoryError
from moejax_models.cache import PAGE_SIZE, pages_for


@dataclasses.dataclass(eq=False)
class RunningSequence:
    """A request that has a slot.

    Attributes:
        segments: the request's `segments` when it was admitted.
        segment, position: the segment that is being prefilled, and the next token's position.
    """

    request: Request
    slot: int
    pages: list[int]
    segments: list[list[int]]
    position: int
    segment: int = 0

    def next_span(self, budget: int) -> Span:
        """Takes up to `budget` tokens of one segment that the cache does not hold yet."""
        if not budget or self.segment == len(self.segments):
            return IDLE
        prompt, tokens = self.segments[0], self.segments[self.segment]
        start = self.position - (len(prompt) if self.segment else 0)
        end = min(start + budget, len(tokens))
        following = tokens[end] if end < len(tokens) else None
        span = Span(tokens[start:end], self.position, following, self.request.probe, self.segment)
        self.position += end - start
        if following is None:
            self.segment, self.position = self.segment + 1, len(prompt)
        return span

    def state_copy(self, span: Span, spare: int) -> tuple[int, int] | None:
        """The slots to copy a recurrent state from and to, before `span` is prefilled.

        Every continuation starts from the state after the prompt, which the `spare` slot keeps.
        """
        if len(self.segments) < 3 or not span.segment or span.position > len(self.segments[0]):
            return None
        return (self.slot, spare) if span.segment == 1 else (spare, self.slot)


class Scheduler:
    """Admits requests in order, and reserves pages for `horizon` more tokens of each at a time.

    When the pages run out, the newest request is preempted: its pages are freed, and it waits to be
    prefilled again. The oldest always continues, unless it alone outgrows the cache. Requests are
    taken from the iterable only as they are needed. With a draft model, what the cache holds for a
    token also depends on the `lookahead` tokens after it. Without `shares_prefixes`, every request
    is prefilled from its first token, as a recurrent layer needs.
    """

    def __init__(
        self, requests: Iterable[Request], slots: int, pages: int, horizon: int, lookahead: int = 0,
        shares_prefixes: bool = True,
    ) -> None:  # fmt: skip
        self.slots: list[RunningSequence | None] = [None] * slots
        self._running: list[RunningSequence] = []  # The oldest comes first.
        self._waiting: collections.deque[Request] = collections.deque()
        self._upcoming, self._pool = iter(requests), PagePool(pages)
        self._horizon, self._lookahead, self._shares_prefixes = horizon, lookahead, shares_prefixes

    @property
    def has_waiting(self) -> bool:
        self.prefetch(1)
        return bool(self._waiting)

    def prefetch(self, count: int) -> None:
        """Fills the waiting queue up to `count` requests, which may read and tokenize them."""
        self._waiting.extend(itertools.islice(self._upcoming, max(count - len(self._waiting), 0)))

    def schedule(self) -> bool:
        """Reserves pages for the running requests, and then admits waiting ones that fit.

        Returns whether any request runs. All spans must be prefilled before this is called again.
        """
        for sequence in self._running:  # Preemption shortens the list from its end.
            while sequence.pages and not self._grow(sequence):
                self._waiting.appendleft(self._remove(self._running[-1]))
        while None in self.slots and self.has_waiting and self._admit(self._waiting[0]):
            self._waiting.popleft()
        if self._waiting and not self._running:
            tokens = self._pages_needed(self._waiting[0]) * PAGE_SIZE
            raise OutOfMemoryError(
                f"the free memory cannot hold a cache of {tokens:,} tokens; close another model or "
                "free other arrays"
            )
        return bool(self._running)

    def next_spans(self, budget: int, recorded: int = 2**30) -> list[Span] | None:
        """The next chunk of at most `budget` tokens to prefill, by slot; None if there is none.

        At most `recorded` of the tokens are recorded. The oldest sequences go first, so a shared
        page is written no later than the step that reads it.
        """
        spans = [IDLE] * len(self.slots)
        for sequence in self._running:
            if probe := sequence.request.probe:
                ahead = probe.wanted[sequence.position : len(sequence.segments[0])][:budget]
                if len(wanted := ahead.nonzero()[0]) > recorded:
                    budget = int(wanted[recorded])
                recorded -= min(len(wanted), recorded)
            spans[sequence.slot] = sequence.next_span(budget)
            budget -= len(spans[sequence.slot].tokens)
        return spans if any(span.tokens for span in spans) else None

    def retire(self) -> list[Request]:
        """Frees the slots and pages of the requests that have finished, and returns those."""
        finished = [sequence for sequence in self._running if not sequence.request.decode_state()]
        return list(map(self._remove, finished))

    def _pages_needed(self, request: Request) -> int:
        return pages_for(request.length_after(self._horizon))

    def _grow(self, sequence: RunningSequence) -> bool:
        more = self._pool.allocate(self._pages_needed(sequence.request) - len(sequence.pages))
        sequence.pages += more or []
        return more is not None

    def _admit(self, request: Request) -> bool:
        segments, salt = request.segments(), request.probe.salt if request.probe else 0
        shared = request.shared_tokens() if self._shares_prefixes else []
        hashes = prefix_hashes(shared, self._lookahead, salt)
        # The last token is always computed, since the next one is predicted from its hidden state.
        reusable = min(len(segments[0]) - 1, request.first_read)
        cached = self._pool.match_prefix(hashes[: reusable // PAGE_SIZE])
        pages = self._pool.allocate(self._pages_needed(request), cached)
        if pages is None:
            return False
        self._pool.cache_prefix(pages, hashes)
        slot = self.slots.index(None)
        self.slots[slot] = new = RunningSequence(
            request, slot, pages, segments, len(cached) * PAGE_SIZE
        )
        self._running.append(new)
        return True

    def _remove(self, sequence: RunningSequence) -> Request:
        self._running.remove(sequence)
        self._pool.free(sequence.pages)
        self.slots[sequence.slot], sequence.pages = None, []
        return sequence.request
