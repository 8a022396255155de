"""How much memory the devices have free, and the error for running out of it."""

import contextlib
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from moejax_kernels import devices
from moejax_kernels.errors import MoejaxError


class OutOfMemoryError(MoejaxError):
    """The model, its cache or a step does not fit the device."""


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
    if jax.default_backend() != "cpu" and all(device.memory_stats() for device in local):
        return min(map(_free_on_accelerator, local))
    free = free_on_host()
    return free and free // len(local)  # A CPU's devices share one memory.


def free_on_host() -> int | None:
    """The host's memory that this process can still allocate, if the system tells."""
    available = _number_in("/proc/meminfo", r"MemAvailable:\s+(\d+)")
    if available is None:
        return None
    limit = _number_in("/sys/fs/cgroup/memory.max", r"(\d+)")  # A container's own limit.
    used = _number_in("/sys/fs/cgroup/memory.stat", r"^anon (\d+)") or 0
    return available * 1024 if limit is None else min(available * 1024, limit - used)


def _free_on_accelerator(device: Any) -> int:
    """JAX cannot reach its limit if other processes hold memory that it has not claimed yet."""
    stats = device.memory_stats()
    limit, claimed = stats["bytes_limit"], stats.get("pool_bytes", 0)
    if not limit and devices.gpu():  # The `cuda_async` allocator has none unless it preallocates.
        return _unclaimed_on_gpu(device.local_hardware_id)
    if claimed < limit and devices.gpu():
        limit = min(limit, claimed + _unclaimed_on_gpu(device.local_hardware_id))
    return limit - stats["bytes_in_use"]


def _unclaimed_on_gpu(ordinal: int) -> int:
    """The bytes that no process holds, as the CUDA driver counts them."""
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context, free = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    statuses = [
        cuda.cuDeviceGet(ctypes.byref(device), ordinal),
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device),
        cuda.cuCtxPushCurrent_v2(context),
        cuda.cuMemGetInfo_v2(ctypes.byref(free), None),
        cuda.cuCtxPopCurrent_v2(None),
        cuda.cuDevicePrimaryCtxRelease_v2(device),
    ]
    if any(statuses):
        raise MoejaxError(f"the CUDA driver cannot tell its free memory: error {max(statuses)}")
    return free.value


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
