"""The requests that read a prompt's logits: all of them, or those of some continuations."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from moejax.engine.request import Request
from moejax.engine.runner.head import Chunk
from moejax.engine.runner.inputs import Span
from moejax.probes.request_probe import RequestProbe
from moejax_kernels.errors import MoejaxError


@dataclasses.dataclass(eq=False)
class LogitsRequest(Request):
    """Fills in `logits`, float32 [tokens, vocabulary]."""

    logits: Any = None

    @property
    def first_read(self) -> int:
        return 0


@dataclasses.dataclass(eq=False)
class Continuation:
    """Tokens to score: their summed log-probability, and whether greedy decoding gives them."""

    tokens: list[int]
    logprob: float = 0.0
    is_greedy: bool = True


@dataclasses.dataclass(eq=False)
class ScoringRequest(Request):
    """Scores continuations of one prompt, which take turns on the cache pages behind it."""

    continuations: list[Continuation] = dataclasses.field(default_factory=list)

    def segments(self) -> list[list[int]]:
        self._longer = [one for one in self.continuations if len(one.tokens) > 1]
        return [self.prompt, *(one.tokens[:-1] for one in self._longer)]

    def length_after(self, steps: int) -> int:
        return len(self.prompt) + max(len(one.tokens) for one in self.continuations)

    def targets(self, span: Span) -> Iterator[tuple[int, int, Continuation]]:
        """Each row of the span that predicts a token to score, that token, and its continuation."""
        if span.segment:
            one, first = self._longer[span.segment - 1], span.position - len(self.prompt) + 1
            yield from ((row, one.tokens[first + row], one) for row in range(len(span.tokens)))
        elif span.ends_prompt:
            yield from ((len(span.tokens) - 1, one.tokens[0], one) for one in self.continuations)


def scoring_requests(
    contexts: Sequence[list[int]], continuations: Sequence[Continuation],
    probes: Sequence[RequestProbe | None],
) -> list[ScoringRequest]:  # fmt: skip
    """One request for each distinct context and intervention, so that it is prefilled once."""
    requests: dict[Any, ScoringRequest] = {}
    for context, continuation, probe in zip(contexts, continuations, probes, strict=True):
        key = tuple(context), probe and probe.salt
        requests.setdefault(key, ScoringRequest(context, probe)).continuations.append(continuation)
    return list(requests.values())


def read_out(chunk: Chunk, spans: Sequence[Span], requests: Sequence[Any]) -> None:
    """Gives each slot's request what it wants of a chunk's logits."""
    starts = list(itertools.accumulate((len(span.tokens) for span in spans), initial=0))
    slots = [slot for slot in zip(requests, spans, starts, strict=False) if slot[1].tokens]
    if isinstance(slots[0][0], LogitsRequest):
        logits = chunk.logits(starts[-1])
        for request, span, start in slots:
            if request.logits is None:
                request.logits = np.empty((len(request.prompt), logits.shape[1]), np.float32)
            count = len(span.tokens)
            request.logits[span.position : span.position + count] = logits[start : start + count]
    elif isinstance(slots[0][0], ScoringRequest):
        targets = [(at + row, *rest) for one, span, at in slots for row, *rest in one.targets(span)]
        rows, tokens = (np.array([target[n] for target in targets], np.int32) for n in (0, 1))
        logprobs, greedy = chunk.token_logprobs(rows, tokens)
        if np.isnan(logprobs).any():  # An edit may rightly give a token minus infinity.
            raise MoejaxError(
                "the model's logits are not finite; check its weights, and any edit, for NaN or "
                "infinity"
            )
        for (*_, continuation), logprob, is_greedy in zip(targets, logprobs, greedy, strict=True):
            continuation.logprob += logprob
            continuation.is_greedy &= is_greedy
