"""Compiles the programs of a first `generate` while a checkpoint downloads.

Lowering holds Python's lock, which a thread that reads and places weights would wait for after
every tensor. So it runs only during a download, which is also when nothing has been compiled yet.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from moejax.engine.runner.limits import Limits
from moejax.engine.runner.model_runner import ModelRunner
from moejax.engine.runner.program import Program, only_traced
from moejax_models.decoder import Decoder

_PATIENCE = 3.0  # Seconds. Files that have been downloaded before are found sooner than this.
_TRACER = ThreadPoolExecutor(1, "moejax-tracer")


@contextlib.contextmanager
def warming_up(abstract: Decoder, limits: Limits) -> Iterator[Future[None]]:
    """Lowers programs in another thread, and yields the end of that work, which may come later.

    No program is begun after the block, so a script that exits waits for little. A failure is
    ignored, since the call that needs the program compiles it again, and then says why.
    """
    is_over = threading.Event()

    def start(program: Program, *trace: Any) -> None:
        if is_over.is_set():
            raise CancelledError
        program.start_compiling(*trace)

    def trace() -> None:
        if not is_over.wait(_PATIENCE):
            with only_traced(start):
                ModelRunner(abstract, limits).trace_first_call()

    try:
        yield _TRACER.submit(trace)
    finally:
        is_over.set()
