"""Sizes the cache, and refuses a model that does not fit before any of it is loaded."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from moejax.engine.pages import pages_for
from moejax_kernels.errors import ArgumentError, MoejaxError, check_integer
from moejax_models.cache import PAGE_SIZE
from moejax_models.decoder import Stack
from moejax_models.weights import size_in_bytes

_DEFAULT_CONTEXT = 32768


class OutOfMemoryError(MoejaxError):
    """The model, its cache or a step does not fit the device."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """Tokens a sequence, sequences at once, and the cache's pages and their size in bytes."""

    max_context: int
    max_batch: int
    pages: int
    page_bytes: int

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes


def plan_limits(
    shares: Sequence[Stack], max_context: int | None, max_batch: int | None,
    cache_bytes: int | None, together: bool = False,
) -> Limits:  # fmt: skip
    """Fills in the limits that the caller left open, for a device's share of a model and a draft.

    Those may be shapes alone. With `together`, every process of the layout makes this call.
    """
    model, on_cpu = shares[0], jax.default_backend() == "cpu"
    one, two = (
        [jax.eval_shape(functools.partial(share.empty_cache, pages)) for share in shares]
        for pages in (1, 2)
    )
    page_bytes = size_in_bytes(two) - size_in_bytes(one)
    max_batch = (16 if on_cpu else 128) if max_batch is None else max_batch
    check_integer("max_batch", max_batch, 1)
    if max_context is not None:
        check_integer("max_context", max_context, 1, model.config.max_context)
    context = max_context or min(model.config.max_context, _DEFAULT_CONTEXT)
    least = pages_for(max_context or 1)
    if cache_bytes is None:
        devices = model.options.parallel.devices
        free = 2**32 // devices if on_cpu else (free_bytes(devices) or 0) - size_in_bytes(shares)
        pages = max(min(free // 4 // page_bytes, max_batch * pages_for(context)), least)
        if together and devices > 1 and jax.process_count() > 1:  # All must schedule alike.
            pages = multihost_utils.process_allgather(pages).min()
    else:
        check_integer("cache_bytes", cache_bytes, 1)
        pages = cache_bytes // page_bytes
        if pages < least:
            raise ArgumentError(
                f"cache_bytes is {cache_bytes:,}, but {max_context or PAGE_SIZE:,} tokens need "
                f"{least * page_bytes:,}"
            )
    return Limits(int(min(context, pages * PAGE_SIZE)), int(max_batch), int(pages), page_bytes)


def check_fits(model: object, cache_bytes: int, devices: int = 1) -> None:
    """Raises if weights, given as shapes, and a cache need more than is free on each device."""
    weights, free = size_in_bytes(model), free_bytes(devices)
    if free is not None and weights + cache_bytes > free:
        advice = "quantize it, split it over more devices, or lower max_context or cache_bytes"
        if jax.default_backend() == "gpu":
            advice += "; JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION says more"
        raise OutOfMemoryError(
            f"the model does not fit: it needs {show_bytes(weights)} for weights and "
            f"{show_bytes(cache_bytes)} for the cache, and {device_name()} has "
            f"{show_bytes(free)} free{f' on each of {devices}' * (devices > 1)} ({advice})"
        )


@contextlib.contextmanager
def out_of_memory_named() -> Iterator[None]:
    """Turns XLA's report of a failed allocation into a one-line error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemoryError(
            f"{device_name()} ran out of memory; lower cache_bytes or max_batch, or free other "
            f"arrays ({str(error).splitlines()[0]})"
        ) from error


def free_bytes(devices: int = 1) -> int | None:
    """The memory that each of the first devices can still allocate, if the system tells."""
    local = jax.local_devices()[:devices]
    stats = [device.memory_stats() for device in local]
    if jax.default_backend() != "cpu" and all(stats):
        return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    available = _number_in("/proc/meminfo", r"MemAvailable:\s+(\d+)")
    if available is None:
        return None
    limit = _number_in("/sys/fs/cgroup/memory.max", r"(\d+)")  # A container's own limit.
    used = _number_in("/sys/fs/cgroup/memory.stat", r"^anon (\d+)") or 0
    free = available * 1024 if limit is None else min(available * 1024, limit - used)
    return free // len(local)  # A CPU's devices share one memory.


def _number_in(path: str, pattern: str) -> int | None:
    try:
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(match[1]) if match else None


def device_name() -> str:
    return jax.local_devices()[0].device_kind


def show_bytes(count: int) -> str:
    """A size in decimal units, such as "1.37 GB"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count / 1e3:.1f} kB"
