"""Tunes GEMM problems one by one, checks every candidate, and keeps the table up to date."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from moejax.bench import Row
from moejax.bench.workloads import Workload, make_weights
from moejax.tuner.search import search
from moejax.utils import memory, progress
from moejax.utils.tuning_tables import read_table, write_table
from moejax_kernels import TuningTable, devices, gemm
from moejax_kernels.errors import BackendError
from moejax_kernels.gemm import plans
from moejax_kernels.gemm.planning import rank
from moejax_kernels.gemm.plans import GemmPlan, GemmProblem
from moejax_kernels.gemm.tuning import Entry
from moejax_kernels.quantization.formats import fp8_inputs

_ROUND_US, _MAX_CALLS = 1000, 32  # A longer round would be timed better, and compile for longer.


def device_to_tune() -> str:
    if obstacle := devices.machine_obstacle("triton"):
        raise BackendError(f"there are no kernels to tune: {obstacle}")
    return devices.required_gpu().name


def tune(problems: Sequence[GemmProblem], path: Path) -> Iterator[Row]:
    """Yields a row for each problem. It tunes those that the table at `path` lacks."""
    empty = TuningTable(device_to_tune(), {})
    if not path.exists():
        write_table(path, empty)  # Now, so that a bad path costs no work.
    for kind, group in itertools.groupby(
        problems, lambda problem: (problem.shape, problem.numerics)
    ):
        weights = functools.cache(functools.partial(make_weights, *kind))
        for problem in group:
            entry, untuned = (read_table(path) or empty).get(problem), None
            if entry is None:
                with memory.out_of_memory_named():
                    entry, untuned = _Trials(Workload.make(problem, weights()), empty).best()
                write_table(path, (read_table(path) or empty).with_entry(problem, entry))
            yield {
                "op": "linear" if problem.is_linear else "moe",
                "shape": "x".join(map(str, problem.shape)),
                "tokens": problem.tokens,
                "format": problem.numerics.format,
                "kernel": entry.plan.kernel,
                "device": empty.device,
                "us": entry.us,
                "untuned_us": untuned,
            }


class _Trials:
    """Checks and times the candidate plans for one problem."""

    def __init__(self, workload: Workload, empty: TuningTable) -> None:
        self.workload, self.problem, self.empty = workload, workload.problem, empty
        self.want, self.calls = workload.expected(), 1
        # For the worst token: twice what the tests allow a whole result.
        for_linear = 2e-2 if self.problem.numerics.scaling else 8e-3
        self.bound = for_linear if self.problem.is_linear else 2 * for_linear

    def best(self) -> tuple[Entry, float]:
        """The best plan, and the time without a table. Both are timed as a benchmark is."""
        weights = self.workload.weights
        fp8 = fp8_inputs(weights, self.workload.activations)
        obstacles = gemm.obstacles(jnp.dtype(jnp.bfloat16), weights, fp8)
        backends = rank(self.problem).backends
        ranked = [b for b in backends if not (obstacles[b] or devices.machine_obstacle(b))]
        untuned = plans.default_plan(self.problem, ranked[0])
        in_full = functools.cache(lambda plan: self.workload.time_us("auto", self.table(plan)))
        self.calls = min(math.ceil(_ROUND_US / in_full(untuned)), _MAX_CALLS)
        others = [GemmPlan(b) for b in ranked if b == "mosaic" or b == ranked[0] == "xla"]
        measure = functools.cache(self.measure)
        plan = search(self.problem, others, measure)
        # Run once more, since a candidate that broke the GPU would have failed all after it.
        if measure(plan) == math.inf or self.measure(plan) == math.inf:
            raise BackendError(f"no kernel gave a right result for {self.label()}")
        # A win in brief timings may be luck.
        plan = min((p for p in (untuned, plan) if measure(p) < math.inf), key=in_full)
        return Entry(plan, round(in_full(plan), 1)), round(in_full(untuned), 1)

    def measure(self, plan: GemmPlan) -> float:
        """The time in microseconds; infinity if the plan fails or is wrong."""
        try:
            rounds = self.workload.rounds(self.table(plan), self.calls)
            first = _fingerprint(rounds.results[0])
            us = rounds.least_us()
            error = float(_worst_token(rounds.results[0], self.want))
        except Exception as failure:  # Too large for the GPU, say: each layer has its own type.
            why = f"it failed: {next(iter(str(failure).splitlines()), repr(failure))}"
        else:
            if not error < self.bound:
                why = f"WRONG RESULT, with an error of {error:.2g}; please report it"
            elif _fingerprint(rounds.results[0]) != first:
                why = "WRONG RESULT, since two runs differ; please report it"
            else:
                return us
        progress.say(f"{self.label()}: left out {plan}: {why}")
        return math.inf

    def table(self, plan: GemmPlan) -> TuningTable:
        return self.empty.with_entry(self.problem, Entry(plan, 0.0))

    def label(self) -> str:
        shape, _, numerics, tokens = self.problem
        return f"{'x'.join(map(str, shape))} {numerics.format} at {tokens} tokens"


@jax.jit
def _worst_token(got: jax.Array, want: jax.Array) -> jax.Array:
    """The largest relative L2 error of a row of `got` [T, N]; infinite if any is NaN."""
    norm = functools.partial(jnp.linalg.norm, axis=1)
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.nan_to_num(norm(got - want) / norm(want), nan=jnp.inf, posinf=jnp.inf).max()


@jax.jit
def _fingerprint(result: jax.Array) -> jax.Array:
    """The sum of the bits of a bfloat16 `result`, modulo 2 ** 32."""
    return result.view(jnp.uint16).sum(dtype=jnp.uint32)
