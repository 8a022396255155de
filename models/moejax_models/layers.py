"""The small modules that attention and the feed-forwards are made of."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels import linear
from moejax_kernels.gemm.xla import matmul
from moejax_models.config import ModelConfig
from moejax_models.step import Step
from moejax_models.weights import Role, Scope


class RMSNorm(nnx.Module):
    def __init__(
        self, scope: Scope, size: int, model: ModelConfig, eps: float | None = None
    ) -> None:
        self.weight = scope.param("offset" if model.norm_offset else "norm", size)
        self.eps, self.offset = eps or model.norm_eps, model.norm_offset

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., size] -> [..., size], computed in float32."""
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (wide * (self.weight.get_value().astype(jnp.float32) + self.offset)).astype(x.dtype)


class Linear(nnx.Module):
    """A matrix that may be quantized."""

    def __init__(self, scope: Scope, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = scope.param("matrix", outputs, inputs)
        self.bias = (scope / "bias").param("bias", outputs) if bias else None

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        """[T, inputs] -> [T, outputs]."""
        options, weight = step.options, self.weight.get_value()
        out = linear(
            x,
            weight,
            activations=options.rounding([weight]),
            backend=options.linear,
            tuning=options.tuning,
        )
        return out if self.bias is None else out + self.bias.get_value()


class Table(nnx.Module):
    """A vector for each token or expert, never quantized: an embedding, a head or a router."""

    def __init__(
        self, scope: Scope, role: Role, entries: int, size: int, bias: bool = False
    ) -> None:
        self.weight = scope.param(role, entries, size)
        self.bias = (scope / "bias").param("bias", entries) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """The logits of x [T, size] against every entry -> float32 [T, entries]."""
        logits = matmul(x, self.weight.get_value())
        return logits if self.bias is None else logits + self.bias.get_value()

    def look_up(self, ids: jax.Array) -> jax.Array:
        """ids [T] -> [T, size]."""
        # Tied to the ids, so that XLA on the CPU does not widen the whole table before a loop.
        weight, ids = lax.optimization_barrier((self.weight.get_value(), ids))
        return weight[ids]
