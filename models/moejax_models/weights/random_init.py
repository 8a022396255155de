"""Seeded weights, made on the device.

They come from an integer hash of each element's index. That gives the same numbers on every device,
and billions of them in seconds on a CPU, where `jax.random` takes many minutes.
"""

import functools
import hashlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moejax_kernels.quantization.formats import Weight
from moejax_models.weights.precision import Precision, WeightForm
from moejax_models.weights.specs import Role, WeightSpec

# The mean and spread of each kind of vector. Larger biases would make the tokens choose alike.
_VECTORS = {
    "norm": (1, 0.1),
    "offset": (0, 0.1),
    "selection bias": (0, 0.002),
    "bias": (0, 0.02),
    "sinks": (0, 1),
    "decay": (-2, 1),  # A typical head then forgets over some tens of tokens.
    "cache scales": (1, 0),
}


def random_weight(spec: WeightSpec, precision: Precision, seed: int) -> Weight:
    """A weight that depends on the seed and its name alone.

    Embeddings have unit variance and matrices preserve it, but those that write to the residual
    stream in layer n are divided by sqrt(2 (n + 1)). At full size, attention would double what all
    tokens have in common at each layer, until they all chose the same experts.
    """
    writes = re.fullmatch(r"layers\.(\d+)\..*\.(o|down)", spec.name)
    gain = (2 * (int(writes[1]) + 1)) ** -0.5 if writes else 1.0
    stack = spec.shape[:-2]
    digest = hashlib.shake_128(f"{seed} {spec.name}".encode()).digest(8 * math.prod(stack))
    keys = np.frombuffer(digest, "<u4").reshape(*stack, 2)
    return _generate(keys, gain, spec.shape[-2:], spec.role, precision.form(spec))


def unit_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Near-normal float32 values of unit variance, from uint32 `key` [2]: sums of four bytes."""
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    for word in key:
        bits = _mix(bits + word)
    total = sum((bits >> shift) & 255 for shift in (0, 8, 16, 24))
    return (jnp.asarray(total, jnp.float32) - 510) * ((256**2 - 1) / 3) ** -0.5


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _generate(
    keys: jax.Array, gain: float, shape: tuple[int, ...], role: Role, form: WeightForm
) -> Weight:
    def generate(key: jax.Array) -> Weight:
        values = unit_normal(key, shape)
        if role in _VECTORS:
            values = _VECTORS[role][0] + _VECTORS[role][1] * values
        elif role != "embedding":
            values *= gain * shape[-1] ** -0.5
        return form.convert(values)

    def generate_bits(key: jax.Array) -> Weight:
        return jax.tree.map(lambda a: a.view(f"uint{8 * a.dtype.itemsize}"), generate(key))

    if keys.ndim == 1:
        return generate(keys)
    # An expert at a time, so that the whole stack never exists in float32; and as bits, since XLA
    # on the CPU would convert the whole stack for each.
    abstract = jax.eval_shape(generate, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return jax.tree.map(lambda bits, a: bits.view(a.dtype), lax.map(generate_bits, keys), abstract)
