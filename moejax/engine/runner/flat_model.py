"""A flattened model. Walking 48 layers of modules at every call would take 40 milliseconds."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from moejax_models.config import ModelConfig, expert_layers
from moejax_models.decoder import Decoder, LayerStack, local_attention
from moejax_models.user_code import has_user_code


class UserCode:
    """Marks one call of a model that holds a user's code, which may have changed since the last.

    Attributes:
        fingerprints: those of the programs that the call has traced, by function and input types.
    """

    def __init__(self) -> None:
        self.fingerprints: dict[Any, bytes] = {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """A model's arrays and tree structure, and on several devices each array's partition spec.

    `user_code` is None for a model that is all moejax's. Otherwise a `Program` replaces it with the
    fingerprint of what the model now computes, and so finds the right compiled program.
    """

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})
    specs: tuple[PartitionSpec, ...] = dataclasses.field(default=(), metadata={"static": True})
    user_code: UserCode | bytes | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, model: LayerStack) -> "FlatModel":
        arrays, structure = jax.tree.flatten(model)
        if model.options.parallel.devices == 1:
            return cls(arrays, structure)
        named = (one for one in _shardings(arrays) if isinstance(one, jax.NamedSharding))
        return cls._on(next(named).mesh, arrays, structure)

    def layers_of(self, model: Decoder) -> list["FlatModel"]:
        """Each layer of `model`, which this was made of, flattened on its own.

        Equal layers share one structure, since JAX compares different objects slowly.
        """
        layers, structures = [], dict[Any, Any]()
        for layer in model.layers:
            arrays, structure = jax.tree.flatten(layer)
            flat = self._on(self.mesh, arrays, structures.setdefault(structure, structure))
            is_users = self.user_code and has_user_code(layer)
            layers.append(dataclasses.replace(flat, user_code=self.user_code if is_users else None))
        return layers

    @classmethod
    def _on(cls, mesh: Any, arrays: list[Any], structure: Any) -> "FlatModel":
        # The weights of a user's own module are on no mesh, so they are replicated.
        specs = (getattr(one, "spec", PartitionSpec()) for one in _shardings(arrays))
        return cls(arrays, structure, mesh, tuple(specs) if mesh else ())

    def build(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)


def _shardings(arrays: list[Any]) -> list[Any]:
    return [getattr(array, "sharding", None) for array in arrays]


class FlatDecoder(NamedTuple):
    """A decoder as the programs take it: whole, and layer by layer for prefill.

    Attributes:
        reuses_selection: for each layer, whether it attends to what the layer before it chose.
        is_stock: whether it has only moejax's modules, and the expert layers that `config` lists.
    """

    whole: FlatModel
    layers: list[FlatModel]
    config: ModelConfig
    reuses_selection: list[bool]
    is_stock: bool

    @classmethod
    def of(cls, model: Decoder, user_code: UserCode | None = None) -> "FlatDecoder":
        whole = dataclasses.replace(FlatModel.of(model), user_code=user_code)
        reuses = [local_attention(layer).reuses_selection for layer in model.layers]
        layers = () if user_code else enumerate(model.layers)
        moes = {number: layer.moe.config for number, layer in layers if hasattr(layer, "moe")}
        is_stock = not user_code and moes == expert_layers(model.config)
        return cls(whole, whole.layers_of(model), model.config, reuses, is_stock)


class Flattener:
    """Flattens a model again only if it may have changed."""

    def __init__(self, model: Decoder) -> None:
        self.model = model
        self._flat: FlatDecoder | None = None
        self._variables: list[nnx.Variable[Any]] = []
        self._modules: list[nnx.Module] = []
        self._seen: list[Any] = []

    def __call__(self) -> FlatDecoder:
        now = self._contents()
        if self._flat and len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return self._flat
        self._flat = None
        if has_user_code(self.model):  # It may change in ways that its attributes do not show.
            return FlatDecoder.of(self.model, UserCode())
        nodes = [node for _, node in nnx.iter_graph(self.model)]
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._modules = [node for node in nodes if isinstance(node, nnx.Module)]
        self._flat, self._seen = FlatDecoder.of(self.model), self._contents()
        return self._flat

    def _contents(self) -> list[Any]:
        attributes = [value for module in self._modules for value in vars(module).values()]
        return attributes + [variable.get_raw_value() for variable in self._variables]
