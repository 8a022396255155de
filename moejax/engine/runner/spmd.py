"""Runs a function of flattened models on each of their devices, with that device's own shards."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from moejax.engine.runner.flat_model import FlatModel
from moejax_models.parallel.mesh import AXES

# The devices' caches lie end to end. Every other argument and result is the same on all of them.
PER_DEVICE, REPLICATED = PartitionSpec(AXES), PartitionSpec()


def spec_of(arg: Any) -> Any:
    """How an argument that is not a cache is partitioned."""
    return (
        dataclasses.replace(arg, arrays=list(arg.specs))
        if isinstance(arg, FlatModel)
        else REPLICATED
    )


def on_mesh(mesh: Mesh, function: Callable[..., Any], inputs: list[Any], outputs: Any) -> Any:
    # The kernels' calls do not say how their results vary over the mesh, so that is not checked.
    return jax.shard_map(
        function, mesh=mesh, in_specs=tuple(inputs), out_specs=outputs, check_vma=False
    )


def new_cache(make: Callable[..., Any], sizes: tuple[int, ...], *models: FlatModel) -> Any:
    """What `make(*models, *sizes)` gives for each device's shard of the models."""
    plain = (dataclasses.replace(model, user_code=None) for model in models)  # It runs no module.
    return _allocator(make, sizes, models[0].mesh)(*plain)


@functools.cache
def _allocator(make: Callable[..., Any], sizes: tuple[int, ...], mesh: Mesh | None) -> Any:
    def local(*models: FlatModel) -> Any:
        return make(*(model.build() for model in models), *sizes)

    def allocate(*models: FlatModel) -> Any:
        if mesh is None:
            return local(*models)
        return on_mesh(mesh, local, list(map(spec_of, models)), PER_DEVICE)(*models)

    # A used cache is committed to its device if the weights are. Unless a new one is too, which
    # takes the weights as arguments, every program is compiled twice.
    sharding = None if mesh is None else jax.NamedSharding(mesh, PER_DEVICE)
    return jax.jit(allocate, out_shardings=sharding, keep_unused=True)
