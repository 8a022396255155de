"""All that precedes loading: the model as shapes alone, checked against the caller's options."""

import dataclasses
import os
from collections.abc import Callable, Iterable

import jax

from moejax import memory, progress
from moejax.engine.request import as_tuple
from moejax_checkpoints.checkpoint import Checkpoint
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantized import Weight, fp8_inputs
from moejax_models import sizes
from moejax_models.choices import choices
from moejax_models.config import ModelConfig
from moejax_models.decoder import Decoder, outline
from moejax_models.precision import Precision
from moejax_models.presets import PRESETS
from moejax_models.step import KernelOptions
from moejax_models.weights import Source, WeightSpec, size_in_bytes


def open_source(name: str, revision: str | None) -> tuple[Checkpoint | None, ModelConfig]:
    """A folder, a preset, which has no checkpoint, or a Hub id."""
    if name in PRESETS and not os.path.isdir(name):
        return None, PRESETS[name]
    checkpoint = open_checkpoint(name, revision)
    return checkpoint, checkpoint.config


def precision_for(
    checkpoint: Checkpoint | None,
    dtype: str,
    quantize: str | None,
    exclude: str | Iterable[str],
    fold_scales: bool,
) -> Precision:
    """How weights will be held. What a quantized checkpoint left unquantized stays so."""
    precision = Precision(dtype, quantize, as_tuple(exclude), fold_scales)
    stored = checkpoint.formats if checkpoint else None
    if fold_scales and "mxfp8" not in (stored or [quantize]):
        raise ArgumentError("fold_scales is for mxfp8 weights, and this model would have none")
    if not stored:
        return precision
    if quantize is not None and stored != {quantize}:
        formats = " and ".join(sorted(stored))
        raise ArgumentError(f"the checkpoint is already {formats}; it cannot become {quantize}")
    return dataclasses.replace(precision, quantize=None)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A model as shapes alone, the weights that it needs, and its limits."""

    outline: Decoder
    specs: list[WeightSpec]
    limits: memory.Limits

    @classmethod
    def make(
        cls,
        config: ModelConfig,
        precision: Precision,
        stored: Callable[[WeightSpec], Weight | None],
        options: KernelOptions,
        wanted: tuple[int | None, int | None, int | None],
    ) -> "Plan":
        """`stored` gives the shapes of quantized weights; `wanted` is `plan_limits`'s arguments."""
        model, specs = outline(config, lambda spec: precision.abstract(spec, stored(spec)), options)
        precision.check_patterns(specs)
        fp8_inputs(sizes.matrices(model), options.activations)  # Raises if nothing could round.
        limits = memory.plan_limits(model, *wanted)
        list(choices(model, 1, limits.max_context))  # Raises now if a named backend cannot run.
        return cls(model, specs, limits)

    def build(self, what: str, source: Source) -> Decoder:
        """The model with its weights from `source`."""

        def counted(spec: WeightSpec) -> Weight:
            weight = jax.block_until_ready(source(spec))  # Or unconverted tensors would pile up.
            bar.update(size_in_bytes(weight))
            return weight

        with (
            memory.out_of_memory_named(),
            progress.bar(what, size_in_bytes(self.outline), "B") as bar,
        ):
            return Decoder(self.outline.config, counted, self.outline.options)
