"""What one device can hold, and the size of the cache for one call."""

import dataclasses

import jax
from jax.experimental import multihost_utils

from moejax.utils.memory import OutOfMemoryError, device_name, free_bytes, show_bytes
from moejax_kernels.powers import previous_power_of_2
from moejax_models.cache import pages_for

PREFILL_CHUNK = 8192  # The most tokens in one prefill step on an accelerator.
# The sizes that a step is padded to there. They are few because each takes seconds to compile,
# while padding costs little: attention and the experts skip it.
CHUNK_BUCKETS = 2048, PREFILL_CHUNK
MAX_DECODE_STEPS = 128  # The most steps in one call of the decode loop.
LOGIT_ROWS = 256  # The most rows of logits that the device holds at once.
# The fractions of the free memory that the cache and scratch may take, when a model is loaded and
# when it is called. The gap keeps a few new arrays from resizing the cache, which would recompile.
PLANNED_FRACTION, _MAX_FRACTION = 0.9, 0.95
# What a program records may take this much, or half of the memory that the cache could have.
_MIN_RECORDING_BYTES = 2**29
_SCORE_COPIES = 3  # A layer's block scores, their edited or cut copy, and the previous layer's.
# The host copies one decode loop's recording while the next loop runs, but waits for the last. So a
# loop that records more than this is cut shorter, down to these steps.
_LOOP_RECORDING_BYTES, _MIN_LOOP_STEPS = 2**26, 8


@dataclasses.dataclass(frozen=True)
class Limits:
    """What one device can hold.

    Attributes:
        max_context: the most tokens in one sequence.
        max_batch: the most sequences that run at once.
        pages: the most pages in the cache.
        page_bytes: the size of one page, over all layers.
        scratch_bytes: what a step needs beside the weights and the cache.
        per_call: whether each call allocates a cache for itself and frees it afterwards, so that
            other models and the user's own arrays can have the memory between calls.
        spare_pages: how many more pages there would be room for, if the batch could fill them.
        slot_bytes: the size of one sequence's state, over all recurrent layers.
    """

    max_context: int
    max_batch: int
    pages: int
    page_bytes: int
    scratch_bytes: int
    per_call: bool
    spare_pages: int = 0
    slot_bytes: int = 0

    @property
    def state_slots(self) -> int:
        return state_slots(self.max_batch)

    @property
    def state_bytes(self) -> int:
        return self.state_slots * self.slot_bytes

    @property
    def cache_bytes(self) -> int:
        return self.pages * self.page_bytes + self.state_bytes

    @property
    def small_pages(self) -> int:
        """The pages of a light call: those of one whole context, or two for every slot."""
        if not self.per_call:
            return self.pages
        return min(self.pages, max(pages_for(self.max_context), 2 * self.max_batch))


@dataclasses.dataclass(frozen=True)
class RecordingLimits:
    """Keeps one program's recorded rows within a budget, by shorter chunks and decode loops.

    Attributes:
        rows: the most tokens that a prefill step records.
        steps: the most steps in one call of the decode loop.
        bytes: the device memory that recording then takes.
    """

    rows: int = 2**30
    steps: int = MAX_DECODE_STEPS
    bytes: int = 0


def state_slots(max_batch: int) -> int:
    """The recurrent states in the cache. Scoring needs two for each context: see `Engine.run`."""
    return max(max_batch, 2)


def recording_limits(
    limits: Limits, row_bytes: int, max_chunk: int, step_rows: int, is_summed: bool
) -> RecordingLimits:
    """The limits for a call with `step_rows` rows in each decode step, or 0 if it has none."""
    brief = previous_power_of_2(_LOOP_RECORDING_BYTES // max(row_bytes * step_rows, 1))
    # Each layer's values and their stacked copy are alive at once, unless they are only summed. So
    # are the buffers of two decode loops.
    row_bytes *= 1 if is_summed else 2
    fitting = _recording_budget(limits) // row_bytes
    rows, steps = previous_power_of_2(fitting), previous_power_of_2(fitting // max(step_rows, 1))
    steps = min(steps, max(brief, _MIN_LOOP_STEPS), MAX_DECODE_STEPS)
    return RecordingLimits(rows, steps, row_bytes * max(min(rows, max_chunk), steps * step_rows))


def chunk_with_scores(
    limits: Limits, score_bytes: int, min_chunk: int, max_chunk: int
) -> tuple[int, int]:
    """The most tokens in a chunk whose layers keep every token's block scores, and their bytes."""
    held = _SCORE_COPIES * score_bytes
    fitting = previous_power_of_2(_recording_budget(limits) // 2 // held)
    chunk = min(max(fitting, min_chunk), max_chunk)
    return chunk, chunk * held


def _recording_budget(limits: Limits) -> int:
    return max(_MIN_RECORDING_BYTES, (limits.pages + limits.spare_pages) * limits.page_bytes // 2)


def pages_for_call(limits: Limits, needed: int, recording_bytes: int, devices: int) -> int:
    """The size of the cache for a call that can fill up to `needed` pages.

    Each size is compiled for, so there are two: a small one that is quick to allocate, and the
    whole. If less memory is free than when the model was loaded, they shrink in large steps.
    """
    if not limits.per_call:
        return limits.pages
    free = (free_bytes(devices) or 0) - recording_bytes
    if free < 0:
        raise OutOfMemoryError(
            f"what one step records or edits needs {show_bytes(recording_bytes)}, more than "
            f"{device_name()} has free; record fewer layers, or lower max_batch or max_context"
        )
    room = cache_budget(max(free - limits.state_bytes, 0), _MAX_FRACTION, limits.scratch_bytes)
    pages = limits.small_pages if needed <= limits.small_pages else limits.pages
    while pages > 1 and pages * limits.page_bytes > room:
        pages = pages * 3 // 4
    return agreed_pages(pages, devices)


def cache_budget(free: int, fraction: float, scratch: int) -> int:
    """The bytes for the cache. Few steps need all of `scratch`, so the cache has a minimum."""
    return max(int(free * fraction) - scratch, free // 4)


def agreed_pages(pages: int, devices: int) -> int:
    """The smallest of all processes' numbers, since they must all schedule alike."""
    if devices > 1 and jax.process_count() > 1:
        return int(multihost_utils.process_allgather(pages).min())
    return pages
