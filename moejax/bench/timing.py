"""Times kernels as they run in a decode loop: many calls in one compiled program."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_SECONDS = 0.02  # Of one timed run.
# On a GPU each round waits about 30 us for the host, so short calls go many to a round.
_ROUND_US, _MOST_CALLS = 10_000, 128


def seconds(run: Callable[[], Any]) -> float:
    """The wall-clock time of one call, until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def repeated(function: Callable[..., Any]) -> Any:
    """A program `(rounds, shared, inputs, results) -> results` of `function(shared, input)` calls.

    Every result is carried out of the loop, in donated arrays, so that XLA can drop no call.
    """

    def repeat(rounds: jax.Array, shared: Any, inputs: Sequence[Any], results: Any) -> Any:
        def one_round(index: jax.Array, _: Any) -> Any:
            # Tied to the round, no call can be lifted out of the loop or merged with another.
            return [function(*lax.optimization_barrier((shared, one, index))[:2]) for one in inputs]

        return lax.fori_loop(0, rounds, one_round, results)

    return jax.jit(repeat, donate_argnums=3)


def time_us(function: Callable[..., Any], shared: Any, inputs: Sequence[Any]) -> float:
    """The median time in microseconds of `function(shared, input)`.

    The calls rotate over `inputs`, which should touch different memory so that L2 stays cold.
    """
    us = _time_rounds(function, shared, inputs)
    copies = min(int(_ROUND_US / us), _MOST_CALLS) // len(inputs)
    if copies < 2 or jax.default_backend() == "cpu":
        return us
    return _time_rounds(function, shared, [*inputs] * copies)


def _time_rounds(function: Callable[..., Any], shared: Any, inputs: Sequence[Any]) -> float:
    repeat, like = repeated(function), jax.eval_shape(function, shared, inputs[0])
    results = [jax.tree.map(jnp.zeros_like, like) for _ in inputs]

    def run(rounds: int) -> Any:
        results[:] = repeat(rounds, shared, inputs, results)
        return results

    seconds(lambda: run(1))
    rounds = 1
    for _ in range(2):  # The first guess is low, since starting one round costs more than it does.
        rounds = max(1, round(rounds * _SECONDS / seconds(functools.partial(run, rounds))))
    # The difference of two runs is free of the cost of starting one.
    times = [seconds(lambda: run(1 + rounds)) - seconds(lambda: run(1)) for _ in range(5)]
    return statistics.median(times) / rounds / len(inputs) * 1e6


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written a second by a pass over an array far larger than any cache."""
    # Several passes a round hide a GPU's wait for the host. XLA on the CPU would fuse them.
    size, passes = (2**26, 1) if jax.default_backend() == "cpu" else (2**28, 8)
    array = jnp.ones(size, jnp.int32)

    def negate(a: jax.Array, _: None) -> jax.Array:
        for _pass in range(passes):
            a = lax.optimization_barrier(-a)
        return a

    return 2 * passes * array.nbytes / _time_rounds(negate, array, [None]) * 1e6
