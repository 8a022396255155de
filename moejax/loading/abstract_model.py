"""A model or a draft as abstract arrays, whole and as one device's shard, and its construction."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from moejax.loading import edits, placement
from moejax.utils import memory, progress
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_models.context import KernelOptions
from moejax_models.decoder import LayerStack
from moejax_models.parallel.mesh import Parallel
from moejax_models.parallel.sharding import Shards, shards_for
from moejax_models.weights import slicing
from moejax_models.weights.precision import Precision, WeightForm
from moejax_models.weights.slicing import Region
from moejax_models.weights.specs import WeightLoader, WeightSpec, named_weights, size_in_bytes

M = TypeVar("M", bound=LayerStack)
StoredWeights = Callable[[WeightSpec], Weight | None]  # A weight's abstract form, if quantized.
RegionReader = Callable[[WeightSpec, Region], Weight]  # Reads a region in the model's precision.


@dataclasses.dataclass(frozen=True)
class AbstractModel(Generic[M]):
    """A model before it has weights. `make` constructs a `Decoder` or `Draft` from a loader.

    `folded` names the MXFP8 weights that are folded after they are read. It is None until
    `folding.planned` has found weights to decide on.
    """

    make: Callable[[WeightLoader, KernelOptions], M]
    precision: Precision
    options: KernelOptions
    stored: StoredWeights = lambda spec: None
    folded: frozenset[str] | None = None

    @functools.cached_property
    def specs(self) -> list[WeightSpec]:
        specs: list[WeightSpec] = []

        def note(spec: WeightSpec) -> Weight:
            specs.append(spec)
            return self.abstract(spec)

        self.make(note, self.options)
        return specs

    @functools.cached_property
    def whole(self) -> M:
        return self.make(self.abstract, self.options)

    @functools.cached_property
    def shardings(self) -> dict[str, Shards]:
        return self.shardings_on(self.options.parallel)

    @functools.cached_property
    def shard(self) -> M:
        """The abstract module that each device holds."""
        if self.options.parallel.devices == 1:
            return self.whole
        return self.make(
            lambda spec: placement.abstract_shard(self.abstract(spec), self.shardings[spec.name]),
            self.options,
        )

    def as_read(self, spec: WeightSpec) -> Weight:
        """An abstract weight as it is read and sharded, which is before it is `folded`."""
        return self.precision.abstract(spec, self.stored(spec))

    def is_folded(self, spec: WeightSpec) -> bool:
        """Whether a weight is `folded`, and has not been dequantized since to merge an adapter."""
        return spec.name in (self.folded or ()) and isinstance(self.as_read(spec), QuantizedArray)

    def abstract(self, spec: WeightSpec) -> Weight:
        """An abstract weight as the model runs with it."""
        if self.is_folded(spec):
            return WeightForm(self.precision.dtype, fold=True).abstract(self.as_read(spec))
        return self.as_read(spec)

    def shardings_on(self, parallel: Parallel) -> dict[str, Shards]:
        """Every weight's sharding on a mesh. Raises if the model cannot be sharded so."""
        weights = {spec.name: self.as_read(spec) for spec in self.specs}
        return shards_for(self.whole.config, weights, parallel, self.options.activations)

    def build(self, what: str, read: RegionReader) -> M:
        """Builds the module on its devices, not yet `folded`, with a progress bar called `what`."""
        if self.folded:
            return dataclasses.replace(self, folded=None).build(what, read)

        # A weight is read while those before it are still being transferred and converted. No more
        # bytes are under way than the largest weight has, or else unconverted ones would pile up.
        sizes = {spec.name: size_in_bytes(self._as_stored(spec)) for spec in self.specs}
        most, pending = max(sizes.values()), dict[str, Weight]()

        def load(spec: WeightSpec) -> Weight:
            while sum(sizes[name] for name in (*pending, spec.name)) > most and pending:
                jax.block_until_ready(pending.pop(next(iter(pending))))
            pending[spec.name] = weight = self.place(spec, read)
            bar.update(size_in_bytes(self.abstract(spec)))
            return weight

        with (
            memory.out_of_memory_named(),
            progress.bar(what, size_in_bytes(self.whole), "B") as bar,
        ):
            return jax.block_until_ready(self.make(load, self.options))

    def place(self, spec: WeightSpec, read: RegionReader) -> Weight:
        """Reads a weight, or each device's shard of it, onto the devices."""
        if self.options.parallel.devices == 1:
            return read(spec, slicing.full_region(spec.shape))
        stored = self._as_stored(spec)
        sharding = self.shardings[spec.name], placement.mesh_for(self.options.parallel)
        return placement.shard(
            functools.partial(read, spec), stored, self.abstract(spec), *sharding
        )

    def _as_stored(self, spec: WeightSpec) -> Any:
        return self.stored(spec) or jax.ShapeDtypeStruct(spec.shape, jnp.float32)

    def whole_weights(self, built: M) -> dict[str, Weight]:
        """A built module's weights by name, as they would be on one device.

        Raises if it has an edit that loading these weights would not bring back.
        """
        if edit := edits.structural_edit(built, self.shard):
            raise ArgumentError(
                f"cannot save this model, since {edit}: a checkpoint holds the values of weights, "
                "but no modules of your own, no adapters before merge_lora and no other edits"
            )
        weights = named_weights(jax.tree.map(lambda x: x, built))  # A copy shares no modules.
        return {spec.name: self.whole_weight(spec, weights[spec.name]) for spec in self.specs}

    def whole_weight(self, spec: WeightSpec, weight: Weight) -> Weight:
        """A built module's weight as it would be on one device. Raises if it no longer fits."""
        abstract, shards = self.abstract(spec), self.shardings[spec.name]
        parallel = self.options.parallel
        if parallel.devices > 1:
            split = placement.abstract_sharded(abstract, shards, placement.mesh_for(parallel))
            if _array_types(weight) != _array_types(split):
                raise ArgumentError(
                    f"cannot save this model, since the shape or format of the sharded weight "
                    f"{spec.name} has changed"
                )
            return placement.unshard(weight, abstract, shards)
        dtype = self.precision.form(spec).dtype
        if weight.shape != spec.shape:
            problem = f"has shape {weight.shape}, and its config needs {spec.shape}"
        elif isinstance(weight, QuantizedArray) and spec.role != "matrix":
            problem = "is quantized, which only linear and expert matrices can be"
        elif not isinstance(weight, QuantizedArray) and weight.dtype != dtype:
            problem = f"is {weight.dtype}, and would be loaded as {dtype}; cast it first"
        else:
            return weight
        raise ArgumentError(f"cannot save this model, since the weight {spec.name} {problem}")


def _array_types(weight: Weight) -> Any:
    arrays, structure = jax.tree.flatten(weight)
    return structure, [(array.shape, array.dtype) for array in arrays]
