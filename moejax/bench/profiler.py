"""Divides the time of some work among its kernels, with JAX's profiler."""

import collections
import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from moejax.bench import Row
from moejax.utils import memory
from moejax_kernels.errors import MoejaxError


class Launch(NamedTuple):
    """One run of a kernel, with its times in nanoseconds. Only a GPU's kernels have a grid."""

    start: float
    end: float
    kernel: str
    grid: str


@contextlib.contextmanager
def launches() -> Iterator[list[Launch]]:
    """Gives a list that, once the block has ended, holds what the first device ran during it."""
    found: list[Launch] = []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python would slow the host, and so widen the gaps.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield found
        (path,) = Path(folder).rglob("*.xplane.pb")
        found += read_launches(jax.profiler.ProfileData.from_file(str(path)), jax.default_backend())


def read_launches(profile: Any, platform: str) -> list[Launch]:
    """The launches of the first device in a `jax.profiler.ProfileData`."""
    found = []
    for plane in profile.planes:
        for line in plane.lines:
            if platform == "cpu":
                found += _operations(line)
            elif plane.name == "/device:GPU:0" and line.name.startswith("Stream"):
                found += map(_launch, line.events)
    if not found:
        raise MoejaxError("JAX's profiler saw no kernel run; on a GPU it needs NVIDIA's CUPTI")
    return found


def by_kernel(launches: Sequence[Launch], steps: int) -> list[Row]:
    """A row for each kernel and grid, with the slowest first, and then one for the idle time.

    Counts and times are for one of the `steps`. A share is of the time from the first launch to
    the end of the last, so the shares add up to more than 1 if kernels overlap.
    """
    durations = collections.defaultdict(list)
    first = reached = min(launch.start for launch in launches)
    idle = 0.0
    for start, end, kernel, grid in sorted(launches):
        durations[kernel, grid].append(end - start)
        idle += max(start - reached, 0)
        reached = max(reached, end)

    def row(kernel: str, grid: str, count: int, nanoseconds: float) -> Row:
        return {
            "op": "profile",
            "kernel": kernel,
            "grid": grid,
            "device": memory.device_name(),
            "launches": round(count / steps, 2),
            "us": round(nanoseconds / steps / 1e3, 1),
            "share": round(nanoseconds / (reached - first), 3),
        }

    slowest_first = sorted(durations.items(), key=lambda item: -sum(item[1]))
    rows = [row(*name, len(times), sum(times)) for name, times in slowest_first]
    return [*rows, row("idle", "", 0, idle)]


def _operations(thread: Any) -> list[Launch]:
    """The XLA operations of a CPU's thread, without the loops and branches that hold others."""
    events = [
        _launch(event)
        for event in thread.events
        if "hlo_op" in (stats := dict(event.stats)) and stats["device_ordinal"] == 0
    ]
    events.sort(key=lambda event: (event.start, -event.end))
    pairs = itertools.zip_longest(events, events[1:])
    return [event for event, after in pairs if after is None or after.start >= event.end]


def _launch(event: Any) -> Launch:
    grid = re.search(r"grid:(\S+)", dict(event.stats).get("kernel_details", ""))
    kernel = re.sub(r"([._]\d+|\.clone)+$", "", event.name)  # XLA numbers each layer's copy.
    return Launch(event.start_ns, event.end_ns, kernel, grid[1] if grid else "")
