"""Published Eagle and Eagle3 drafts, which mean something only beside their target's config."""

import dataclasses
import os
from collections.abc import Sequence

import jax
import numpy as np

from moejax_checkpoints.checkpoint import PendingWeight
from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.hub import CONFIG, MISTRAL_CONFIG, CheckpointFiles
from moejax_checkpoints.huggingface import weights
from moejax_checkpoints.huggingface.families import eagle3, mistral_large_3
from moejax_checkpoints.huggingface.names import TensorFinder, TensorName
from moejax_checkpoints.huggingface.reader import HuggingFaceCheckpoint
from moejax_kernels.errors import ArgumentError, CheckpointError, check_integer
from moejax_models.config import ModelConfig
from moejax_models.eagle import DraftConfig
from moejax_models.weights.specs import WeightSpec

# Mistral's Eagle is a short Mistral Large 3, with the target's embedding and head.
_EAGLE = dataclasses.replace(
    mistral_large_3.FAMILY,
    names={**mistral_large_3.NAMES, "mix": TensorName("eagle_linear.weight")},
    skipped=(r"(tok_embeddings|output)\.weight$",),
)


class DraftCheckpoint(HuggingFaceCheckpoint):
    """A draft's checkpoint. `taps` overrides the target's layers that an Eagle3 reads."""

    def __init__(
        self, source: str | os.PathLike[str], target: ModelConfig, taps: Sequence[int] | None
    ) -> None:
        files = CheckpointFiles.find(source, None)
        settings = files.settings(CONFIG) if files.has(CONFIG) else ConfigJson({})
        self._is_eagle3 = bool(set(settings.strings("architectures")) & set(eagle3.CLASSES))
        if not self._is_eagle3:
            if not files.has(MISTRAL_CONFIG):
                raise CheckpointError(
                    f"{source} is not a draft: an Eagle3's {CONFIG} names {eagle3.CLASSES[0]}, "
                    f"and Mistral's Eagle has {MISTRAL_CONFIG}"
                )
            settings = files.settings(MISTRAL_CONFIG)
        super().__init__(files, settings, eagle3.FAMILY if self._is_eagle3 else _EAGLE)
        for size in ("hidden_size", "vocab_size"):
            if (own := getattr(self.config, size)) != getattr(target, size):
                raise CheckpointError(
                    f"{source} is a draft for another model: its {size} is {own}, and this "
                    f"model's is {getattr(target, size)}"
                )
        self.config = dataclasses.replace(self.config, tied_head=False)
        if not self._is_eagle3:
            if taps is not None:
                raise ArgumentError("draft_layers is for an Eagle3, and this is an Eagle")
            self.draft_config = DraftConfig(body=self.config)
            return
        count = len(target.layers)
        taps = eagle3.taps(settings, count) if taps is None else taps
        if not taps:
            raise ArgumentError("draft_layers is empty")
        for tap in taps:
            check_integer("each layer that the draft reads (see draft_layers)", tap, 0, count)
        self.draft_config = eagle3.draft_config(
            settings, self.config, tuple(sorted(map(int, taps)))
        )

    def complete_config(self) -> None:
        """Adds to `draft_config` what only the tensors tell. This downloads them if need be."""
        tensors = self._tensors
        if not self._is_eagle3:
            if not any(name.startswith("eagle_linear.") for name in tensors):
                raise CheckpointError(f"{self.files.folder} has no eagle_linear, so it is no draft")
            return
        self._names = eagle3.names(tensors, len(self.draft_config.taps))
        size = self.draft_config.head_size
        partial = size != self.config.vocab_size
        self.draft_config = dataclasses.replace(
            self.draft_config,
            own_embedding="embed_tokens.weight" in tensors,
            head_size=size if partial or "lm_head.weight" in tensors else None,
            token_map=partial or {"d2t", "lm_head.weight"} <= tensors.keys(),
        )

    def _pending(self, finder: TensorFinder, spec: WeightSpec) -> PendingWeight:
        if spec.role != "token map":
            return super()._pending(finder, spec)
        # It holds what to add to a row's number.
        offsets = finder.take(TensorName("d2t"), spec.shape, [np.int64, np.int32]).read()
        ids = offsets + np.arange(len(offsets))
        if ids.min() < 0 or ids.max() >= self.config.vocab_size or len(set(ids)) < len(ids):
            raise CheckpointError("tensor d2t does not name distinct tokens of the vocabulary")
        ids = ids.astype(np.int32)
        return PendingWeight(weights.abstract(ids), lambda region: jax.device_put(ids[region]))
