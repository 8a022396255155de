"""Describes a model's weights, so that a loader can supply them and a save can name them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax import nnx

from moejax_kernels.quantization.formats import Weight

# An "offset" is a norm's weight to which 1 is added. Cache scales are [2], for keys and values.
# A token map holds the id that each row of a draft's head stands for. A head gate is a small
# matrix with one output for each head, and a decay is a vector in a recurrent layer's decay rate.
Role = Literal[
    "matrix",
    "router",
    "float32 router",
    "selection bias",
    "bias",
    "sinks",
    "head gate",
    "convolution",
    "decay",
    "embedding",
    "head",
    "norm",
    "offset",
    "cache scales",
    "token map",
]


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """One weight. Its name is its module's path, and matrices are [..., outputs, inputs]."""

    name: str
    shape: tuple[int, ...]
    role: Role


WeightLoader = Callable[[WeightSpec], Weight]  # It may return an abstract array.


def named_variables(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """The variable that holds each weight, by the name in its `WeightSpec`."""
    return {
        ".".join(map(str, path)).removesuffix(".weight"): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
    }


def named_weights(model: nnx.Module) -> dict[str, Weight]:
    """Every weight, by the name in its `WeightSpec`."""
    return {name: variable.get_value() for name, variable in named_variables(model).items()}


def size_in_bytes(tree: Any) -> int:
    """The memory that a pytree of arrays, or of abstract arrays, takes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
