"""A published checkpoint: first its config, then, if wanted, its weights."""

import dataclasses
import os

import jax
import numpy as np

from moejax_checkpoints import names
from moejax_checkpoints.families import family_of
from moejax_checkpoints.files import Files
from moejax_checkpoints.settings import Settings
from moejax_checkpoints.tensors import Tensor, list_tensors
from moejax_kernels.quantized import Weight
from moejax_models.weights import Precision, Source, WeightSpec


class Checkpoint:
    """Opening one reads and checks config.json alone."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.files = Files.find(source, revision)
        self._settings = Settings(self.files.read_json("config.json"))
        self._family = family_of(self._settings)
        self._settings.only("quantization_config")
        self.config = self._family.translate(self._settings)

    def eos_token_ids(self) -> list[int]:
        """The tokens that end a reply: generation_config.json's, or else config.json's."""
        name = "generation_config.json"
        self.files.fetch([name])
        generation = Settings(
            self.files.read_json(name) if self.files.has(name) else {}, f"{name}: "
        )
        return generation.integers("eos_token_id") or self._settings.integers("eos_token_id")

    def weights(self, specs: list[WeightSpec], precision: Precision) -> Source:
        """Checks every tensor against `specs`; the source returned reads one weight a call."""
        tensors = list_tensors(self.files.shards())
        table = self._family.names
        if self.config.tied_head and table["head"].name in tensors:
            self._drop_copy_of_embedding(specs, tensors)
        located = names.locate(specs, table, tensors)

        def read(spec: WeightSpec) -> Weight:
            return precision.store(spec.role, jax.device_put(located[spec.name].read()))

        return read

    def _drop_copy_of_embedding(self, specs: list[WeightSpec], tensors: dict[str, Tensor]) -> None:
        """Some tools save a tied head twice. Drops the copy from `tensors`, if it is one."""
        table = self._family.names
        pair = [dataclasses.replace(specs[0], name=name) for name in ("embedding", "head")]
        wanted = {table[spec.name].name for spec in pair}
        both = names.locate(pair, table, {n: t for n, t in tensors.items() if n in wanted})
        if not np.array_equal(both["embedding"].read(), both["head"].read()):
            raise self._settings.error(
                "tie_word_embeddings", f"but tensor {table['head'].name} differs from the embedding"
            )
        del tensors[table["head"].name]
