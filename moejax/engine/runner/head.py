"""Applies the model's head to hidden states, of which the device holds few logits at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from moejax.engine.runner import programs
from moejax.engine.runner.flat_model import FlatDecoder
from moejax.engine.runner.inputs import bucket
from moejax.engine.runner.limits import LOGIT_ROWS
from moejax.probes.capture import gather_rows
from moejax.probes.edits import RowEdits

_MIN_ROWS = 16  # The smallest batch of rows that the head is compiled for.


class Chunk(NamedTuple):
    """What the head needs of a chunk after its prefill.

    Attributes:
        hidden: the final hidden states [T, hidden].
        last, last_rows: each slot's last one [max_batch, hidden], and its row [slots].
        logit_edits: the edits of the rows' logits, if there are any.
    """

    model: FlatDecoder
    hidden: jax.Array
    last: jax.Array
    last_rows: np.ndarray
    logit_edits: RowEdits | None

    def logits(self, count: int) -> np.ndarray:
        """The float32 logits [count, vocabulary] of the first rows."""
        return _in_host_array(
            self.model, count, lambda rows: programs.logits(self.model.whole, *self._gather(rows))
        )

    def token_logprobs(
        self, rows: np.ndarray, tokens: np.ndarray
    ) -> tuple[list[float], list[bool]]:
        """Each token's log-probability after its row, and whether it is the argmax."""
        logprobs, greedy = np.empty(len(rows), np.float32), np.empty(len(rows), bool)
        # Padding is cheap on an accelerator, so there one compiled size serves every batch.
        min_rows = _MIN_ROWS if jax.default_backend() == "cpu" else LOGIT_ROWS
        for part, some in _in_batches(rows, min_rows):
            targets = np.resize(tokens[part], len(some))
            results = programs.token_logprobs(self.model.whole, *self._gather(some), targets)
            logprobs[part], greedy[part] = (a[: len(rows[part])] for a in jax.device_get(results))
        return logprobs.tolist(), greedy.tolist()

    def edits_of(self, rows: np.ndarray) -> RowEdits | None:
        """The edits of some rows' logits."""
        if (edits := self.logit_edits) is None:
            return None
        return RowEdits(edits.groups, *gather_rows((edits.variants, edits.tokens), rows))

    def _gather(self, rows: np.ndarray) -> tuple[jax.Array, RowEdits | None]:
        return gather_rows(self.hidden, rows), self.edits_of(rows)


def unembed(model: FlatDecoder, x: np.ndarray) -> np.ndarray:
    """A residual stream [T, hidden] in the model's dtype -> float32 logits [T, vocabulary]."""
    return _in_host_array(model, len(x), lambda rows: programs.unembed(model.whole, x[rows]))


def _in_host_array(
    model: FlatDecoder, count: int, logits: Callable[[np.ndarray], jax.Array]
) -> np.ndarray:
    out = np.empty((count, model.config.vocab_size), np.float32)
    for part, rows in _in_batches(np.arange(count, dtype=np.int32)):
        out[part] = np.asarray(logits(rows))[: len(out[part])]
    return out


def _in_batches(rows: np.ndarray, min_rows: int = _MIN_ROWS) -> Iterator[tuple[slice, np.ndarray]]:
    """Slices of at most LOGIT_ROWS of `rows`, each with its rows padded to a power of two."""
    for first in range(0, len(rows), LOGIT_ROWS):
        part = slice(first, first + LOGIT_ROWS)
        yield part, np.resize(rows[part], bucket(len(rows[part]), min_rows))
