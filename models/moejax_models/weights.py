"""How a module gets its weights: it describes each one, and a source supplies it.

The same constructor so builds a model of shapes alone, of random numbers, or from a checkpoint.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import quantize
from moejax_kernels.errors import check_choice
from moejax_kernels.quantized import FORMATS, Weight

# An "offset" is a norm's weight to which 1 is added. Cache scales are [2], for keys and values.
Role = Literal[
    "matrix",
    "router",
    "float32 router",
    "bias",
    "embedding",
    "head",
    "norm",
    "offset",
    "cache scales",
]
_FLOAT32 = ("float32 router", "bias", "cache scales")


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight. Its name is its module's path, and matrices are [..., outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    role: Role


Source = Callable[[WeightSpec], Weight]


@dataclasses.dataclass(frozen=True)
class Scope:
    """A source, seen from one place in the model."""

    source: Source
    path: tuple[str, ...] = ()

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.source, (*self.path, str(name)))

    def param(self, role: Role, *shape: int) -> nnx.Param[Any]:
        return nnx.Param(self.source(WeightSpec(".".join(self.path), shape, role)))


@dataclasses.dataclass(frozen=True)
class Precision:
    """How weights are held: matrices in the `quantize` format if given, all else in `dtype`."""

    dtype: str = "bfloat16"
    quantize: str | None = None

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("bfloat16", "float32"))
        if self.quantize is not None:
            check_choice("quantize", self.quantize, FORMATS)

    def store(self, role: Role, values: jax.Array) -> Weight:
        """Converts a weight to the form that the model holds it in."""
        if role == "matrix" and self.quantize:
            return quantize(values, self.quantize)
        return values.astype(jnp.float32 if role in _FLOAT32 else self.dtype)

    @functools.cache  # noqa: B019 - there are only a few precisions and shapes.
    def abstract(self, role: Role, shape: tuple[int, ...]) -> Weight:
        """That form's shapes and dtypes."""
        values = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.eval_shape(functools.partial(self.store, role), values)


def size_in_bytes(tree: Any) -> int:
    """The memory that a pytree of arrays, or of their shapes, takes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
