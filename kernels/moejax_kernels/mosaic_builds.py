"""Lets Mosaic's kernels be compiled side by side, and be found again in other programs.

XLA compiles a program's Mosaic kernels one after another, for about a second each. Mosaic keeps the
results by hash, so a kernel that another thread has compiled on its own costs the program nothing.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir

Report = Callable[[Callable[[], jax.stages.Traced]], object]
_REPORT = contextvars.ContextVar[Report | None]("report", default=None)


@contextlib.contextmanager
def reported_to(report: Report) -> Iterator[None]:
    """Inside, `report` is told of each kernel as soon as it has been lowered.

    It gets a function for another thread to call, which traces a program of that kernel alone.
    """
    token = _REPORT.set(report)
    try:
        yield
    finally:
        _REPORT.reset(token)


def wrap_lowering() -> None:
    """Wraps two steps of Mosaic's lowering, which has no hooks."""
    from jax.experimental.mosaic.gpu import core

    serialize, lower = core._run_serde_pass, core._mosaic_gpu_lowering_rule

    def serialize_unnumbered(module: ir.Module, **options: Any) -> ir.Module:
        """JAX numbers the kernels that it lowers, for their dumps, and hashes the number too.

        No kernel would then equal another, and the compilation cache's keys would depend on the
        order of a script's calls. Without a number, a kernel gets one when it is compiled.
        """
        if "mosaic_gpu.dump_basename" in module.operation.attributes:
            del module.operation.attributes["mosaic_gpu.dump_basename"]
        return serialize(module, **options)

    def lower_and_report(ctx: Any, *operands: Any, **params: Any) -> Any:
        results = lower(ctx, *operands, **params)
        if report := _REPORT.get():
            report(_traced_alone(results[0].owner, ctx.avals_in, ctx.avals_out))
        return results

    core._run_serde_pass, core._mosaic_gpu_lowering_rule = serialize_unnumbered, lower_and_report


def _traced_alone(custom_call: Any, inputs: Any, outputs: Any) -> Callable[[], jax.stages.Traced]:
    """Copies what it needs of the MLIR operation, which no other thread may touch."""
    target = custom_call.attributes["call_target_name"].value
    config = {
        name: attr.value_bytes if isinstance(attr, ir.StringAttr) else attr.value
        for name, attr in ((a.name, a.attr) for a in custom_call.attributes["mhlo.backend_config"])
    }
    inputs, outputs = (
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in some] for some in (inputs, outputs)
    )

    def mosaic_kernel(*arrays: jax.Array) -> Any:
        return jax.ffi.ffi_call(target, outputs)(*arrays, **config)

    return functools.partial(jax.jit(mosaic_kernel).trace, *inputs)
