"""A published checkpoint: first its config, then, if wanted, its weights."""

import os
import re

import jax
import numpy as np

from moejax_checkpoints import quantization
from moejax_checkpoints.errors import CheckpointError
from moejax_checkpoints.families import family_of
from moejax_checkpoints.files import Files
from moejax_checkpoints.names import Finder
from moejax_checkpoints.settings import Settings
from moejax_checkpoints.tensors import list_tensors
from moejax_kernels.quantized import QuantizedArray, Weight
from moejax_models.weights import Precision, Source, WeightSpec


class Checkpoint:
    """Opening one reads and checks config.json alone."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.files = Files.find(source, revision)
        self._settings = Settings(self.files.read_json("config.json"))
        self._family = family_of(self._settings)
        self.format = quantization.stored_format(self._settings)
        self.config = self._family.translate(self._settings)

    def eos_token_ids(self) -> list[int]:
        """The tokens that end a reply: generation_config.json's, or else config.json's."""
        name = "generation_config.json"
        self.files.fetch([name])
        generation = Settings(
            self.files.read_json(name) if self.files.has(name) else {}, f"{name}: "
        )
        places = (generation, self._settings, self._settings.section("text_config"))
        return next(filter(None, (place.integers("eos_token_id") for place in places)), [])

    def weights(self, specs: list[WeightSpec], precision: Precision) -> Source:
        """Checks every tensor against `specs`; the source returned reads one weight a call."""
        finder = self._finder()
        if self.config.tied_head:
            self._take_copy_of_embedding(finder)
        # Read even for a cache that is not FP8, so that they are not left over.
        scales = {
            f"layers.{layer}.attention.cache_scales": quantization.cache_scales(finder, layer)
            for layer in range(len(self.config.layers))
        }
        located = {s.name: finder.weight(s, self.format) for s in specs if s.name not in scales}
        finder.check_all_used()
        # What a quantized checkpoint left unquantized stays so.
        precision = Precision(precision.dtype) if self.format else precision

        def read(spec: WeightSpec) -> Weight:
            if spec.name in scales:
                return jax.device_put(scales[spec.name])
            values, *rest = (jax.device_put(part.read()) for part in located[spec.name])
            if rest and self.format:
                return QuantizedArray(values, rest[0], self.format)
            return precision.store(spec.role, values)

        return read

    def _finder(self) -> Finder:
        family, tensors = self._family, list_tensors(self.files.shards())
        if family.skipped:
            tensors = {name: t for name, t in tensors.items() if not re.match(family.skipped, name)}
        prefixed = any(name.startswith(family.prefix) for name in tensors)
        return Finder(tensors, family.names, family.prefix if prefixed else "")

    def _take_copy_of_embedding(self, finder: Finder) -> None:
        """Some tools save a tied head as well. It must be a copy."""
        head, shape = finder.stored("head"), (self.config.vocab_size, self.config.hidden_size)
        if finder.dtype(head) is not None:
            tables = (
                finder.take(stored, shape).read() for stored in (head, finder.stored("embedding"))
            )
            if not np.array_equal(*tables):
                complaint = f"but tensor {head.name} differs from the embedding"
                raise self._settings.error("tie_word_embeddings", complaint)

    def precision(self, dtype: str, quantize: str | None) -> Precision:
        """How the weights will be held, given what the caller asked for."""
        precision = Precision(dtype, quantize or self.format)
        if self.format not in (None, precision.quantize):
            raise CheckpointError(
                f"the checkpoint is already {self.format}; it cannot become {quantize}"
            )
        return precision
