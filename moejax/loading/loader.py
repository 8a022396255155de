"""Loads a checkpoint's weights, or generates a preset's, and puts an engine around them."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from moejax.engine.engine import Engine
from moejax.engine.request import GenerationRequest
from moejax.engine.runner import compile_cache
from moejax.engine.runner.model_runner import ModelRunner
from moejax.engine.runner.params import SamplingParams
from moejax.engine.runner.speculative import SpeculativeRunner
from moejax.engine.runner.warm_up import warming_up
from moejax.loading import backends, edits, folding
from moejax.loading.abstract_model import AbstractModel, M, RegionReader
from moejax.loading.options import LoadOptions
from moejax.loading.plan import (
    ModelPlan,
    abstract_draft,
    abstract_target,
    find_architecture,
    open_draft,
)
from moejax.probes.accumulation import Accumulator
from moejax.probes.recording import Record
from moejax.probes.request_probe import Job, RequestProbe, make_probes
from moejax.text.encoder import PromptEncoder
from moejax.text.prompts import check_token_ids
from moejax.text.stream import TextStream
from moejax_checkpoints.checkpoint import Checkpoint, SourceCheckpoint
from moejax_checkpoints.hub import CONFIG
from moejax_checkpoints.huggingface.drafts import DraftCheckpoint
from moejax_checkpoints.opening import open_checkpoint, source_of
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import ArgumentError, CheckpointError, check_integer
from moejax_models.config import ModelConfig, with_layers
from moejax_models.decoder import Decoder
from moejax_models.point_names import ModelPoints
from moejax_models.weights.random_init import random_weight
from moejax_models.weights.slicing import full_region, slice_weight


@dataclasses.dataclass(eq=False)
class LoadedModel:
    """A model on its devices, with all that is needed to make requests for it and to save it."""

    name: str
    options: LoadOptions
    plan: ModelPlan
    engine: Engine
    source: SourceCheckpoint
    tokenizer: Tokenizer | None = None
    eos_token_ids: tuple[int, ...] = ()

    @property
    def encoder(self) -> PromptEncoder:
        config, limit = self.plan.target.whole.config, self.plan.limits.max_context
        return PromptEncoder(self.tokenizer, config.vocab_size, limit, config.max_context)

    @property
    def is_edited(self) -> bool:
        """Whether the user has changed a weight, an attribute or a module since loading."""
        runner = self.engine.runner
        return edits.is_edited(runner.model, self.plan.target.shard, runner.loaded_arrays)

    @property
    def points(self) -> ModelPoints:
        return ModelPoints(self.plan.target.whole.config, self.plan.limits.max_context)

    def probes(
        self, jobs: Sequence[Job], record: Record | None = None,
        accumulator: Accumulator | None = None,
    ) -> list[RequestProbe | None]:  # fmt: skip
        """A probe for each request of one call."""
        return make_probes(self.points, self.tokenizer, jobs, record, accumulator)

    def generation_request(
        self, ids: list[int], params: SamplingParams, index: int = 0, sample: int = 0,
        probe: RequestProbe | None = None, on_text: Callable[[str], object] | None = None,
    ) -> GenerationRequest:  # fmt: skip
        """Adds the model's stop tokens and detokenizer. Raises if it cannot obey `params`."""
        stops = check_token_ids(params.stop_token_ids, self.encoder.vocab_size, "stop_token_ids")
        stops += () if params.ignore_eos else self.eos_token_ids
        if self.tokenizer is None and (params.stop or on_text):
            raise ArgumentError(
                "stop strings and on_text need a tokenizer, and this model has none"
            )
        text = None
        if self.tokenizer is not None:
            text = TextStream(self.tokenizer, ids, params.stop, on_text)
        params = dataclasses.replace(params, stop_token_ids=tuple(stops))
        return GenerationRequest(ids, probe, params=params, index=index, sample=sample, text=text)


def load_checkpoint(source: str | os.PathLike[str], options: LoadOptions) -> LoadedModel:
    """Checks the options against the configs before any large download, and then loads."""
    checkpoint = open_checkpoint(source, options.revision, options.layers)
    target = abstract_target(checkpoint, options)
    draft = open_draft(target.whole.config, options)
    plan = ModelPlan.make(target, abstract_draft(draft, options) if draft else None, options)
    stops, tokenizer = checkpoint.eos_token_ids(), checkpoint.tokenizer(options.trust_remote_code)
    # A fine-tuned model often ends its turn with a token that only its tokenizer names.
    eos = None if tokenizer is None else tokenizer.eos_token_id
    stops += [eos] if eos is not None and eos < checkpoint.config.vocab_size else []
    kept, eos_token_ids = source_of(checkpoint), tuple(dict.fromkeys(stops))
    # A draft has other programs, and the processes of a mesh must compile theirs in one order.
    warms_up = kept.repository and not draft and options.kernels.parallel.devices == 1
    with warming_up(plan.target.shard, plan.limits) if warms_up else nullcontext() as warm_up:
        located = _locate(checkpoint, target)
    plan, engine = _build_engine(*located, draft, options)
    engine.runner.warm_up = warm_up
    return LoadedModel(os.fspath(source), options, plan, engine, kept, tokenizer, eos_token_ids)


def load_random(source: Any, first_layer: int, seed: int, options: LoadOptions) -> LoadedModel:
    """Generates seeded weights for a preset, a config, or the config of a folder or a Hub id."""
    check_integer("seed", seed, 0, 2**32 - 1)
    name, found = find_architecture(source, options)
    config = found if isinstance(found, ModelConfig) else found.config
    tokenizer = (
        None if isinstance(found, ModelConfig) else found.tokenizer(options.trust_remote_code)
    )
    config = with_layers(config, options.layers, first_layer)
    loaded = build_random(name, config, abstract_target(config, options), seed, options)
    if isinstance(source, Mapping):  # An export starts from these.
        loaded.source = SourceCheckpoint(config, files={CONFIG: json.dumps(dict(source)).encode()})
    elif not isinstance(found, ModelConfig):
        loaded.source = SourceCheckpoint(config, files=source_of(found).files)
    return dataclasses.replace(loaded, name=f"{name} (random weights)", tokenizer=tokenizer)


def build_random(
    name: str, config: ModelConfig, target: AbstractModel[Decoder], seed: int, options: LoadOptions
) -> LoadedModel:
    """Generates seeded weights for `target`, which is the abstract model of `config`."""
    draft = open_draft(target.whole.config, options)
    built = _build_engine(target, random_reader(target, seed), draft, options)
    return LoadedModel(name, options, *built, SourceCheckpoint(config))


def random_reader(model: AbstractModel[M], seed: int) -> RegionReader:
    return lambda spec, region: slice_weight(random_weight(spec, model.precision, seed), region)


def _build_engine(
    target: AbstractModel[Decoder], read: RegionReader, draft: DraftCheckpoint | None,
    options: LoadOptions,
) -> tuple[ModelPlan, Engine]:  # fmt: skip
    """Plans the memory by the weights as they are really stored, and then reads them."""
    abstract = None
    if draft is not None:
        draft.complete_config()
        abstract, read_draft = _locate(draft, abstract_draft(draft, options))
    plan = ModelPlan.make(target, abstract, options)
    backends.warn_of_slow_kernels(plan.target.shard, plan.limits.max_context)
    with compile_cache.enabled():
        model = target.build("Loading weights", read)
        target, folding_error = folding.fold(model, plan.target, options)
    plan = dataclasses.replace(plan, target=target, folding_error=folding_error)
    if abstract is None:
        return plan, Engine(ModelRunner(model, plan.limits))
    draft_model = abstract.build("Loading the draft", read_draft)
    return plan, Engine(
        SpeculativeRunner(model, plan.limits, draft_model, int(options.draft_tokens))
    )


def _locate(
    checkpoint: Checkpoint, model: AbstractModel[M]
) -> tuple[AbstractModel[M], RegionReader]:
    """Downloads and checks the weights. Returns the model as they make it, and their reader."""
    found, convert = checkpoint.locate(model.specs), model.precision.convert
    for spec in model.specs if model.options.kv_cache == "fp8" else ():
        if (
            spec.role == "cache scales"
            and not np.asarray(found[spec.name].read(full_region(spec.shape))).all()
        ):
            raise CheckpointError(
                f"kv_cache cannot be fp8: for {spec.name.rpartition('.')[0]}, the checkpoint has a "
                "scale that is not positive, or a zero point or a bias"
            )
    stored = {name: pending.abstract for name, pending in found.items()}
    return (
        dataclasses.replace(model, stored=lambda spec: stored[spec.name]),
        lambda spec, region: convert(spec, found[spec.name].read(region)),
    )
