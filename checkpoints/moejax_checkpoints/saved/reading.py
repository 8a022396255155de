"""Opens a checkpoint that moejax saved."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax

from moejax_checkpoints import saved
from moejax_checkpoints.checkpoint import Pending
from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import MANIFEST, Files
from moejax_checkpoints.saved.manifest import Manifest, Quantized, from_json
from moejax_checkpoints.tokenizer import Tokenizer, load_tokenizer
from moejax_kernels.quantized import Weight
from moejax_models.pieces import Region, Units, in_units, map_parts, parts_of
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

    def _read(self, folder: str, name: str, like: Weight, region: Region) -> Weight:
        """With TensorStore, which Orbax writes through, since Orbax reads only even shards."""
        import tensorstore

        path = (self.files.folder / folder).absolute()

        def read(part: str, want: Any, units: Units) -> jax.Array:
            files = {"driver": "file", "path": str(path / f"{name}.{part}")}
            spec = {"driver": "zarr", "kvstore": files, "fill_missing_data_reads": False}
            try:
                store = tensorstore.open(spec, read=True).result()
                array = store[in_units(region, units)].read().result()
            except ValueError as error:
                cause = brief(error)
                raise CheckpointError(
                    f"cannot read the weight {name} in {path}: {cause}"
                ) from error
            if array.dtype != want.dtype:
                raise CheckpointError(f"{path} has no {want.dtype} {part} for the weight {name}")
            return jax.device_put(array)

        return map_parts(read, like)
