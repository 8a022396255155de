"""All that comes before loading: the abstract model, checked against the caller's options."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from moejax.engine.runner.limits import Limits
from moejax.loading import backends, folding, placement
from moejax.loading.abstract_model import AbstractModel
from moejax.loading.memory_plan import check_fits, plan_limits
from moejax.loading.options import LoadOptions
from moejax.utils.arguments import as_tuple
from moejax_checkpoints.checkpoint import Checkpoint
from moejax_checkpoints.huggingface import families
from moejax_checkpoints.huggingface.drafts import DraftCheckpoint
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels.errors import ArgumentError, check_choice
from moejax_kernels.quantization.formats import fp8_inputs
from moejax_models import sizes
from moejax_models.config import ModelConfig, has_recurrent_layers, with_layers
from moejax_models.decoder import Decoder, LayerStack
from moejax_models.eagle import Draft
from moejax_models.layers.selection import with_top_blocks
from moejax_models.parallel.mesh import Parallel
from moejax_models.parallel.sharding import ShardingError
from moejax_models.presets import PRESETS
from moejax_models.weights.precision import Precision


def open_source(name: str, options: LoadOptions) -> Checkpoint | ModelConfig:
    """A preset's config, or the checkpoint of a folder or a Hub id, with the layers asked for."""
    if _is_preset(name):
        return with_layers(PRESETS[name], options.layers)
    return open_checkpoint(name, options.revision, options.layers)


def find_architecture(source: Any, options: LoadOptions) -> tuple[str, Checkpoint | ModelConfig]:
    """The name and the whole config, or the checkpoint, of what `moejax.random` was given."""
    if isinstance(source, str | os.PathLike) and not _is_preset(source):
        if isinstance(source, str) and "/" not in source and not os.path.exists(source):
            check_choice("the preset", source, tuple(PRESETS))
        return os.fspath(source), open_checkpoint(source, options.revision)
    if options.revision is not None or options.trust_remote_code:
        raise ArgumentError("revision and trust_remote_code are for a checkpoint, not for a preset")
    if isinstance(source, str):
        return source, PRESETS[source]
    config = families.translate(source) if isinstance(source, Mapping) else source
    if not isinstance(config, ModelConfig):
        raise ArgumentError(
            "random takes a preset's name, a config as a dict, a folder or a Hub id; got "
            f"{source!r:.60}"
        )
    return config.family, config


def _is_preset(name: Any) -> bool:
    return name in PRESETS and not os.path.isdir(name)


def abstract_target(
    source: Checkpoint | ModelConfig, options: LoadOptions
) -> AbstractModel[Decoder]:
    """The abstract model of a checkpoint as its config declares it, or of a preset's config."""
    checkpoint = None if isinstance(source, ModelConfig) else source
    config = source if isinstance(source, ModelConfig) else source.config
    make = functools.partial(Decoder, with_top_blocks(config, options.top_blocks))
    precision = precision_for(options, checkpoint.formats if checkpoint else set())
    stored = checkpoint.declared_weight if checkpoint else lambda spec: None
    return AbstractModel(make, precision, options.kernels, stored)


def open_draft(target: ModelConfig, options: LoadOptions) -> DraftCheckpoint | None:
    if options.draft is not None and has_recurrent_layers(target):
        raise ArgumentError(
            f"a draft cannot be used with {target.family}, whose recurrent layers cannot take back "
            "a rejected token"
        )
    taps = None if options.draft_layers is None else as_tuple(options.draft_layers)
    return None if options.draft is None else DraftCheckpoint(options.draft, target, taps)


def abstract_draft(checkpoint: DraftCheckpoint, options: LoadOptions) -> AbstractModel[Draft]:
    """A draft keeps its own formats, and shares its target's dtype, backends and mesh."""
    make = functools.partial(Draft, checkpoint.draft_config)
    return AbstractModel(
        make, Precision(options.dtype), options.kernels, checkpoint.declared_weight
    )


def precision_for(options: LoadOptions, stored_formats: set[str]) -> Precision:
    """The weights' precision in memory. What a quantized checkpoint left unquantized stays so."""
    if options.fold_scales and "mxfp8" not in (stored_formats or [options.quantize]):
        raise ArgumentError("fold_scales is for mxfp8 weights, and this model would have none")
    if not stored_formats:
        return options.precision
    if options.quantize is not None and stored_formats != {options.quantize}:
        formats = " and ".join(sorted(stored_formats))
        raise ArgumentError(
            f"the checkpoint is already {formats}; it cannot become {options.quantize}"
        )
    return dataclasses.replace(options.precision, quantize=None)


@dataclasses.dataclass(frozen=True)
class ModelPlan:
    """An abstract model and any abstract draft, and their limits on each device.

    After loading, `folding_error` is the most that the default folding moved a matrix.
    """

    target: AbstractModel[Decoder]
    draft: AbstractModel[Draft] | None
    limits: Limits
    folding_error: float = 0.0

    @classmethod
    def make(
        cls, target: AbstractModel[Decoder], draft: AbstractModel[Draft] | None,
        options: LoadOptions, here: bool = True,
    ) -> "ModelPlan":  # fmt: skip
        """Raises unless the options can work; and with `here`, unless JAX's devices can hold it."""
        target.precision.check_patterns(target.specs)
        fp8_inputs(sizes.matrices(target.whole), options.activations)  # Raises if none can be FP8.
        drafts: list[AbstractModel[Any]] = [draft] if draft else []
        _check_parallelism([target, *drafts], target.options.parallel, here)
        target = folding.planned(target, options)
        shards = [model.shard for model in (target, *drafts)]
        limits = plan_limits(shards, options, together=here)
        backends.trace_choices(shards, [1], limits.max_context)  # A named backend may be unable.
        if here:
            check_fits(shards, limits.cache_bytes, target.options.parallel.devices)
        return cls(target, draft, limits)

    @property
    def shards(self) -> list[LayerStack]:
        """The abstract modules that each device holds."""
        return [self.target.shard, *([self.draft.shard] if self.draft else [])]


def _check_parallelism(
    models: Sequence[AbstractModel[Any]], parallel: Parallel, here: bool
) -> None:
    """Raises if the models cannot be sharded so, and names the nearest mesh that works."""

    def obstacle(mesh: Parallel) -> str | None:
        try:
            if here:
                placement.check_devices(mesh)
            for model in models:
                model.shardings_on(mesh)
        except ShardingError as error:
            return str(error)
        return None

    if why := obstacle(parallel):
        most = jax.device_count() if here else parallel.devices
        counts = sorted(range(1, most + 1), key=lambda n: (abs(n - parallel.devices), n == 1))
        meshes = (
            Parallel(tensor=tensor, expert=count // tensor)
            for count in counts
            for tensor in sorted(range(1, count + 1), key=lambda n: abs(n - parallel.tensor))
            if not count % tensor
        )
        works = next(mesh for mesh in meshes if not obstacle(mesh))
        raise ShardingError(f"{parallel} cannot run this model: {why}; {works} works")
