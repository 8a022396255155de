"""Puts LoRA adapters around a loaded model's weights, and merges them in."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moejax.loading.loader import LoadedModel
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_models.layers.linear import Linear, RowParallelLinear
from moejax_models.layers.lora import ExpertLora, Lora, LowRank
from moejax_models.layers.moe import Experts, Router
from moejax_models.layers.token_sparse import HeadWeights
from moejax_models.weights.precision import matches

_ROLES = "matrix", "router", "float32 router"
_ADAPTABLE = Linear, RowParallelLinear, Router, HeadWeights, Experts


def add_lora(
    loaded: LoadedModel, targets: str | Iterable[str], rank: int, alpha: float | None, seed: int
) -> None:
    """Checks everything and makes every adapter before it changes the model."""
    check_integer("rank", rank, 1)
    check_integer("seed", seed, 0, 2**32 - 1)
    if alpha is not None and not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise ArgumentError(f"alpha must be a positive number; got {alpha!r}")
    model, scale = _model_on_one_device(loaded), (alpha or rank) / rank
    specs = [spec for spec in loaded.plan.target.specs if spec.role in _ROLES]
    patterns = [targets] if isinstance(targets, str) else list(targets)
    for pattern in patterns or [""]:
        if not isinstance(pattern, str) or not any(matches(pattern, spec.name) for spec in specs):
            raise ArgumentError(
                f"the target {pattern!r} matches no projection, router or experts; this model has "
                f"names such as {specs[0].name} and {specs[-1].name}"
            )
    updates: dict[str, dict[str, LowRank]] = collections.defaultdict(dict)
    for number, spec in enumerate(specs):
        if any(matches(pattern, spec.name) for pattern in patterns):
            path, matrix = spec.name.rsplit(".", 1) if len(spec.shape) == 3 else (spec.name, "")
            key = jax.random.fold_in(jax.random.key(seed), number)
            updates[path][matrix] = LowRank(spec.shape, rank, scale, key)
    modules = _modules(model)
    for path in updates:
        if type(modules.get(path)) not in _ADAPTABLE:
            raise ArgumentError(f"{path} already has an adapter, or is a module of your own")
    with loaded.engine.changing_model():
        for path, own in updates.items():
            adapter = Lora(modules[path], own[""]) if "" in own else ExpertLora(modules[path], own)
            _replace(modules, path, adapter)


def merge_lora(loaded: LoadedModel) -> None:
    """Merges one module at a time, so the model computes the same after an interrupt."""
    model = _model_on_one_device(loaded)
    modules = _modules(model)
    paths = [p for p, one in modules.items() if isinstance(one, Lora | ExpertLora | nnx.LoRA)]
    if not paths:
        raise ArgumentError("this model has no adapters to merge")
    for path in paths:
        if type(modules[path].base_module) not in _ADAPTABLE:
            raise ArgumentError(f"cannot merge {path}, which is not around one of moejax's modules")
    dequantized = []
    with loaded.engine.changing_model():
        try:
            for path in paths:
                base, merged = modules[path].base_module, _merged(modules[path], model.dtype)
                if any(isinstance(getattr(base, n).get_value(), QuantizedArray) for n in merged):
                    dequantized.append(path)
                for name, weight in merged.items():
                    getattr(base, name).set_value(weight)
                _replace(modules, path, base)
        finally:
            _exclude_from_quantizing(loaded, dequantized)


def _merged(adapter: Any, dtype: str) -> dict[str, jax.Array]:
    """The new weights, by attribute. Quantizing them again would round most of an update away."""
    if isinstance(adapter, ExpertLora):  # The kernels take a layer's experts in one format.
        named = zip(adapter.MATRICES, adapter.base_module.matrices, adapter.factors, strict=True)
        return {name: _sum(matrix, factors, dtype) for name, matrix, factors in named}
    weight = adapter.base_module.weight.get_value()
    own = dtype if isinstance(weight, QuantizedArray) else weight.dtype.name
    if isinstance(adapter, Lora):
        return {"weight": _sum(weight, adapter.update.factors, own)}
    return {"weight": _sum(weight, (adapter.lora_a.get_value(), adapter.lora_b.get_value()), own)}


@functools.partial(jax.jit, static_argnames="dtype")
def _sum(weight: Weight, factors: tuple[jax.Array, jax.Array] | None, dtype: str) -> jax.Array:
    update = jnp.matmul(*factors, precision="highest").mT if factors else 0
    return (as_dense(weight).astype(jnp.float32) + update).astype(dtype)


def _exclude_from_quantizing(loaded: LoadedModel, paths: list[str]) -> None:
    """Keeps the abstract model, which `describe` reads, in step with the model."""
    target = loaded.plan.target
    precision = dataclasses.replace(target.precision, exclude=(*target.precision.exclude, *paths))
    target = dataclasses.replace(target, precision=precision)
    loaded.plan = dataclasses.replace(loaded.plan, target=target)


def _model_on_one_device(loaded: LoadedModel) -> Any:
    model = loaded.engine.runner.model
    if model.options.parallel.devices > 1:
        raise ArgumentError("adapters need a model that is on one device")
    return model


def _modules(model: nnx.Module) -> dict[str, Any]:
    return {".".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def _replace(modules: dict[str, Any], path: str, module: nnx.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(modules[parent], name, module)
