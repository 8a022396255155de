"""Looks for a case's fastest plan: a few starting points, then one setting at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from moejax_kernels.gemm import plans
from moejax_kernels.gemm.plans import Case, Plan

_GAIN = 0.98  # A plan must beat the best so far by more than the timer's noise.
_HOPELESS = 1.2  # A kernel's tiles are not refined if another is this much faster.


def search(case: Case, others: Sequence[Plan], measure: Callable[[Plan], float]) -> Plan:
    """The best of Triton's plans and `others`. `measure` gives infinity for one that fails."""
    time = functools.cache(measure)
    starts = [min(_starts(case, kernel), key=time) for kernel in plans.kernels(case)]
    finalists = list(others)
    for start in sorted(starts, key=time):
        if time(start) <= _HOPELESS * min(map(time, (start, *finalists))):
            finalists.append(_refine(case, start, time))
    return min(finalists, key=time)


def _starts(case: Case, kernel: str) -> list[Plan]:
    if kernel == "vector":
        return [plans.usual_vector(case)]
    usual = plans.usual_tile(case)
    sizes = [
        rows for rows in plans.row_choices(kernel) if rows in (usual.rows // 2, usual.rows * 2)
    ]
    return [usual, *(plans.usual_tile(case, rows) for rows in sizes)]


def _refine(case: Case, best: Plan, time: Callable[[Plan], float]) -> Plan:
    """Moves each setting up, or else down, for as long as that helps."""
    for product in range(len(best.configs)):
        for name, values in plans.config_choices(case, best.kernel).items():
            for direction in (values, values[::-1]):
                before = best
                for plan in _onward(best, product, name, direction):
                    if not time(plan) < _GAIN * time(best):
                        break
                    best = plan
                if best != before:
                    break
    return best


def _onward(plan: Plan, product: int, name: str, values: Sequence[int]) -> Iterator[Plan]:
    """`plan` with each of the `values` that follow its own."""
    configs = list(plan.configs)
    for value in values[values.index(getattr(configs[product], name)) + 1 :]:
        configs[product] = dataclasses.replace(configs[product], **{name: value})
        yield dataclasses.replace(plan, configs=tuple(configs))
