"""Writes an export beside its destination, and moves it there only when it is whole."""

import dataclasses
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from moejax_checkpoints.checkpoint import SourceCheckpoint
from moejax_checkpoints.folders import as_destination, flush
from moejax_checkpoints.hub import CONFIG, GENERATION_CONFIG, CheckpointFiles
from moejax_checkpoints.huggingface import safetensors
from moejax_checkpoints.huggingface.export.config import exported_config
from moejax_checkpoints.huggingface.export.conventions import convention_for
from moejax_checkpoints.huggingface.export.tensors import (
    NamedArrays,
    cache_scale_tensors,
    check_sections,
    published_tensors,
)
from moejax_checkpoints.huggingface.families.common import Family
from moejax_checkpoints.huggingface.names import TensorName, as_fused, tensor_name_of
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import CheckpointError, reported_as
from moejax_kernels.quantization.formats import Weight
from moejax_models.weights.specs import WeightSpec

SHARD_BYTES = 5 * 10**9
_PLAIN_LINEAR = "router", "float32 router", "head gate"  # The roles that are never quantized.
_LISTING = ".moejax-export.json"  # The names of an export's files, by which it may be replaced.


@dataclasses.dataclass(frozen=True)
class Contents:
    """What is exported. `dtype` is that of the weights that are not quantized."""

    source: SourceCheckpoint
    specs: Sequence[WeightSpec]
    weights: Mapping[str, Weight]
    dtype: str
    tokenizer: Tokenizer | None


def check_destination(destination: str | os.PathLike[str], overwrite: bool) -> Path:
    """Raises unless the folder is new, empty, or with `overwrite` an export and nothing else."""
    folder = as_destination(destination).resolve()
    with reported_as(CheckpointError, f"cannot save to {folder}", OSError):
        names = set(os.listdir(folder)) if folder.exists() else set()
    if not names:
        return folder
    listed = (
        CheckpointFiles(folder).settings(_LISTING).strings("files") if _LISTING in names else []
    )
    if not names <= set(listed):
        raise CheckpointError(f"{folder} already holds other files, which are never overwritten")
    if not overwrite:
        raise CheckpointError(f"{folder} already holds a checkpoint; overwrite replaces it")
    return folder


def save(
    destination: str | os.PathLike[str], contents: Contents, overwrite: bool,
    report: Callable[[int], object],
) -> None:  # fmt: skip
    """Exports a model, or raises before it writes anything. `report` gets each tensor's size."""
    folder, source = check_destination(destination, overwrite), contents.source
    if source.folder is not None and source.folder.resolve() == folder:
        raise CheckpointError(f"an export never replaces its own source; {folder} is that")
    file, config, family = exported_config(source.files, source.config, contents.dtype)
    family = dataclasses.replace(family, names=family.names_for(source.config))
    prefix = family.prefix if "text_config" in config else ""
    weights = {
        spec: _published_name(family, spec.name, prefix)
        for spec in contents.specs
        if spec.role != "cache scales"
    }
    matrices = {at: contents.weights[s.name] for s, at in weights.items() if s.role == "matrix"}
    check_sections(matrices)
    others = [at.module for spec, at in weights.items() if spec.role in _PLAIN_LINEAR]
    towers = _vision_tower(source, family) if "text_config" in config else {}
    others += [tensor_name_of(family.names, "head", prefix).module]
    others += {name.removesuffix(".weight") for name, one in towers.items() if len(one.shape) == 2}
    convention = convention_for(matrices, others)
    if convention.config:
        config["quantization_config"] = convention.config

    def tensors() -> NamedArrays:
        by_name = {at: contents.weights[spec.name] for spec, at in weights.items()}
        yield from published_tensors(by_name, convention, contents.dtype)
        for layer, layer_config in enumerate(source.config.layers):
            if layer_config.attention.is_recurrent:
                continue
            output = tensor_name_of(family.names, f"layers.{layer}.attention.o", prefix).module
            scales = contents.weights[f"layers.{layer}.attention.cache_scales"]
            yield from cache_scale_tensors(output.rpartition(".")[0], scales)
        yield from ((name, tensor.mapped()) for name, tensor in towers.items())

    partial = folder.with_name(f".{folder.name}.partial-{secrets.token_hex(4)}")
    try:
        with reported_as(CheckpointError, f"cannot save to {folder}", OSError):
            partial.mkdir(parents=True)
            (partial / file).write_text(json.dumps(config, indent=2) + "\n")
            if GENERATION_CONFIG in source.files:
                (partial / GENERATION_CONFIG).write_bytes(source.files[GENERATION_CONFIG])
            if contents.tokenizer is not None:
                contents.tokenizer.save_pretrained(partial)
            _write_shards(partial, family.stem, tensors(), report)
            (partial / _LISTING).write_text(json.dumps({"files": [_LISTING, *os.listdir(partial)]}))
            flush(*partial.rglob("*"), partial)
            _move_into_place(partial, check_destination(folder, overwrite))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _published_name(family: Family, name: str, prefix: str) -> TensorName:
    stored = tensor_name_of(family.names, name, prefix)
    is_fused = family.fused_experts and "{expert}" in stored.name
    return (is_fused and as_fused(name, stored)) or stored


def _vision_tower(source: SourceCheckpoint, family: Family) -> dict[str, safetensors.Tensor]:
    """The tensors beside the text model, which moejax never loads, in the source's own files."""

    def is_wanted(name: str) -> bool:
        return "mtp." not in name and any(re.match(start, name) for start in family.skipped)

    files = source.folder and CheckpointFiles(source.folder, source.repository)
    if files and files.has(CONFIG):
        return safetensors.list_tensors(files.shards(family.stem, is_wanted), is_wanted)
    print("moejax: the export has no vision tower, as its source has none", file=sys.stderr)
    return {}


def _write_shards(
    folder: Path, stem: str, tensors: NamedArrays, report: Callable[[int], object]
) -> None:
    """Writes the shards and their index. The host holds one shard's tensors at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    size = total = 0

    def write_pending() -> None:
        safetensors.write_file(folder / f"{len(shards)}.partial", pending, report)
        shards.append(list(pending))
        pending.clear()

    for name, array in tensors:
        if pending and size + array.nbytes > SHARD_BYTES:
            write_pending()
            size = 0
        pending[name], size, total = array, size + array.nbytes, total + array.nbytes
    write_pending()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _move_into_place(partial: Path, folder: Path) -> None:
    """An earlier export is moved aside first, and removed only once the new one has its name."""
    earlier = partial.with_name(partial.name.replace(".partial-", ".earlier-"))
    if folder.exists() and any(folder.iterdir()):
        folder.rename(earlier)
    try:
        partial.rename(folder)
    except BaseException:
        if earlier.exists():
            earlier.rename(folder)
        raise
    flush(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)
