"""Folds a model's MXFP8 matrices by default, where that is checked to be safe.

The weights are read and sharded as exact MXFP8, and each device then folds its own shards. So a
matrix that fails the check needs no second read, and folding changes no sharding.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from moejax.loading.abstract_model import AbstractModel, M
from moejax.loading.options import LoadOptions
from moejax.utils import memory, progress
from moejax_kernels.quantization.folding import fold_scales, folding_errors, worst_error
from moejax_kernels.quantization.formats import GROUP, QuantizedArray, Weight, format_of, fp8_inputs
from moejax_models.weights.specs import WeightSpec, named_variables

TOLERANCE = 1e-5  # The most that folding may move a matrix by default, in relative L2.


def is_candidate(weight: Weight, options: LoadOptions) -> bool:
    """Whether folding is left to the default, and would put a weight on the FP8 tensor cores."""
    if options.fold_scales is not None or not isinstance(weight, QuantizedArray):
        return False
    is_mxfp8 = weight.format == "mxfp8" and weight.block is None
    return is_mxfp8 and fp8_inputs([weight], options.activations)[0]


def planned_weight(weight: Weight, options: LoadOptions) -> Weight:
    """An abstract weight as it will run on one device, if it passes the check."""
    return jax.eval_shape(fold_scales, weight) if is_candidate(weight, options) else weight


def planned(model: AbstractModel[M], options: LoadOptions) -> AbstractModel[M]:
    """The abstract model as it will run, if every matrix passes the check."""
    if model.folded is not None or not (candidates := _candidates(model, options)):
        return model
    groups = (group for group in _groups(candidates) if _has_whole_blocks(model, group))
    return dataclasses.replace(model, folded=frozenset(s.name for group in groups for s in group))


def fold(built: M, model: AbstractModel[M], options: LoadOptions) -> tuple[AbstractModel[M], float]:
    """Folds the `planned` weights of an exact module in place, if they pass the check.

    Returns the abstract model of the result, and the most that a matrix moved in relative L2. It
    says on stderr which weights stay exact.
    """
    if model.folded is None:
        return model, 0.0
    variables, candidates = named_variables(built), _candidates(model, options)
    todo = [spec for spec in candidates if spec.name in model.folded]
    failed, moved = list[WeightSpec](), 0.0
    with memory.out_of_memory_named(), progress.bar("Folding scales", len(todo), "weight") as bar:
        for group in _groups(todo):
            own = [variables[spec.name] for spec in group]
            errors = (worst_error(*_on_shards(folding_errors, one.get_value())) for one in own)
            if (error := max(map(float, errors))) <= TOLERANCE:
                moved = max(moved, error)
                for one in own:  # Waiting frees each exact weight before the next is folded.
                    one.set_value(jax.block_until_ready(_on_shards(fold_scales, one.get_value())))
            else:
                failed += group
            bar.update(len(group))
    _say_what_stays_exact(
        {
            f"folding would move a matrix by more than {TOLERANCE:.0e}, or spread a NaN": failed,
            f"the mesh cuts blocks of {GROUP} x {GROUP}": [
                spec for spec in candidates if spec.name not in model.folded
            ],
        }
    )
    return dataclasses.replace(model, folded=model.folded - {spec.name for spec in failed}), moved


def has_folded_weights(model: AbstractModel[M]) -> bool:
    """Whether any weight is folded, by default or because `fold_scales` is True."""
    return model.precision.fold_scales or any(map(model.is_folded, model.specs))


def format_names(model: AbstractModel[M], specs: Iterable[WeightSpec]) -> str:
    """The formats of the matrices among these weights, such as "bfloat16 and folded mxfp8"."""
    names = {
        "folded mxfp8" if model.is_folded(spec) else format_of(model.abstract(spec))
        for spec in specs
        if spec.role == "matrix"
    }
    return " and ".join(sorted(names))


def _candidates(model: AbstractModel[M], options: LoadOptions) -> list[WeightSpec]:
    return [spec for spec in model.specs if is_candidate(model.as_read(spec), options)]


def _module(spec: WeightSpec) -> str:
    """The linear layer or the experts that a matrix belongs to."""
    return spec.name.rpartition(".")[0] if len(spec.shape) == 3 else spec.name


def _groups(specs: Iterable[WeightSpec]) -> list[list[WeightSpec]]:
    """The weights that fold together: the kernels take a layer's experts in one format."""
    groups = collections.defaultdict(list)
    for spec in specs:
        groups[_module(spec)].append(spec)
    return list(groups.values())


def _has_whole_blocks(model: AbstractModel[M], specs: Iterable[WeightSpec]) -> bool:
    """Whether every shard of these weights starts where a block does, or is only padding."""
    return not any(
        start % GROUP and start < spec.shape[axis]
        for spec in specs
        for axis, shard in model.shardings[spec.name].items()
        if axis >= len(spec.shape) - 2
        for start in shard.starts
    )


def _on_shards(function: Callable[[QuantizedArray], Any], weight: QuantizedArray) -> Any:
    """Applies a function to each device's shard. Its results are sharded as their inputs are."""
    if len(weight.values.sharding.device_set) == 1:
        return function(weight)
    shardings, structure = jax.tree.flatten(jax.tree.map(lambda array: array.sharding, weight))
    return _sharded(function, structure, tuple(shardings))(weight)


@functools.cache
def _sharded(function: Any, structure: Any, shardings: tuple[Any, ...]) -> Callable[..., Any]:
    """`function` under `shard_map`, compiled once for all the layers."""
    specs = jax.tree.unflatten(structure, [sharding.spec for sharding in shardings])
    results = specs.scales
    if function is fold_scales:  # The folded weight has another format, and the same arrays.
        results = dataclasses.replace(specs, format="fp8-block", power_of_two=True)
    mesh = shardings[0].mesh
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=results))


def _say_what_stays_exact(by_reason: dict[str, list[WeightSpec]]) -> None:
    parts = []
    for reason, specs in by_reason.items():
        if names := list(dict.fromkeys(map(_module, specs))):
            more = f" and {len(names) - 3} more" if names[3:] else ""
            parts.append(f"{', '.join(names[:3])}{more} ({reason})")
    if parts:
        listed = "; ".join(parts)
        progress.say(f"moejax: these stay in exact MXFP8, which is slower on a GPU: {listed}")
