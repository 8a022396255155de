"""The small modules that attention and the feed-forwards are made of."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels import QuantizedArray, dequantize, linear
from moejax_kernels.gemm.xla import matmul
from moejax_kernels.quantized import Weight
from moejax_kernels.rounding import quantize_activations
from moejax_models.config import ModelConfig
from moejax_models.parallel import AXES
from moejax_models.step import KernelOptions, Step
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
        out = self._multiply(x, self.weight.get_value(), step.options)
        return out if self.bias is None else out + self.bias.get_value()

    def _multiply(self, x: jax.Array, weight: Weight, options: KernelOptions) -> jax.Array:
        activations = options.rounding([weight])
        return linear(
            x, weight, activations=activations, backend=options.linear, tuning=options.tuning
        )


class PartialLinear(Linear):
    """One whose inputs are split over the devices, so that its result is a term of a sum."""

    def _multiply(self, x: jax.Array, weight: Weight, options: KernelOptions) -> jax.Array:
        if options.parallel.devices == 1 or options.rounding_group(weight) != 0:
            return super()._multiply(x, weight, options)
        # A whole row has one FP8 scale, so it is rounded beside its maximum over all devices.
        assert isinstance(weight, QuantizedArray)
        most = lax.pmax(jnp.abs(x).max(1, keepdims=True), AXES)
        rows = quantize_activations(jnp.concatenate([x, most], 1), weight)
        scales = dequantize(
            dataclasses.replace(rows, values=jnp.ones_like(most, rows.values.dtype))
        )
        unscaled = dataclasses.replace(weight, input_scale=jnp.ones((1, 1), jnp.float32))
        out = super()._multiply(rows.values[:, :-1].astype(x.dtype), unscaled, options)
        return (out * scales).astype(x.dtype)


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
