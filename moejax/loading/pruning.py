"""Removes experts from a loaded model, one layer at a time."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from moejax.loading import edits
from moejax.loading.abstract_model import AbstractModel
from moejax.loading.loader import LoadedModel
from moejax.probes.intervention import expert_mask
from moejax_kernels.errors import ArgumentError, reported_as
from moejax_kernels.quantization.formats import Weight
from moejax_models.config import LayerConfig, ModelConfig, MoeConfig, expert_layers
from moejax_models.decoder import Decoder
from moejax_models.layers.moe import Moe
from moejax_models.layers.scope import Scope
from moejax_models.weights.slicing import slice_weight
from moejax_models.weights.specs import WeightSpec, named_weights


def prune(loaded: LoadedModel, experts: Any) -> None:
    """Checks everything first. After an interrupt, the model works with the layers done so far."""
    if jax.process_count() > 1:
        raise ArgumentError("prune needs a model that one process holds, and there are several")
    model, target = loaded.engine.runner.model, loaded.plan.target
    if edit := edits.structural_edit(model, target.shard):
        raise ArgumentError(f"cannot prune this model, since {edit}; prune it before that edit")
    moes, kept = expert_layers(model.config), {}
    for (layer, moe), mask in zip(
        moes.items(), expert_mask("prune", experts, model.config), strict=True
    ):
        if mask.any():
            with reported_as(ArgumentError, f"cannot prune layer {layer} so", ArgumentError):
                kept[layer] = _kept_experts(moe, mask[: moe.experts])
    final = _with_experts(model.config, {layer: len(ids) for layer, ids in kept.items()})
    after = _abstract_model(target, final)
    _ = after.shardings  # This raises if the mesh cannot hold it.
    done: dict[int, int] = {}
    with loaded.engine.changing_model():
        try:
            for layer, ids in kept.items():
                _prune_layer(model, layer, ids, target, after)
                done[layer] = len(ids)
        finally:
            config = model.config = _with_experts(model.config, done)
            loaded.plan = dataclasses.replace(loaded.plan, target=_abstract_model(target, config))
            whole = _with_experts(loaded.source.config, done)
            loaded.source = dataclasses.replace(loaded.source, config=whole)


def _kept_experts(moe: MoeConfig, removed: np.ndarray) -> np.ndarray:
    """The ids that stay. Raises unless the routing rule can choose among them."""
    if len(set(removed.reshape(moe.routing.groups, -1).sum(1))) > 1:
        size = moe.experts // moe.routing.groups
        raise ArgumentError(f"it routes by groups of {size} experts, which must all lose as many")
    moe.routing.check_experts(int((~removed).sum()))
    return np.flatnonzero(~removed)


def _with_experts(config: ModelConfig, counts: dict[int, int]) -> ModelConfig:
    """The config with these numbers of experts in some layers."""
    layers, moes = list(config.layers), expert_layers(config)
    for layer, count in counts.items():
        moe = dataclasses.replace(moes[layer], experts=count)
        layers[layer] = LayerConfig(layers[layer].attention, moe)
    return dataclasses.replace(config, layers=tuple(layers))


def _abstract_model(before: AbstractModel[Decoder], config: ModelConfig) -> AbstractModel[Decoder]:
    """The abstract model of a config with fewer experts, whose weights keep their formats."""
    specs = {spec.name: spec for spec in before.specs}

    def stored(spec: WeightSpec) -> Weight | None:
        def resized(array: Any) -> Any:
            return jax.ShapeDtypeStruct((spec.shape[0], *array.shape[1:]), array.dtype)

        weight = before.stored(specs[spec.name])
        return weight if spec == specs[spec.name] else jax.tree.map(resized, weight)

    return dataclasses.replace(before, make=functools.partial(Decoder, config), stored=stored)


def _prune_layer(
    model: Decoder, number: int, ids: np.ndarray, before: AbstractModel[Decoder],
    after: AbstractModel[Decoder],
) -> None:  # fmt: skip
    """Gives a layer a new MoE module. The old one stays whole until the new one is."""
    layer, prefix = model.layers[number], f"layers.{number}.moe."
    specs, old = {spec.name: spec for spec in before.specs}, named_weights(layer.moe)

    def load(spec: WeightSpec) -> Weight:
        weight = old[spec.name.removeprefix(prefix)]
        if spec == specs[spec.name]:
            return weight
        # Every weight that changes has the experts on its first axis.
        pruned = jax.tree.map(lambda a: a[ids], before.whole_weight(specs[spec.name], weight))
        placed = after.place(spec, lambda _, region: slice_weight(pruned, region))
        return jax.block_until_ready(placed)

    scope = Scope(load, layer.moe.options) / "layers" / number / "moe"
    layer.moe = Moe(scope, expert_layers(after.whole.config)[number], model.config.hidden_size)
    layer.local_config = LayerConfig(layer.attention.local_config, layer.moe.local_config)
