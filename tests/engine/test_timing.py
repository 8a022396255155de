"""How the benchmarks get a round's time from whole runs."""

import itertools

import pytest

from moejax.bench.timing import seconds_per_round

ROUND, START = 0.02, 0.5


def loop(delays):
    """Its runs, which are long and short in turn, are held up by these seconds."""
    delays = itertools.chain(delays, itertools.repeat(0))
    return lambda rounds: START + ROUND * rounds + next(delays)


@pytest.mark.parametrize(
    "delays",
    [[], [0.05], [0, 0.05], [0, 0.05] * 5],
    ids=["idle", "one long run", "one short run", "every short run"],
)
def test_neither_the_start_nor_a_delay_counts(delays):
    assert seconds_per_round(loop(delays), 1) == pytest.approx(ROUND)
