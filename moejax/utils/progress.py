"""Progress on stderr, for work that turns out to be long."""

import contextlib
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from huggingface_hub import utils as hub
from tqdm import tqdm

from moejax.utils.display import printable

_PATIENCE, _NOTICE_PATIENCE = 2.0, 1.0  # Seconds of silence before a bar or a notice is shown.
T = TypeVar("T")
_hidden = threading.Event()


def show_progress(shown: bool) -> None:
    """Turns progress bars and notices of compilation off or on, with the Hub's download bars."""
    if shown:
        _hidden.clear()
        hub.enable_progress_bars()
    else:
        _hidden.set()
        hub.disable_progress_bars()


def say(line: str) -> None:
    """Writes a line to stderr, above any progress bar. `show_progress` does not hide it."""
    tqdm.write(printable(line), file=sys.stderr)


def bar(what: str, total: int | None, unit: str, *, hidden: bool = False) -> Any:
    """A progress bar. In a log file, it adds a line only now and then."""
    return tqdm(
        desc=what,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=_PATIENCE,
        mininterval=0.2 if sys.stderr.isatty() else 2,
        miniters=0,
        leave=False,
        disable=hidden or _hidden.is_set(),
    )


@contextlib.contextmanager
def each(what: str, items: Collection[T], unit: str) -> Iterator[Iterator[T]]:
    """The items in turn, with a bar that is gone before any error is shown."""

    def counted() -> Iterator[T]:
        for item in items:
            yield item
            shown.update()

    with bar(what, len(items), unit) as shown:
        yield counted()


class Notice:
    """Says once what is going on, if work whose progress cannot be measured takes over a second."""

    def __init__(self) -> None:
        self._message, self._due = "", 0.0
        self._timer: threading.Timer | None = None

    def start(self, message: str) -> None:
        self._message, self._due = message, time.monotonic() + _NOTICE_PATIENCE
        self._resume()

    def stop(self) -> None:
        """Says nothing from now on, as the user is no longer waiting."""
        if self._timer:
            self._timer.cancel()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside, the user is waiting again for the work that was started."""
        self._resume()
        try:
            yield
        finally:
            self.stop()

    def _resume(self) -> None:
        self.stop()
        if self._message and not _hidden.is_set():
            self._timer = threading.Timer(self._due - time.monotonic(), self._say)
            self._timer.start()

    def _say(self) -> None:
        message, self._message = self._message, ""
        say(message)
