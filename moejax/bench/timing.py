"""Times kernels as they run in a decode loop: many calls in one compiled program."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# The length of one timed run. On a CPU it must outlast the delays that other programs cause.
_SECONDS, _CPU_SECONDS = 0.02, 0.2
# On a GPU each round waits about 30 us for the host, so short calls go many to a round.
_ROUND_US, _MAX_CALLS = 10_000, 128


def seconds(run: Callable[[], Any]) -> float:
    """The wall-clock time of one call, until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def seconds_per_round(timed: Callable[[int], float], rounds: int, runs: int = 5) -> float:
    """The median time of one round of a loop, of which `timed(n)` gives the seconds of n rounds.

    It is the difference of a long run and a short one, which is free of the cost of starting.
    """
    gap = statistics.median(timed(1 + rounds) - timed(1) for _ in range(runs))
    # If delays have hidden the extra rounds, more are needed.
    return gap / rounds if gap > 0 else seconds_per_round(timed, 2 * rounds, runs)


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


class Rounds:
    """A compiled loop, each round of which is `function(shared, input)` for each of `inputs`.

    Attributes:
        results: those of the last round. One is run to begin with.
    """

    def __init__(self, function: Callable[..., Any], shared: Any, inputs: Sequence[Any]) -> None:
        abstract = jax.eval_shape(function, shared, inputs[0])
        self._program, self._arguments = repeated(function), (shared, inputs)
        self.results = [jax.tree.map(jnp.zeros_like, abstract) for _ in inputs]
        self._seconds(1)

    def _seconds(self, rounds: int) -> float:
        def run() -> list[Any]:
            self.results = self._program(rounds, *self._arguments, self.results)
            return self.results

        return seconds(run)

    def _rounds_in(self, seconds: float) -> int:
        rounds = 1
        # The first estimate is low, since starting the loop costs more than one round does.
        for _ in range(2):
            rounds = max(1, round(rounds * seconds / self._seconds(rounds)))
        return rounds

    def time_us(self) -> float:
        """The median time of a call in microseconds."""
        rounds = self._rounds_in(_CPU_SECONDS if jax.default_backend() == "cpu" else _SECONDS)
        return seconds_per_round(self._seconds, rounds) / len(self.results) * 1e6

    def least_us(self) -> float:
        """A quick time to rank candidates by: the best of a few short runs, with their start."""
        rounds = self._rounds_in(_SECONDS / 4)
        return min(self._seconds(rounds) for _ in range(5)) / rounds / len(self.results) * 1e6


def time_us(function: Callable[..., Any], shared: Any, inputs: Sequence[Any]) -> float:
    """The median time in microseconds of `function(shared, input)`.

    The calls rotate over `inputs`, which should touch different memory so that L2 stays cold.
    """
    us = Rounds(function, shared, inputs).time_us()
    copies = min(int(_ROUND_US / us), _MAX_CALLS) // len(inputs)
    if copies < 2 or jax.default_backend() == "cpu":
        return us
    return Rounds(function, shared, [*inputs] * copies).time_us()


@functools.cache
def copy_bandwidth() -> float:
    """The bytes per second that are read and written by a pass over an array larger than L2."""
    # Several passes per round hide a GPU's wait for the host. XLA on the CPU would fuse them.
    size, passes = (2**26, 1) if jax.default_backend() == "cpu" else (2**28, 8)
    array = jnp.ones(size, jnp.int32)

    def negate(a: jax.Array, _: None) -> jax.Array:
        for _pass in range(passes):
            a = lax.optimization_barrier(-a)
        return a

    return 2 * passes * array.nbytes / Rounds(negate, array, [None]).time_us() * 1e6
