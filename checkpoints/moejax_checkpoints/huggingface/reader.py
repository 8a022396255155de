"""A published checkpoint: a config in its family's spelling, and safetensors."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from moejax_checkpoints.checkpoint import PendingWeight
from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.hub import GENERATION_CONFIG, CheckpointFiles
from moejax_checkpoints.huggingface import cache_scales, index_check, quantization, weights
from moejax_checkpoints.huggingface.families.common import Family
from moejax_checkpoints.huggingface.names import TensorFinder, renamed, tensor_name_of
from moejax_checkpoints.huggingface.quantization.schemes import Convention
from moejax_checkpoints.huggingface.safetensors import Tensor, list_tensors
from moejax_checkpoints.tokenizer import Tokenizer, load_tokenizer
from moejax_kernels.errors import CheckpointError
from moejax_kernels.quantization.formats import Weight
from moejax_models.config import with_layers, with_yarn_context
from moejax_models.weights.specs import WeightSpec

T = TypeVar("T")


class HuggingFaceCheckpoint:
    """Implements `Checkpoint` for a config in a family's own spelling, and safetensors files."""

    def __init__(
        self,
        files: CheckpointFiles,
        settings: ConfigJson,
        family: Family,
        layers: int | None = None,
    ) -> None:
        self.files, self._settings, self._family = files, settings, family
        rules = quantization.read(settings, files)
        self._convention = Convention(
            rules, family.prefix, functools.partial(renamed, renames=family.aliases)
        )
        self.formats = {scheme.format for scheme in self._convention.schemes}
        whole = with_yarn_context(self._family.translate(self._settings))
        self.config = with_layers(whole, layers)
        self._names = family.names_for(self.config)
        # Layers for multi-token prediction, such as DeepSeek's, follow the model's own.
        extra = settings.text().count("num_nextn_predict_layers", 0, least=0)
        dropped = map(
            self._layer_pattern, range(len(self.config.layers), len(whole.layers) + extra)
        )
        self._skipped = re.compile("|".join([*dropped, r".*\.rotary_emb\.\w+$", *family.skipped]))

    def eos_token_ids(self) -> list[int]:
        """The stop tokens in generation_config.json, or else those in the config."""
        name = GENERATION_CONFIG
        generation = self.files.settings(name) if self.files.has(name) else ConfigJson({})
        places = (generation, self._settings, self._settings.section("text_config"))
        return next(filter(None, (place.integers("eos_token_id") for place in places)), [])

    def weight_files(self) -> list[Path]:
        return self.files.shards(self._family.stem, self._is_wanted)

    def source_files(self) -> CheckpointFiles:
        return self.files

    def tokenizer(self, trust_remote_code: bool) -> Tokenizer | None:
        return load_tokenizer(self.files, trust_remote_code, kimi=self.config.family == "kimi-k2")

    def declared_weight(self, spec: WeightSpec) -> Weight | None:
        if spec.role != "matrix":
            return None
        scheme = self._convention.declared(tensor_name_of(self._names, spec.name).module)
        return scheme.abstract(spec.shape) if scheme else None

    def locate(self, specs: Sequence[WeightSpec]) -> dict[str, PendingWeight]:
        if self.files.repository and (index := self.files.index(self._family.stem)):
            names = self._by_published_name(dict.fromkeys(filter(self._is_wanted, index)))
            index_check.check_names(names, specs, self._names, self._prefix_of(names))
        finder = self._finder()
        if self.config.tied_head:
            self._take_copy_of_embedding(finder)
        found = {spec.name: self._pending(finder, spec) for spec in specs}
        finder.check_all_used()
        return found

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return self._by_published_name(list_tensors(self.weight_files(), self._is_wanted))

    def _by_published_name(self, listed: Mapping[str, T]) -> dict[str, T]:
        """Renames tensors as their makers name them. All then have the prefix, or all lack it."""
        tensors = {self._published_name(name): tensor for name, tensor in listed.items()}
        if (prefix := self._prefix_of(tensors)) and "lm_head.weight" in tensors:
            tensors[f"{prefix}lm_head.weight"] = tensors.pop("lm_head.weight")
        if len(tensors) < len(listed):
            raise CheckpointError(f"{self.files.folder} holds a tensor under two of its names")
        return tensors

    def _prefix_of(self, tensors: Iterable[str]) -> str:
        prefix = self._family.prefix
        return prefix if any(name.startswith(prefix) for name in tensors) else ""

    def _is_wanted(self, tensor: str) -> bool:
        return not self._skipped.match(self._published_name(tensor))

    def _published_name(self, tensor: str) -> str:
        """The name that a tensor has in the makers' own checkpoints, however it was saved."""
        if self._family.prefix:
            tensor = re.sub(r"^model\.language_model\.", f"{self._family.prefix}model.", tensor)
        return renamed(tensor, self._family.renames)

    def _layer_pattern(self, layer: int) -> str:
        """A regular expression for the start of the names of a layer's tensors."""
        start = self._family.names["layers.{layer}.attention_norm"].name.partition("{layer}")[0]
        return f"({re.escape(self._family.prefix)})?{re.escape(f'{start}{layer}.')}"

    def _pending(self, finder: TensorFinder, spec: WeightSpec) -> PendingWeight:
        if spec.role == "cache scales":
            layer = int(spec.name.split(".")[1])
            return cache_scales.locate(finder, layer, self.config.layers[layer].attention)
        return weights.locate(finder, spec, self._convention)

    def _finder(self) -> TensorFinder:
        return TensorFinder(self._tensors, self._names, self._prefix_of(self._tensors))

    def _take_copy_of_embedding(self, finder: TensorFinder) -> None:
        """Checks that a tied head, which some tools save too, is a copy of the embedding."""
        head, shape = finder.stored("head"), (self.config.vocab_size, self.config.hidden_size)
        if finder.peek(head):
            a, b = (finder.take(at, shape).read() for at in (head, finder.stored("embedding")))
            if not np.array_equal(a, b):
                complaint = f"but tensor {head.name} differs from the embedding"
                raise self._settings.error("tie_word_embeddings", complaint)
