"""Lays the slots' probes side by side for one run of a program, and takes its results apart."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.probes.capture import SUMS, BatchProbes, Buffers
from moejax.probes.request_probe import RequestProbe
from moejax_models.config import ModelConfig, expert_layers

ROUTES = "moe.experts", "moe.weights"
_MAX_PINNED_BYTES = 2**27  # JAX never gives pinned memory back.
_COPY_POOL = ThreadPoolExecutor(4, "moejax-rows")  # Copying to new memory is mostly page faults.


class SlotWindow(NamedTuple):
    """Gives a slot's `size` positions from `position` on the window's places from `place` on."""

    probe: RequestProbe | None
    position: int
    place: int
    size: int

    def wanted(self) -> np.ndarray:
        """The offsets from `position` of the tokens that are recorded."""
        if self.probe is None:
            return np.arange(0)
        return np.flatnonzero(self.probe.wanted[self.position : self.position + self.size])


def batch_probes(slots: Sequence[SlotWindow], places: int, max_rows: int = 0) -> BatchProbes:
    """Stacks the slots' probes for a window of `places`. See `BatchProbes` for `max_rows`."""
    first = next((slot.probe for slot in slots if slot.probe), None)
    offsets: Any = np.array([slot.place - slot.position for slot in slots], np.int32)
    wanted = np.zeros(places, bool)
    if first is None:
        return BatchProbes(offsets=offsets, prompt_lengths=np.zeros_like(offsets), wanted=wanted)
    # A slot with no probe has no tokens either, so any probe will do for it.
    call, probes = first.call, [slot.probe or first for slot in slots]
    replay = jax.tree.map(lambda a: np.full((places, *a.shape[1:]), -1, a.dtype), first.replay)
    for slot in slots:
        wanted[slot.place + slot.wanted()] = True
        for name, values in slot.probe.replay.items() if slot.probe else ():
            known = values[slot.position : slot.position + slot.size]
            replay[name][slot.place : slot.place + len(known)] = known
    return BatchProbes(
        offsets=offsets,
        prompt_lengths=np.array([probe.prompt_length for probe in probes], np.int32),
        wanted=wanted,
        recorded=call.recorded,
        keys=call.keys,
        max_rows=max_rows,
        rules=jax.tree.map(lambda *each: np.stack(each), *(probe.rules for probe in probes)),
        replay=replay,
        edits=call.edits,
        variants=np.stack([probe.variants for probe in probes]) if call.edits.groups else None,
        reduction=call.accumulator.reduction if call.accumulator else None,
    )


def with_bans(probes: BatchProbes, config: ModelConfig) -> BatchProbes:
    """Adds a mask that bans no expert, so that the first real ban needs no new program."""
    moes = expert_layers(config).values()
    if probes.rules.banned_experts is not None or not moes:
        return probes
    nothing = np.zeros((len(probes.offsets), len(moes), max(moe.experts for moe in moes)), bool)
    return dataclasses.replace(probes, rules=probes.rules._replace(banned_experts=nothing))


def with_routes(probes: BatchProbes, config: ModelConfig) -> BatchProbes:
    """Records the routes if nothing else is recorded, so that asking for them compiles nothing.

    No place is `wanted` then, so they never leave the device.
    """
    moes = expert_layers(config)
    if probes.recorded or len({moe.routing.top_k for moe in moes.values()}) != 1:
        return probes
    return dataclasses.replace(probes, recorded=tuple((name, tuple(moes)) for name in ROUTES))


def distribute_rows(slots: Sequence[SlotWindow], buffers: Buffers, is_packed: bool) -> None:
    """Copies a program's buffers to the host, and gives each probe its own rows."""
    filled = [(slot, slot.probe, at) for slot in slots if slot.probe and len(at := slot.wanted())]
    if not filled:
        return
    buffers, packed_rows = jax.device_get(buffers), 0
    if accumulator := filled[0][1].call.accumulator:
        return accumulator.add(buffers[SUMS])
    copies = []
    for slot, probe, offsets in filled:
        rows = packed_rows + np.arange(len(offsets)) if is_packed else slot.place + offsets
        copies.append(_COPY_POOL.submit(probe.append, slot.position + offsets, rows, buffers))
        packed_rows += len(offsets)
    for copy in copies:
        copy.result()


def _in_pinned_memory(array: jax.Array) -> jax.Array:
    """A GPU copies to pinned memory ten times as fast. A large array is left where it is."""
    if array.nbytes > _MAX_PINNED_BYTES:
        return array
    local = array.addressable_data(0)
    return jax.device_put(local, local.sharding.with_memory_kind("pinned_host"))


class RowCopier:
    """Runs `distribute_rows` in another thread, so that the device can decode meanwhile."""

    def __init__(self) -> None:
        self._thread, self._copying = ThreadPoolExecutor(1), list[Future[None]]()

    def start(self, slots: Sequence[SlotWindow], buffers: Buffers) -> None:
        """Waits for the last buffers first, so that the device holds at most two sets."""
        self.wait()
        if any(slot.probe and slot.probe.call.recorded for slot in slots):
            pinned = jax.tree.map(_in_pinned_memory, buffers)
            self._copying.append(self._thread.submit(distribute_rows, slots, pinned, False))

    def wait(self) -> None:
        while self._copying:
            self._copying.pop().result()
