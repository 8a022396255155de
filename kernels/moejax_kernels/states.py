"""Recurrent states, which are kept by slot: entry b of a ragged batch continues from slot b.

A sequence whose new tokens start at position 0 starts from zeros, whatever its slot holds. A slot
that gets no new tokens is left as it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.errors import ArgumentError
from moejax_kernels.paging import RaggedBatch, check_batch


class Spans(NamedTuple):
    """Each sequence's rows from `begin` [B] up to `end` [B], without those that are padding.

    `resumes` [B] says whether the sequence has earlier tokens, so that its slot's state counts.
    """

    begin: jax.Array
    end: jax.Array
    resumes: jax.Array

    @classmethod
    def of(cls, batch: RaggedBatch) -> "Spans":
        end, count = batch.starts[1:], jnp.minimum(jnp.diff(batch.starts), batch.lengths)
        return cls(end - count, end, batch.lengths > count)


def check_slots(batch: RaggedBatch, slots: int) -> None:
    """Raises unless a state with this many slots has one for each entry of the batch."""
    check_batch(batch)
    if len(batch.lengths) > slots:
        raise ArgumentError(
            f"the batch has {len(batch.lengths)} sequences, but the state has only {slots} slots"
        )
