"""Turns the host's description of each slot into the programs' arrays, in a few padded sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.engine.runner.params import SamplingParams
from moejax.engine.runner.sampling import GENERATED, IN_PROMPT, Penalties, Sampling
from moejax.probes.request_probe import RequestProbe
from moejax_kernels import RaggedBatch
from moejax_kernels.powers import next_power_of_2


class Span(NamedTuple):
    """The tokens that one slot prefills in one chunk.

    Attributes:
        position: that of the first token.
        next_token: the token after the last one, or None at the end of a segment.
        segment: which of the request's segments the tokens belong to. The prompt is segment 0.
    """

    tokens: list[int]
    position: int = 0
    next_token: int | None = None
    probe: RequestProbe | None = None
    segment: int = 0

    @property
    def ends_prompt(self) -> bool:
        return bool(self.tokens) and not self.segment and self.next_token is None


IDLE = Span([])
_IDLE_PARAMS = SamplingParams(max_new_tokens=1)


class DecodeState(NamedTuple):
    """The B sequences that decode together, as int32 arrays [B]; or one of them, as integers.

    Attributes:
        last_token: the newest token, which is not in the cache yet.
        length: the sequence's length with that token.
        num_generated: how many of its tokens were generated.
        remaining: how many more it may generate. This is 0 in an idle slot.
    """

    last_token: Any
    length: Any
    num_generated: Any
    remaining: Any


class SlotState(NamedTuple):
    """One generating request. `stream` is its index and sample, which join the seed."""

    params: SamplingParams
    prompt: Sequence[int]
    generated: Sequence[int]
    stream: tuple[int, int] = (0, 0)
    probe: RequestProbe | None = None

    @property
    def state(self) -> DecodeState:
        count, last = len(self.generated), (self.generated or self.prompt)[-1]
        return DecodeState(
            last, len(self.prompt) + count, count, self.params.max_new_tokens - count
        )


def bucket(size: int, minimum: int = 1) -> int:
    """The power of two that `size` is padded to."""
    return max(minimum, next_power_of_2(size))


def padded(rows: Sequence[Sequence[int]], width: int, fill: int) -> Any:
    """Rows of unequal length, as int32 [rows, width]."""
    out = np.full((len(rows), width), fill, np.int32)
    for target, row in zip(out, rows, strict=True):
        target[: len(row)] = row
    return out


def prefill_inputs(
    spans: Sequence[Span], page_table: Any, min_tokens: int
) -> tuple[jax.Array, RaggedBatch]:
    """Packs the spans end to end. Returns the padded tokens [T] and their batch."""
    starts: Any = np.cumsum([0, *(len(span.tokens) for span in spans)], dtype=np.int32)
    lengths: Any = np.array([span.position + len(span.tokens) for span in spans], np.int32)
    flat = [token for span in spans for token in span.tokens]
    tokens = padded([flat], bucket(len(flat), min_tokens), 0)[0]
    return tokens, RaggedBatch(starts, lengths, page_table, max_query_len=len(tokens))


def decode_inputs(
    slots: Sequence[SlotState | None], vocab_size: int
) -> tuple[DecodeState, Sampling, jax.Array]:
    """The slots' state, their sampling parameters, and their stop tokens [B, S]."""
    filled = [slot or SlotState(_IDLE_PARAMS, (), ()) for slot in slots]
    each, states = [slot.params for slot in filled], [s.state if s else (0,) * 4 for s in slots]
    most = max(params.top_logprobs for params in each)
    sampling = Sampling(
        temperature=np.array([min(params.temperature, 1e30) for params in each], np.float32),
        top_k=np.array([min(params.top_k or vocab_size, vocab_size) for params in each], np.int32),
        top_p=np.array([params.top_p or 1 for params in each], np.float32),
        min_p=np.array([params.min_p or 0 for params in each], np.float32),
        stream=np.array(
            [(*divmod(int(s.params.seed), 2**32), *s.stream) for s in filled], np.uint32
        ),
        penalties=_penalties(filled, vocab_size) if any(p.has_penalties for p in each) else None,
        top_logprobs=most and min(bucket(int(most), 8), vocab_size),
    )
    stops = [params.stop_token_ids for params in each]
    state = DecodeState(*np.array(states, np.int32).T.copy())
    return state, sampling, padded(stops, bucket(max(map(len, stops)), 64), -1)


def _penalties(slots: Sequence[SlotState], vocab_size: int) -> Penalties:
    """The values are clipped to where float32 logits cannot overflow."""
    seen: Any = np.zeros((len(slots), vocab_size), np.int8)
    for row, slot in zip(seen, slots, strict=True):
        row[list(slot.prompt)], row[list(slot.generated)] = IN_PROMPT, GENERATED
    repetition: Any = np.clip([float(s.params.repetition_penalty) for s in slots], 1e-20, 1e20)
    presence: Any = np.clip([float(s.params.presence_penalty) for s in slots], -1e30, 1e30)
    return Penalties(repetition.astype(np.float32), presence.astype(np.float32), seen)
