"""The one place where Triton kernels are handed to JAX."""

import functools
import types
from typing import Any


@functools.cache
def _jax_triton() -> types.ModuleType:
    from triton.backends.nvidia import driver

    # jax-triton takes the absence of this name, new in Triton 3.7, for the absence of NVIDIA
    # support. Only tensor descriptors use its value, and no kernel here has one.
    if not hasattr(driver, "TMA_TF32"):
        driver.TMA_TF32 = 11
    import jax_triton

    return jax_triton


def call(kernel: Any, grid: tuple[int, ...], *inputs: Any, out: Any, **options: Any) -> Any:
    """Runs `kernel(*inputs, *outputs, **constants)` over `grid` and returns the outputs.

    `out` is a `jax.ShapeDtypeStruct` or a tuple of them. The outputs start uninitialized.
    `options` holds the kernel's constants, `num_warps` and `num_stages`.
    """
    return _jax_triton().triton_call(
        *inputs, kernel=kernel, out_type=out, grid=grid, name=kernel.__name__, **options
    )
