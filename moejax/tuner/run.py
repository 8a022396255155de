"""Tunes cases one after another, checks every candidate, and keeps the table up to date."""

import functools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from tqdm import tqdm

from moejax import memory
from moejax.bench import Row
from moejax.bench.products import Product
from moejax.tuner.files import read_table, write_table
from moejax.tuner.search import search
from moejax_kernels import TuningTable, backends, gemm
from moejax_kernels.errors import BackendError
from moejax_kernels.gemm.plans import Case, Plan
from moejax_kernels.gemm.tuning import Entry
from moejax_kernels.quantized import fp8_inputs

# The expected result is computed once, so XLA need not spend minutes on tuning it.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def device_to_tune() -> str:
    if obstacle := backends.machine_obstacle("triton"):
        raise BackendError(f"there are no kernels to tune: {obstacle}")
    return backends.required_gpu().name


def tune(cases: Sequence[Case], path: Path) -> Iterator[Row]:
    """A row for each case. Those that the table at `path` lacks are tuned and added to it."""
    empty = TuningTable(device_to_tune(), {})
    if not path.exists():
        write_table(path, empty)  # Now, so that a bad path costs no work.
    for case in cases:
        entry = (read_table(path) or empty).get(case)
        if entry is None:
            with memory.out_of_memory_named():
                entry = _Trials(case, empty).best()
            write_table(path, (read_table(path) or empty).with_entry(case, entry))
        yield {
            "op": "linear" if case.is_linear else "moe",
            "shape": "x".join(map(str, case.shape)),
            "tokens": case.tokens,
            "format": case.numerics.format,
            "kernel": entry.plan.kernel,
            "device": empty.device,
            "us": entry.us,
        }


class _Trials:
    """Runs one case's candidates."""

    def __init__(self, case: Case, empty: TuningTable) -> None:
        self.case, self.empty, self.product = case, empty, Product.make(case)
        self.want = self.product.result("xla", None, _UNTUNED)
        # For the worst token: twice what the tests allow a whole result.
        self.bound = (2e-2 if case.numerics.scaling else 8e-3) * (1 if case.is_linear else 2)

    def best(self) -> Entry:
        weights = self.product.weights
        fp8 = fp8_inputs(weights, self.product.activations)
        obstacle = gemm.obstacles(jnp.dtype(jnp.bfloat16), weights, fp8)["mosaic"]
        others = [] if obstacle or backends.machine_obstacle("mosaic") else [Plan("mosaic")]
        if self.case.is_linear and self.case.numerics.bits == 16:
            others.append(Plan("xla"))
        time = functools.cache(self.measure)
        plan = search(self.case, others, time)
        # Checked again, since a candidate that broke the GPU would have failed all after it.
        if time(plan) == math.inf or not self.error(plan) < self.bound:
            raise BackendError(f"no kernel gave a right result for {self.label()}")
        return Entry(plan, round(time(plan), 1))

    def measure(self, plan: Plan) -> float:
        """The time in microseconds; infinity if the plan fails or is wrong."""
        try:
            error = self.error(plan)
        except Exception as failure:  # Too large for the GPU, say: each layer has its own type.
            why = f"it failed: {next(iter(str(failure).splitlines()), repr(failure))}"
        else:
            if error < self.bound:
                return self.product.time_us("auto", self.table(plan))
            why = f"WRONG RESULT, with an error of {error:.2g}; please report it"
        tqdm.write(f"{self.label()}: left out {plan}: {why}", file=sys.stderr)
        return math.inf

    def error(self, plan: Plan) -> float:
        return float(_worst_token(self.product.result("auto", self.table(plan)), self.want))

    def table(self, plan: Plan) -> TuningTable:
        return self.empty.with_entry(self.case, Entry(plan, 0.0))

    def label(self) -> str:
        case = self.case
        return f"{'x'.join(map(str, case.shape))} {case.numerics.format} at {case.tokens} tokens"


@jax.jit
def _worst_token(got: jax.Array, want: jax.Array) -> jax.Array:
    """The largest relative L2 error of a row of `got` [T, N]; infinite if any is NaN."""
    norm = functools.partial(jnp.linalg.norm, axis=1)
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.nan_to_num(norm(got - want) / norm(want), nan=jnp.inf, posinf=jnp.inf).max()
