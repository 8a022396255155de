"""Opens a checkpoint that moejax saved."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import jax
import numpy as np

from moejax_checkpoints import saved
from moejax_checkpoints.checkpoint import Pending
from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import MANIFEST, Files
from moejax_checkpoints.saved.manifest import Manifest, Quantized, from_json, parts_of
from moejax_checkpoints.tokenizer import Tokenizer, load_tokenizer
from moejax_kernels.quantized import QuantizedArray, Weight
from moejax_models.weights import WeightSpec


class Saved:
    """A `Checkpoint`."""

    def __init__(self, files: Files) -> None:
        settings = files.settings(MANIFEST)
        if settings.count("version") > saved.VERSION:
            raise settings.error(
                "version", f"and this moejax reads up to {saved.VERSION}; upgrade it"
            )
        self.files, self._manifest = files, from_json(Manifest, settings.values)
        if not re.fullmatch(saved.DATA, self._manifest.data):
            raise settings.error("data", "which is not a data folder inside the checkpoint")
        self.config, entries = self._manifest.config, self._manifest.weights.values()
        self.formats = {entry.format for entry in entries if isinstance(entry, Quantized)}

    def eos_token_ids(self) -> list[int]:
        return list(self._manifest.eos_token_ids)

    def tokenizer(self, trust_remote_code: bool) -> Tokenizer | None:
        folder = f"{self._manifest.data}/tokenizer"
        self.files.fetch([f"{folder}/*"])
        return load_tokenizer(Files(self.files.folder / folder), trust_remote_code)

    def expected(self, spec: WeightSpec) -> Weight:
        if spec.name not in self._manifest.weights:
            raise CheckpointError(f"the weight {spec.name} is missing from {MANIFEST}")
        return self._manifest.weights[spec.name].outline(spec.shape)

    def locate(self, specs: Sequence[WeightSpec]) -> dict[str, Pending]:
        if surplus := set(self._manifest.weights) - {spec.name for spec in specs}:
            raise CheckpointError(f"the config has no place for the weight {min(surplus)!r}")
        folder, found = f"{self._manifest.data}/weights", {}
        self.files.fetch([f"{folder}/*"])
        for spec in specs:
            like = self.expected(spec)
            for part, array in parts_of(like).items():
                header = self.files.settings(f"{folder}/{spec.name}.{part}/.zarray")
                if header.values.get("shape") != list(array.shape):
                    raise header.error("shape", f"but the config needs {list(array.shape)}")
            found[spec.name] = Pending(like, functools.partial(self._read, folder, spec.name, like))
        return found

    def _read(self, folder: str, name: str, like: Weight) -> Weight:
        ocp, parts = saved.orbax(), parts_of(like)
        to_host = dict.fromkeys(parts, ocp.RestoreArgs(restore_type=np.ndarray))
        args = ocp.args.PyTreeRestore({name: parts}, {name: to_host}, partial_restore=True)
        path = (self.files.folder / folder).absolute()
        try:
            arrays = saved.checkpointer().restore(path, args=args)[name]
        except Exception as error:  # Orbax raises bare Exceptions.
            cause = brief(error.__cause__ or error)
            raise CheckpointError(f"cannot read the weight {name} in {path}: {cause}") from error
        for part, want in parts.items():
            if not isinstance(arrays[part], np.ndarray) or arrays[part].dtype != want.dtype:
                raise CheckpointError(f"{path} has no {want.dtype} {part} for the weight {name}")
        arrays = jax.device_put(arrays)
        quantized = isinstance(like, QuantizedArray)
        return dataclasses.replace(like, **arrays) if quantized else arrays["values"]  # type: ignore[type-var]
