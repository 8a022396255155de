"""The token embedding and the output head. On a mesh, both are sharded by vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels.gemm.xla import matmul, narrow_matmul
from moejax_kernels.gradients import differentiable
from moejax_models.layers.scope import Scope
from moejax_models.parallel.mesh import AXES, all_reduce
from moejax_models.weights.specs import Role


def _logits_autodiff(x: jax.Array, table: jax.Array) -> jax.Array:
    return narrow_matmul(x, table, table.dtype).astype(jnp.float32)


def _logits_forward(x: jax.Array, table: jax.Array) -> jax.Array:
    """Pads a single row, for which XLA on a GPU may first write the whole table out in float32.

    `matmul` does not do this on a GPU, because padding slows down the smaller projections.
    """
    if len(x) == 1 and jax.default_backend() == "gpu":
        return matmul(jnp.pad(x, ((0, 1), (0, 0))), table)[:1]
    return matmul(x, table)


_logits = differentiable(_logits_forward, _logits_autodiff, has_vmap=True)


class Embedding(nnx.Module):
    role: Role = "embedding"

    def __init__(self, scope: Scope, vocab_size: int, hidden: int) -> None:
        self.vocab_size, self.parallel = vocab_size, scope.options.parallel
        self.weight = scope.param(self.role, vocab_size, hidden)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Token ids [T] -> [T, hidden]."""
        # The barrier keeps XLA on the CPU from upcasting the whole table before the decode loop.
        weight, ids = lax.optimization_barrier((self.weight.get_value(), ids))
        if self.parallel.devices == 1:
            return weight[ids]
        rows = ids - lax.axis_index(AXES) * len(weight)
        is_local = (rows >= 0) & (rows < len(weight))
        return all_reduce(jnp.where(is_local[:, None], weight[rows * is_local], 0), self.parallel)

    def attend(self, x: jax.Array) -> jax.Array:
        """Uses the table as a head: x [T, hidden] -> float32 logits [T, vocabulary]."""
        logits = _logits(x, self.weight.get_value())
        if self.parallel.devices == 1:
            return logits
        return lax.all_gather(logits, AXES, axis=1, tiled=True)[:, : self.vocab_size]


class Head(Embedding):
    """An output head that is not tied to the embedding."""

    role: Role = "head"

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.attend(x)
