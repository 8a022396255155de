"""Makes a `LanguageModel`, from a checkpoint or from a preset with random weights."""

import dataclasses
import functools
import os
from collections.abc import Mapping

import jax

from moejax import memory, progress
from moejax.language_model import LanguageModel
from moejax_checkpoints.checkpoint import Checkpoint
from moejax_checkpoints.tokenizer import load_tokenizer
from moejax_kernels.errors import check_integer
from moejax_kernels.quantized import Weight, uses_fp8_activations
from moejax_models import presets
from moejax_models.choices import choices
from moejax_models.config import ModelConfig, with_top_blocks
from moejax_models.decoder import Decoder, outline
from moejax_models.seeded import random_weight
from moejax_models.step import KernelOptions
from moejax_models.weights import Precision, Source, WeightSpec, size_in_bytes


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    activations: str = "auto",
    kv_cache: str = "auto",
    top_blocks: int | str | None = None,
    backend: str | Mapping[str, str] = "auto",
    max_context: int | None = None,
    max_batch: int | None = None,
    cache_bytes: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Loads a published checkpoint onto JAX's default device, one tensor at a time.

    Args:
        source: a Hugging Face Hub id or a folder.
        dtype: "bfloat16" or "float32", for activations and for weights that are not quantized.
        quantize: "fp8-block" or "mxfp8" quantizes every linear and expert matrix while loading.
            Routers, the embedding and the head are left. An MXFP8 checkpoint loads as it is.
        activations: "fp8" rounds the inputs of quantized matrices to FP8, on every backend, and
            "unquantized" does not. "auto" is "fp8" for quantized models.
        kv_cache: "auto" keeps keys and values in `dtype`. "fp8" rounds them, with the checkpoint's
            scales if it has any.
        top_blocks: for ablating sparse attention: another number of blocks a query, or "all".
        backend: "auto", "mosaic", "triton" or "xla"; or one for each of some operations:
            "linear", "routing", "experts", "attention", "selection" and "sparse_attention".
        max_context: the most tokens in a prompt and its continuation together. By default 32,768,
            or less if the model or the cache holds fewer.
        max_batch: the most sequences that run at once; others wait. By default 64, or 16 on a CPU.
        cache_bytes: the cache's size. By default a quarter of the device memory that the weights
            leave, or 1 GiB on a CPU, but enough for `max_context`.
        revision: a branch, tag or commit on the Hub.
        trust_remote_code: whether a tokenizer may run the checkpoint's own Python code.
    """
    options = KernelOptions.parse(activations, kv_cache, backend)
    checkpoint = Checkpoint(source, revision)
    precision, config = (
        checkpoint.precision(dtype, quantize),
        with_top_blocks(checkpoint.config, top_blocks),
    )
    plan = Plan.make(config, precision, options, max_context, max_batch, cache_bytes)
    memory.check_fits(plan.outline, plan.limits.cache_bytes)
    eos_token_ids = checkpoint.eos_token_ids()
    tokenizer = load_tokenizer(checkpoint.files, trust_remote_code)
    if not eos_token_ids and tokenizer is not None and tokenizer.eos_token_id is not None:
        eos_token_ids = [tokenizer.eos_token_id]
    model = plan.build("Loading weights", checkpoint.weights(plan.specs, precision))
    return LanguageModel(os.fspath(source), model, plan.limits, tokenizer, eos_token_ids)


def random(
    preset: str,
    *,
    layers: int | None = None,
    first_layer: int = 0,
    seed: int = 0,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    activations: str = "auto",
    kv_cache: str = "auto",
    top_blocks: int | str | None = None,
    backend: str | Mapping[str, str] = "auto",
    max_context: int | None = None,
    max_batch: int | None = None,
    cache_bytes: int | None = None,
) -> LanguageModel:
    """Builds a published model's shape with seeded weights, made on the device, and no tokenizer.

    Args:
        preset: a name such as "qwen3-30b-a3b"; docs/models.md lists them.
        layers: keeps only this many layers.
        first_layer: the first one kept; from 3 on, all of MiniMax-M3's are sparse.
        seed: fixes the weights. Other formats and fewer layers draw the same numbers.

    The other arguments are `load`'s.
    """
    check_integer("seed", seed, 0, 2**32 - 1)
    precision, options = (
        Precision(dtype, quantize),
        KernelOptions.parse(activations, kv_cache, backend),
    )
    config = with_top_blocks(presets.preset(preset, layers, first_layer), top_blocks)
    plan = Plan.make(config, precision, options, max_context, max_batch, cache_bytes)
    memory.check_fits(plan.outline, plan.limits.cache_bytes)
    source = functools.partial(random_weight, precision=precision, seed=seed)
    return LanguageModel(
        f"{preset} (random weights)", plan.build("Drawing weights", source), plan.limits
    )


@dataclasses.dataclass(frozen=True)
class Plan:
    """A model as shapes alone, the weights it needs and its limits: all that precedes loading."""

    outline: Decoder
    specs: list[WeightSpec]
    limits: memory.Limits

    @classmethod
    def make(
        cls,
        config: ModelConfig,
        precision: Precision,
        options: KernelOptions,
        max_context: int | None,
        max_batch: int | None,
        cache_bytes: int | None,
    ) -> "Plan":
        if uses_fp8_activations(precision.quantize or precision.dtype, options.activations):
            # The same, but for matrices that a checkpoint left unquantized.
            options = dataclasses.replace(options, activations="auto")
        model, specs = outline(config, precision, options)
        limits = memory.plan_limits(model, max_context, max_batch, cache_bytes)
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
