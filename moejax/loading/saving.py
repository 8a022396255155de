"""Saves a loaded model, as an Orbax checkpoint or in its published layout."""

import os
from pathlib import Path

import jax

from moejax.loading.loader import LoadedModel
from moejax.utils import progress
from moejax_checkpoints.huggingface.export import writer as export
from moejax_checkpoints.orbax import writer as orbax
from moejax_kernels.errors import ArgumentError, CheckpointError, check_choice
from moejax_kernels.quantization.folding import unfold_scales
from moejax_models.weights.specs import size_in_bytes

FORMATS = "orbax", "huggingface"


def check_destination(folder: str | os.PathLike[str], format: str, overwrite: bool) -> Path:
    """Raises unless a checkpoint of this format may be written there."""
    check_choice("format", format, FORMATS)
    return (orbax if format == "orbax" else export).check_destination(folder, overwrite)


def save(loaded: LoadedModel, folder: str | os.PathLike[str], format: str, overwrite: bool) -> None:
    if jax.process_count() > 1:
        raise ArgumentError("save needs a model that one process holds, and there are several")
    destination, source = check_destination(folder, format, overwrite), loaded.source
    model, target = loaded.engine.runner.model, loaded.plan.target
    weights = target.whole_weights(model)
    weights |= {name: unfold_scales(weights[name]) for name in target.folded or ()}
    with progress.bar("Saving weights", size_in_bytes(weights), "B") as bar:

        def report(done: int) -> None:
            bar.update(min(done, bar.total) - bar.n)

        if format == "huggingface":
            exported = export.Contents(source, target.specs, weights, model.dtype, loaded.tokenizer)
            return export.save(destination, exported, overwrite, lambda size: report(bar.n + size))
        if source.folder is not None:
            orbax.check_source_is_not_rounded(source.folder, destination, model.dtype)
            _check_source_is_not_folded(loaded, source.folder, destination)
        contents = orbax.Contents(
            source.config, weights, loaded.tokenizer, loaded.eos_token_ids, source.files
        )
        orbax.save(destination, contents, overwrite, report)


def _check_source_is_not_folded(loaded: LoadedModel, source: Path, destination: Path) -> None:
    """Raises if values that the default folding changed would replace their own exact source."""
    is_changed = loaded.plan.folding_error > 0 and loaded.plan.target.precision.quantize is None
    if is_changed and source.is_dir() and destination.is_dir() and source.samefile(destination):
        raise CheckpointError(
            f"saving to {destination} would replace its exact MXFP8 weights with folded ones; "
            "choose another folder, or load with fold_scales=False"
        )
