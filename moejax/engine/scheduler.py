"""Hands out slots and cache pages to requests. It never touches a device array."""

import collections
import dataclasses
from collections.abc import Iterable

from moejax.engine.request import Request
from moejax_models.cache import PAGE_SIZE


@dataclasses.dataclass
class Running:
    """A request that has a slot: its pages, and how much of its prompt they hold."""

    request: Request
    pages: list[int]
    prefilled: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Scheduler:
    """Admits requests in order, each with all the pages it may need, so none ever runs out."""

    def __init__(self, requests: Iterable[Request], slots: int, pages: int) -> None:
        self.waiting = collections.deque(requests)
        self.slots: list[Running | None] = [None] * slots
        self._free = list(range(pages))

    def refill(self) -> bool:
        """Gives finished requests' slots and pages to waiting ones. Returns whether any runs."""
        for slot, running in enumerate(self.slots):
            if running and running.request.finish_reason:
                self._free += running.pages
                self.slots[slot] = None
        while self.waiting and None in self.slots:
            request = self.waiting[0]
            needed = pages_for(len(request.prompt) + request.settings.max_new_tokens)
            if needed > len(self._free):
                break
            pages = [self._free.pop() for _ in range(needed)]
            self.slots[self.slots.index(None)] = Running(self.waiting.popleft(), pages)
        return any(self.slots)

    def next_chunk(self, room: int) -> list[list[int]]:
        """Takes up to `room` prompt tokens that are not cached yet, and lists them by slot."""
        chunk = []
        for running in self.slots:
            tokens = []
            if running:
                end = min(running.prefilled + room, len(running.request.prompt))
                tokens = running.request.prompt[running.prefilled : end]
                running.prefilled = end
            room -= len(tokens)
            chunk.append(tokens)
        return chunk
