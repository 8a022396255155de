"""A model taken apart, since walking 48 layers of modules at every call takes 40 milliseconds."""

import dataclasses
import operator
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from moejax_models.decoder import Decoder, Stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """Its arrays and the rest; and on several devices, how each array is split."""

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})
    specs: tuple[PartitionSpec, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, model: Stack) -> "FlatModel":
        arrays, structure = jax.tree.flatten(model)
        if model.options.parallel.devices == 1:
            return cls(arrays, structure)
        mesh = model.norm.weight.get_value().sharding.mesh
        # The weights of a user's own module are on no mesh, so every device gets them whole.
        shardings = (getattr(array, "sharding", None) for array in arrays)
        specs = tuple(getattr(sharding, "spec", PartitionSpec()) for sharding in shardings)
        return cls(arrays, structure, mesh, specs)

    def build(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)


class Flattener:
    """Takes a model apart again only if it may have changed."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._flat: FlatModel | None = None
        self._variables: list[nnx.Variable[Any]] = []
        self._modules: list[nnx.Module] = []
        self._seen: list[Any] = []

    def __call__(self) -> FlatModel:
        now = self._contents()
        if self._flat and len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return self._flat
        flat, nodes = FlatModel.of(self.model), [node for _, node in nnx.iter_graph(self.model)]
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._modules = [node for node in nodes if isinstance(node, nnx.Module)]
        self._seen = self._contents()
        # A user's own module may change in ways that its attributes do not show.
        self._flat = flat if all(map(_is_known, self._variables + self._modules)) else None
        return flat

    def _contents(self) -> list[Any]:
        attributes = [value for module in self._modules for value in vars(module).values()]
        return attributes + [variable.get_raw_value() for variable in self._variables]


def _is_known(node: Any) -> bool:
    ours = type(node).__module__.startswith("moejax_models.")
    return ours or type(node) in (nnx.List, nnx.Param, nnx.Variable)
