"""Times kernels as they run in a decode loop: many calls in one compiled program."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_SECONDS = 0.01  # A run this long hides the cost of starting it.


def seconds(run: Callable[[], Any]) -> float:
    """The wall-clock time of one call, until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def time_us(function: Callable[..., Any], shared: Any, inputs: Sequence[Any]) -> float:
    """The median time in microseconds of `function(shared, input)`.

    The calls rotate over `inputs`, which should touch different memory so that L2 stays cold. Each
    waits for the one before, and every result is kept, so none is skipped, shared or overlapped.
    """

    @jax.jit
    def repeat(rounds: jax.Array, shared: Any, inputs: Sequence[Any]) -> Any:
        def one_round(_: jax.Array, done: jax.Array) -> jax.Array:
            for one in inputs:
                one, done = lax.optimization_barrier((one, done))
                _, done = lax.optimization_barrier((function(shared, one), done))
            return done + 1

        return lax.fori_loop(0, rounds, one_round, jnp.int32(0))

    def run(rounds: int) -> float:
        return seconds(lambda: repeat(rounds, shared, inputs))

    run(1)
    rounds = max(1, round(_SECONDS / run(1)))
    return statistics.median(run(rounds) for _ in range(5)) / rounds / len(inputs) * 1e6


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written a second by a pass over an array far larger than any cache."""
    array = jnp.ones(2**26 if jax.default_backend() == "cpu" else 2**28, jnp.int32)
    passes = 16

    @functools.partial(jax.jit, donate_argnums=0)
    def negate(a: jax.Array) -> jax.Array:
        return lax.fori_loop(0, passes, lambda _, a: lax.optimization_barrier(-a), a)

    times = []
    for _ in range(4):
        start = time.perf_counter()
        array = negate(array).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * passes * array.nbytes / min(times)
