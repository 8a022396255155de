"""The norms, and the residual stream that they read."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels.ops.add_norm.xla import add_terms, rms_norm
from moejax_models.config import ModelConfig
from moejax_models.layers.scope import Scope
from moejax_models.parallel.mesh import all_reduce


class RMSNorm(nnx.Module):
    def __init__(
        self, scope: Scope, size: int, model: ModelConfig, eps: float | None = None
    ) -> None:
        self.weight = scope.param("offset" if model.norm_offset else "norm", size)
        self.eps, self.offset = eps or model.norm_eps, model.norm_offset

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., size] -> [..., size], computed in float32."""
        return rms_norm(x, self.weight.get_value(), self.eps, self.offset)


class ProjectionNorm(RMSNorm):
    """An RMS norm over all the heads of a projection, which a mesh shards among its devices."""

    def __init__(self, scope: Scope, size: int, model: ModelConfig, replicas: int = 1) -> None:
        """`replicas` counts the devices that hold each head."""
        super().__init__(scope, size, model)
        self.parallel, self.count = scope.options.parallel, size * replicas

    def __call__(self, x: jax.Array) -> jax.Array:
        """One device's part of a projection [T, local size] -> the same shape."""
        wide, weight = x.astype(jnp.float32), self.weight.get_value().astype(jnp.float32)
        mean = all_reduce(jnp.square(wide).sum(-1, keepdims=True), self.parallel) / self.count
        return (wide * lax.rsqrt(mean + self.eps) * (weight + self.offset)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int, eps: float) -> None:
        self.weight, self.eps = scope.param("norm", size), eps
        self.bias = (scope / "bias").param("bias", size)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., size] -> [..., size], computed in float32."""
        wide = x.astype(jnp.float32)
        normed = rms_norm(wide - wide.mean(-1, keepdims=True), self.weight.get_value(), self.eps, 0)
        return (normed + self.bias.get_value()).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residual:
    """The residual stream `x + scale * sum(terms)`, of arrays [T, hidden].

    The sum is deferred, so that the next norm's kernel can compute it.
    """

    x: jax.Array
    terms: tuple[jax.Array, ...] = ()
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    def sum(self) -> jax.Array:
        return add_terms(self.x, self.terms, self.scale)
