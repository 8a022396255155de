"""The online softmax of the Mosaic attention kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.mosaic_parts import across, per_row
from moejax_kernels.ops.attention.triton_parts import MASKED


class Softmax(NamedTuple):
    """Each row's largest logit in base 2 and its sum [rows], and the last terms [rows, keys]."""

    top: jax.Array
    total: jax.Array
    terms: Any = None

    @classmethod
    def empty(cls, rows: int) -> "Softmax":
        return cls(per_row(rows, MASKED.value), per_row(rows, 0))

    def add(
        self, logits: jax.Array, scale: jax.Array | float, wanted: jax.Array | None = None
    ) -> tuple["Softmax", jax.Array]:
        """Adds unscaled logits [rows, keys], in the rows that are `wanted` [rows] or else in all.

        Also returns the factor [rows] for the sums so far.
        """
        top = offset = jnp.maximum(self.top, logits.max(1) * scale)
        if wanted is not None:
            top, offset = jnp.where(wanted, top, self.top), jnp.where(wanted, top, jnp.inf)
        terms = jnp.exp2(logits * scale - across(offset, logits.shape[1]))
        decay = jnp.exp2(self.top - top)
        return Softmax(top, self.total * decay + terms.sum(1), terms), decay

    def rounded(self) -> "Softmax":
        """With the terms as the tensor cores take them."""
        return self._replace(terms=self.terms.astype(jnp.bfloat16))
