"""Which backends this machine can run, and the rule that picks one."""

import dataclasses
import importlib.util
from collections.abc import Mapping

import jax

from moejax_kernels.errors import BackendError, check_choice

BACKENDS = ("auto", "mosaic", "triton", "xla")
_OLDEST_JAX = (0, 11, 2)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU: its name, compute capability (90 for Hopper) and multiprocessors."""

    name: str
    capability: int
    cores: int


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs an operation, and why."""

    backend: str
    reason: str


def gpu() -> Gpu | None:
    """JAX's default device, if it is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    capability = int(device.compute_capability.replace(".", ""))
    return Gpu(device.device_kind, capability, device.core_count)


def required_gpu() -> Gpu:
    """The GPU, for kernels that size their tiles or grid by it."""
    device = gpu()
    if device is None:
        raise BackendError("this kernel needs an NVIDIA GPU")
    return device


def machine_obstacle(backend: str) -> str | None:
    """What keeps `backend` from running on this machine at any shape, if anything does."""
    if backend == "xla":
        return None
    device = gpu()
    if device is None:
        return "there is no NVIDIA GPU"
    found = f"this GPU has {device.capability / 10}"
    if backend == "mosaic" and device.capability != 90:
        return f"it needs compute capability 9.0, and {found}"
    if device.capability < 89:
        return f"it needs compute capability 8.9 or more, and {found}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs Python 3.12 and JAX 0.11.2 or newer, and this is JAX {jax.__version__}"
    # The Mosaic GEMM's rows are sorted and quantized by Triton kernels, so both need this.
    if importlib.util.find_spec("jax_triton") is None:
        return "jax-triton is not installed (it comes with moejax's `cuda` extra)"
    return None


def choose(operation: str, requested: str, ranked: Mapping[str, str | None], why: str) -> Choice:
    """Picks the backend for one call.

    Args:
        operation: the operation's name, for messages.
        requested: "auto" or a backend. One that does not cover the operation means "auto".
        ranked: the backends that cover the operation, best first, each with what keeps it from
            taking this shape, or None.
        why: the reason that the first one ranks first.
    """
    check_choice("backend", requested, BACKENDS)
    obstacles = {name: machine_obstacle(name) or shape for name, shape in ranked.items()}
    if requested in obstacles:
        if obstacles[requested]:
            raise BackendError(f"{requested} cannot run {operation}: {obstacles[requested]}")
        return Choice(requested, "asked for")
    passed_over = None
    for name, obstacle in obstacles.items():
        if obstacle is None:
            return Choice(name, passed_over or why)
        passed_over = f"not {name}: {obstacle}"
    raise BackendError(f"no backend can run {operation}: {passed_over}")


def block_obstacle(
    q: jax.ShapeDtypeStruct | jax.Array, group: int, page_size: int, block_size: int
) -> str | None:
    """What keeps the GPU's block-sparse kernels from queries [T, heads, D], `group` to a key."""
    if q.dtype != "bfloat16":
        return f"it takes bfloat16 queries, not {q.dtype}"
    if q.shape[2] not in (32, 64, 128):
        return f"the head size is {q.shape[2]}, not 32, 64 or 128"
    if group not in (1, 2, 4, 8, 16):
        return f"{group} heads share a key, not 1, 2, 4, 8 or 16"
    if block_size != page_size or block_size not in (32, 64, 128):
        return f"blocks ({block_size}) and pages ({page_size}) must both be 32, 64 or 128 tokens"
    return None
