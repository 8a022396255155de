"""The order of the Mosaic GEMM's jobs.

L2 holds a line for far less time than a job takes, so jobs that share weights must start together.
Neighbours in a queue do. Blocks on fixed schedules drift apart, and then each reads from memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.mosaic_parts import Ref

BAND = 8  # Tiles that take a column of jobs in turn. With more, their rows would leave L2.


class Job(NamedTuple):
    """A tile, its expert, its real rows and a column. `steps` counts those of earlier jobs."""

    steps: jax.Array
    tile: jax.Array
    expert: jax.Array
    rows: jax.Array
    column: jax.Array


def find_job(tiles: Ref, columns: int, number: jax.Array, steps: jax.Array) -> Job:
    """Jobs go down a band of one expert's tiles, and then on to the next of `columns`."""
    inside = lax.div(number, columns)  # Some tile of the right band.
    first = inside - lax.rem(inside - tiles.first[inside], BAND)
    height = jnp.minimum(tiles.end[inside] - first, BAND)
    number -= first * columns
    tile, column = first + lax.rem(number, height), lax.div(number, height)
    return Job(steps, tile, tiles.expert[inside], tiles.rows[tile], column)
