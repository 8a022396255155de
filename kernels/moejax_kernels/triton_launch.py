"""The one place where Triton kernels are handed to JAX."""

import functools
import types
from typing import Any

import jax

from moejax_kernels import devices, triton_builds

# The kernels were tuned, and their error bounds measured, with multiplies and adds fused. That is
# Triton's default only before 3.10.
COMPILER_OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}
# Below compute capability 8.9, Triton would refuse even a pointer to MXFP8 weights, which are read
# as bits. Kernels that convert FP8 are kept off those GPUs by `devices.fp8_obstacle`.
COMPILER_OPTIONS["supported_fp8_dtypes"] = ("fp8e4nv",)


@functools.cache
def _jax_triton() -> types.ModuleType:
    from triton.backends.nvidia import driver

    # jax-triton takes the absence of this name, new in Triton 3.7, for the absence of NVIDIA
    # support. Only tensor descriptors use its value, and no kernel here has one.
    if not hasattr(driver, "TMA_TF32"):
        driver.TMA_TF32 = 11
    import jax_triton

    triton_builds.keep_builds()
    return jax_triton


def call(
    kernel: Any, grid: tuple[int, ...], *inputs: Any, out: Any,
    in_place: Any = (), **options: Any,
) -> Any:  # fmt: skip
    """Runs `kernel(*inputs, *outputs, **constants)` over `grid` and returns the outputs.

    An input is an array, a tuple of arrays or None. `out` is a `jax.ShapeDtypeStruct` or a tuple
    of them. The outputs start uninitialized. `in_place` is a last tuple, which it changes;
    with it, the result is the outputs and those arrays. `options` holds the kernel's constants,
    `num_warps` and `num_stages`.
    """
    run = functools.partial(
        _jax_triton().triton_call,
        kernel=kernel,
        out_type=out,
        grid=grid,
        name=kernel.__name__,
        compute_capability=devices.required_gpu().capability,
        backend_options=COMPILER_OPTIONS,
    )

    def launch(inputs: Any, in_place: Any) -> Any:
        if not in_place:
            return run(*inputs, **options)
        refs = tuple(map(jax.new_ref, in_place))
        return run(*inputs, refs, **options), tuple(map(jax.freeze, refs))

    triton_builds.start_building(launch, inputs, in_place)
    return launch(inputs, in_place)
