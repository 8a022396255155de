"""Describes the GPU that kernels are built for, and which backends it can run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import jax

from moejax_kernels import requirements
from moejax_kernels.errors import BackendError

TRITON_CAPABILITY = 80  # The first compute capability with bfloat16.
_FP8_CAPABILITY = 89  # The first that converts and multiplies FP8.

_NVIDIA_DEVICE = "/dev/nvidiactl"

# JAX keys its caches by a user context, so a trace for one GPU is never reused for another.
_TARGET = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU: its name, compute capability (90 for Hopper) and multiprocessors."""

    name: str
    capability: int
    cores: int


def gpu() -> Gpu | None:
    """The GPU that kernels are built for: JAX's default device, if it is an NVIDIA GPU."""
    if _TARGET.value is not None:
        return _TARGET.value
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return None
    capability = int(device.compute_capability.replace(".", ""))
    return Gpu(device.device_kind, capability, device.core_count)


def unused_gpu() -> str | None:
    """A sentence that says so, if this machine has an NVIDIA GPU that JAX failed to use."""
    hidden = jax.config.values["jax_platforms"] or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or gpu() is not None or not os.path.exists(_NVIDIA_DEVICE):
        return None
    return (
        "this machine has an NVIDIA GPU, but JAX runs on the CPU; install moejax's `cuda` extra, "
        "which needs NVIDIA's driver 580 or newer"
    )


@contextlib.contextmanager
def targeting(target: Gpu) -> Iterator[None]:
    """Inside, kernels are chosen and lowered for `target`, which this machine need not have."""
    with _TARGET(target):
        yield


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
    if device.capability < TRITON_CAPABILITY:
        return f"it needs compute capability 8.0 or more, and {found}"
    # The Mosaic GEMM's rows are sorted and quantized by Triton kernels, so both backends need this.
    return requirements.missing()


def fp8_obstacle(use: str) -> str | None:
    """What keeps a kernel from converting or multiplying FP8 for `use`, on a GPU that cannot."""
    device = gpu()
    if device is None or device.capability >= _FP8_CAPABILITY:
        return None
    return f"it needs compute capability 8.9 for {use}, and this GPU has {device.capability / 10}"
