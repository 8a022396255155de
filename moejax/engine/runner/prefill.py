"""Prefill, as one compiled program for each kind of layer, which the host calls layer by layer.

A layer's program depends on the size of the chunk, and on what is recorded or changed inside it.
It does not depend on the model's depth, on the number of prompts, or on what happens between the
layers. JAX dispatches asynchronously, so the host stays ahead of the device.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from moejax.engine.runner.flat_model import FlatDecoder
from moejax.engine.runner.program import program
from moejax.probes import capture
from moejax.probes.capture import BatchProbes, Buffers
from moejax.probes.edits import RowEdits
from moejax.probes.layer_probes import InputProbes, LayerProbes, ProbedRows
from moejax.probes.windows import ROUTES
from moejax_kernels import RaggedBatch
from moejax_models.cache import AnyLayerCache, Cache
from moejax_models.context import Step
from moejax_models.decoder import Decoder, Layer, Output
from moejax_models.layers import fused
from moejax_models.layers.norm import Residual
from moejax_models.user_code import layer_caller

# XLA records a program's kernels in a CUDA graph, and again whenever their buffers' addresses
# change. In a program that serves every layer, they change at every call.
_NO_CUDA_GRAPH = {"xla_gpu_enable_command_buffer": ""}


class Prefilled(NamedTuple):
    """A chunk of T tokens, of B sequences, after its prefill.

    Attributes:
        output: the final hidden states, the cache, and the inputs of the layers that were tapped.
        last: each sequence's last hidden state [B, hidden].
        logit_edits: the edits of the rows' logits, if there are any.
    """

    output: Output
    last: jax.Array
    recorded: Buffers
    logit_edits: RowEdits | None


def prefill(
    model: FlatDecoder, cache: Cache, tokens: Any, batch: RaggedBatch, probes: BatchProbes,
    taps: tuple[int, ...] = (),
) -> Prefilled:  # fmt: skip
    """Puts a chunk of prompt tokens [T] in the cache, and keeps the inputs of the layers `taps`."""
    config, last_layer = model.config, len(model.layers)
    x, step = embed(model.whole, tokens, batch)
    rows: Any = describe_rows(probes, tokens, step) if probes.reads_rows else None
    # The routes cost nothing to report, and recording them then needs no other program.
    always = {*ROUTES, "attention.blocks"} if any(model.reuses_selection) else {*ROUTES}
    caches, tapped, kept, values = [], list[Buffers](), [], Buffers()
    masks: dict[Any, jax.Array] = {}
    for number, (entering, inside) in enumerate(probes.by_layer(config, last_layer)):
        inside = inside if model.whole.mesh else _with_mask_on_device(inside, masks)
        x, seen = change_input(x, step, entering, rows) if entering else (x, x)
        own_rows = rows if inside.reads_rows else None
        if number < last_layer:
            before = values.get("attention.blocks") if model.reuses_selection[number] else None
            own_step = dataclasses.replace(step, previous_selection=before)
            inside = dataclasses.replace(inside, recorded=inside.recorded | always)
            layer, layer_cache = model.layers[number], cache[number]
            layer_cache, x, values = run_layer(layer, layer_cache, x, own_step, inside, own_rows)
            caches.append(layer_cache)
        else:
            x, last = final_norm(model.whole, x, step, inside, own_rows)
            values = {"final": x}
        tapped.append({"input": seen} if number in taps else {})
        kept.append(probes.to_record(config, number, {**values, "input": seen}, rows))
    recorded = collect(model.whole, probes, rows, kept) if probes.recorded else {}
    logit_edits = probes.logit_edits(config, rows)
    return Prefilled(Output(x, tuple(caches), tapped), last, recorded, logit_edits)


def _with_mask_on_device(probes: LayerProbes, masks: dict[Any, jax.Array]) -> LayerProbes:
    """Copies the banned experts to the device, unless `masks` has an equal copy. Most are equal."""
    if (mask := probes.banned_experts) is None:
        return probes
    if (key := (mask.shape, mask.tobytes())) not in masks:
        masks[key] = jax.device_put(mask)
    return dataclasses.replace(probes, banned_experts=masks[key])


@program(lambda tokens, **_: f"the embedding for {len(tokens)} tokens")
def embed(model: Decoder, tokens: jax.Array, batch: RaggedBatch) -> tuple[jax.Array, Step]:
    """Token ids [T] -> the first layer's input [T, hidden], and the step that all layers share."""
    return model.embed(tokens), Step.of(batch, len(tokens))


@program(lambda x, **_: f"a layer for {len(x)} tokens", _NO_CUDA_GRAPH)
def run_layer(
    layer: Layer, cache: AnyLayerCache, x: jax.Array, step: Step, probes: LayerProbes,
    rows: ProbedRows | None,
) -> tuple[AnyLayerCache, jax.Array, Buffers]:  # fmt: skip
    """Returns the layer's cache, the residual stream [T, hidden] after it, and its points."""
    (residual, cache), values = layer_caller()(layer, Residual(x), cache, probes.attach(step, rows))
    return cache, residual.sum(), values


@program(lambda x, **_: f"the final norm for {len(x)} tokens")
def final_norm(
    model: Decoder, x: jax.Array, step: Step, probes: LayerProbes, rows: ProbedRows | None
) -> tuple[jax.Array, jax.Array]:
    """The final hidden states [T, hidden], and each sequence's last one [B, hidden]."""
    normed = fused.add_norm(Residual(x), model.norm, model.options)[1]
    hidden = probes.attach(step, rows).point("final", normed)
    return hidden, hidden[step.batch.starts[1:] - 1]


@program(lambda tokens, **_: f"the probes for {len(tokens)} tokens")
def describe_rows(probes: BatchProbes, tokens: jax.Array, step: Step) -> ProbedRows:
    return probes.describe_rows(tokens, step)


@program(lambda x, **_: f"an edit of the residual stream for {len(x)} tokens")
def change_input(
    x: jax.Array, step: Step, probes: InputProbes, rows: ProbedRows
) -> tuple[jax.Array, jax.Array]:
    """The residual stream [T, hidden] that a layer continues with, and the one that is recorded."""
    step, captured = probes.attach(step, rows).capturing("input")
    return step.point("input", x), captured["input"]


@program(lambda rows, **_: f"the recording of {len(rows.wanted)} tokens")
def collect(model: Decoder, probes: BatchProbes, rows: ProbedRows, kept: list[Buffers]) -> Buffers:
    return capture.collect(model, probes, rows, kept)
