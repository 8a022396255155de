"""`moejax check`."""

import os
from typing import Annotated

import jax
from typer import Option

from moejax.check import run
from moejax.cli.output import write
from moejax.utils import progress, software
from moejax_kernels import devices
from moejax_kernels.errors import BackendError


def check(
    target: Annotated[
        int | None,
        Option(help="Build for this compute capability, with no GPU: 80, 86, 89, 90, 100 or 120."),
    ] = None,
) -> None:
    """Check that the kernels give right results on this machine, or build them for another."""
    write(", ".join(f"{name} {version}" for name, version in software.versions().items()) + "\n")
    if target is None:
        write(f"Device: {_device()}\n")
        checks = run.checks_here()
    else:
        # Building uses no GPU, so JAX should neither claim one nor complain that there is none.
        jax.config.update("jax_platforms", "cpu")
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        checks = run.checks_for(target)
        write(f"Target: compute capability {target / 10}\n")
    failures, width = 0, max(map(len, checks))
    with progress.bar("Checking", len(checks), "check") as bar:
        for name, outcome in run.outcomes(checks):
            failures += not outcome.passed
            bar.clear()
            write(f"{'ok' if outcome.passed else 'FAILED':6}  {name:{width}}  {outcome.detail}\n")
            bar.update()
    if failures:
        raise BackendError(f"{failures} of {len(checks)} checks failed")
    write(f"All {len(checks)} checks passed.\n")


def _device() -> str:
    if gpu := devices.gpu():
        return f"{gpu.name}, compute capability {gpu.capability / 10}"
    return jax.local_devices()[0].device_kind
