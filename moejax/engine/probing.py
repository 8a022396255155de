"""Moves requests' interventions into a program's arrays, and its tape back to their recorders."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from moejax.engine.scheduler import Running
from moejax.probes.probe import Probe
from moejax_models.probes import Probes, Tape


class Window(NamedTuple):
    """A slot's `size` positions from `position` on, which have a tape's rows from `row` on."""

    probe: Probe | None
    position: int
    row: int
    size: int


def probes_of(slots: Sequence[Running | None]) -> list[Probe | None]:
    return [running.request.probe if running else None for running in slots]


def probe_inputs(windows: Sequence[Window], rows: int) -> Probes | None:
    """For a program whose tapes have `rows` rows. The probes of one call all have one layout."""
    some = next((window.probe for window in windows if window.probe), None)
    if some is None:
        return None
    # A slot with no probe has no tokens either, so any rules will do for it.
    rules = jax.tree.map(lambda *own: np.stack(own), *((w.probe or some).rules for w in windows))
    replay = jax.tree.map(lambda a: np.full((rows, *a.shape[1:]), -1, a.dtype), some.replay)
    for probe, position, row, size in windows:
        own = jax.tree.leaves(probe.replay) if probe else []
        for whole, part in zip(jax.tree.leaves(replay), own, strict=False):
            known = part[position : position + size]
            whole[row : row + len(known)] = known
    offsets = np.array([window.row - window.position for window in windows], np.int32)
    return Probes(some.record, offsets, rules, replay)


def file_rows(windows: Sequence[Window], tape: Tape | None) -> None:
    if tape is None:
        return
    tape = jax.device_get(tape)
    for probe, position, row, size in windows:
        if probe and size:
            probe.file(position, Tape(*(a if a is None else a[row : row + size] for a in tape)))
