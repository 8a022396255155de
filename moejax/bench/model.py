"""Times a whole model through the engine, with the host's work included."""

import contextlib
import dataclasses
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.bench import Row, profiler
from moejax.bench.single_shard import first_shard
from moejax.bench.timing import copy_bandwidth
from moejax.completion import Completion
from moejax.engine.runner.params import SamplingParams
from moejax.language_model import LanguageModel
from moejax.loading import folding
from moejax.loading.loader import LoadedModel, build_random
from moejax.loading.options import LoadOptions
from moejax.loading.plan import abstract_target
from moejax.probes.functions import Token
from moejax.probes.intervention import Intervention
from moejax.probes.recording import Record
from moejax.probes.request_probe import Job
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels.errors import check_choice
from moejax_kernels.quantization.rounding import QUANTIZE_FORMATS
from moejax_models import sizes
from moejax_models.cache import PAGE_SIZE, pages_for
from moejax_models.config import ModelConfig


class TimedProbes(NamedTuple):
    """What is switched on, to measure its cost.

    Attributes:
        routes, values: what is recorded, as `Record`'s `experts` and `values`.
        edit: the point, if any, from which a direction is projected out.
        accumulate: whether there is also a row for `lm.accumulate` over the experts' outputs.
    """

    routes: bool = False
    values: Sequence[str] = ()
    edit: str | None = None
    accumulate: bool = False


class StepSizes(NamedTuple):
    """A prompt of `prompt_tokens` is prefilled. A batch decodes `new_tokens` after `context`."""

    batches: Sequence[int]
    context: int
    prompt_tokens: int
    new_tokens: int


def build(
    preset: str, config: ModelConfig, format: str, options: LoadOptions, steps: StepSizes,
    one_share: bool,
) -> LoadedModel:  # fmt: skip
    """A seeded model with room for the steps.

    With `one_share`, the mesh's first device runs alone, with no communication.
    """
    batches, context, prompt_tokens, new_tokens = steps
    check_choice("format", format, ("bfloat16", *QUANTIZE_FORMATS))
    check_positive(
        context=context, prompt_tokens=prompt_tokens, new_tokens=new_tokens, batch=batches
    )
    options = dataclasses.replace(
        options,
        quantize=None if format == "bfloat16" else format,
        max_context=max(prompt_tokens, context + new_tokens) + 1,
        max_batch=max(batches),
    )
    target = abstract_target(config, options)
    if one_share:  # The whole mesh decides which matrices can be folded.
        target = first_shard(folding.planned(target, options))
    lm = build_random(preset, config, target, 0, options)
    limits, needed = lm.plan.limits, max(batches) * pages_for(context + new_tokens + 1)
    if needed > limits.pages:
        size = memory.show_bytes(needed * limits.page_bytes + limits.state_bytes)
        raise memory.OutOfMemoryError(
            f"batch {max(batches)} needs {size} of cache, "
            f"and there is {memory.show_bytes(limits.cache_bytes)}; lower the batch or the context"
        )
    return lm


def run(lm: LoadedModel, labels: Row, steps: StepSizes, probes: TimedProbes) -> Iterator[Row]:
    """A prefill row, and a decode row for each batch size, which start with `labels`.

    If the routes are recorded, a row says how widely they spread.
    """
    batches, context, prompt_tokens, new_tokens = steps
    shard, limits = lm.plan.target.shard, lm.plan.limits

    def timed(batch: int, length: int, new: int) -> tuple[float, float, list[Completion]]:
        """Returns the seconds until all prompts are prefilled, those after, and the results."""
        prompts = _prompts(lm, batch, length)
        _generate(lm, prompts, new, probes)
        firsts, rests, outs = zip(
            *(_generate(lm, prompts, new, probes) for _ in range(3)), strict=True
        )
        return statistics.median(firsts), statistics.median(rests), outs[0]

    def row(phase: str, batch: int, length: int, tokens: int, cache: float, took: float) -> Row:
        """The row for a step of `tokens` tokens that reads or writes `cache` bytes."""
        needs = sizes.weight_bytes_read(shard, tokens) + cache
        return {
            "op": "model",
            **labels,
            "phase": phase,
            "batch": batch,
            "context": length,
            "fold_scales": folding.has_folded_weights(lm.plan.target),
            "device": memory.device_name(),
            "us": round(took * 1e6, 1),
            "tokens_per_s": round(tokens / took, 1),
            "bytes": round(needs),
            "bandwidth_share": round(needs / took / copy_bandwidth(), 3),
        }

    took, _, outs = timed(1, prompt_tokens, 1)
    state = sizes.state_bytes(shard)  # A prompt writes it, and a decode step reads and writes it.
    written = prompt_tokens * limits.page_bytes / PAGE_SIZE + state
    spread = _spread(outs, [slice(prompt_tokens)]) if probes.routes else {}
    yield row("prefill", 1, prompt_tokens, prompt_tokens, written, took) | spread
    if probes.accumulate:
        took = _time_accumulate(lm, _prompts(lm, 1, prompt_tokens)[0])
        yield row("accumulate", 1, prompt_tokens, prompt_tokens, written, took)
    for batch in batches:
        _, took, outs = timed(batch, context, 1 + new_tokens)
        read = batch * (sizes.cache_bytes_read(shard, context + new_tokens // 2) + 2 * state)
        positions = [slice(n, n + 1) for n in range(context, context + new_tokens)]
        spread = _spread(outs, positions) if probes.routes else {}
        yield row("decode", batch, context, batch, read, took / new_tokens) | spread


def profile(lm: LoadedModel, steps: StepSizes, probes: TimedProbes) -> Iterator[Row]:
    """The time of each kernel in the prefill, and in a decode step of each batch size."""
    prompts = _prompts(lm, 1, steps.prompt_tokens)
    _generate(lm, prompts, 1, probes)
    with profiler.launches() as launches:
        _generate(lm, prompts, 1, probes)
    yield from ({"phase": "prefill", "batch": 1} | row for row in profiler.by_kernel(launches, 1))
    for batch in steps.batches:
        launches = _decode_launches(
            lm, _prompts(lm, batch, steps.context), steps.new_tokens, probes
        )
        rows = profiler.by_kernel(launches, steps.new_tokens)
        yield from ({"phase": "decode", "batch": batch} | row for row in rows)


def _decode_launches(
    lm: LoadedModel, prompts: list[list[int]], steps: int, probes: TimedProbes
) -> list[profiler.Launch]:
    _generate(lm, prompts, 1 + steps, probes)
    with contextlib.ExitStack() as stack:
        started = []

        def start() -> None:
            started.append(stack.enter_context(profiler.launches()))

        _generate(lm, prompts, 1 + steps, probes, on_prefilled=start)
    return started[0]


def _prompts(lm: LoadedModel, batch: int, length: int) -> list[list[int]]:
    whole = lm.plan.target.whole  # A lone shard has only some of the tokens.
    vocabulary = min(whole.embedding.weight.get_value().shape[0], whole.config.vocab_size)
    return np.random.default_rng(0).integers(vocabulary, size=(batch, length)).tolist()


def _generate(
    lm: LoadedModel, prompts: list[list[int]], new: int, probes: TimedProbes,
    on_prefilled: Callable[[], None] = lambda: None,
) -> tuple[float, float, list[Completion]]:  # fmt: skip
    """Times one call. It samples, since a random model's greedy output repeats a few tokens."""
    start, params = time.perf_counter(), SamplingParams(max_new_tokens=new, temperature=1.0)
    is_recording = probes.routes or probes.values
    record = Record(experts=probes.routes, values=probes.values) if is_recording else None
    edit = Intervention(edit={probes.edit: _project_out}) if probes.edit else None
    each = lm.probes([Job(len(ids), edit, new) for ids in prompts], record)
    requests = [lm.generation_request(ids, params, n, 0, each[n]) for n, ids in enumerate(prompts)]
    marks: list[float] = []

    def mark(*_: object) -> None:
        if not marks and requests[-1].token_ids:
            on_prefilled()
            marks.append(time.perf_counter())

    lm.engine.run(requests, len(requests), on_step=mark)
    end = time.perf_counter()  # What follows is per request, and for its prompt's trace too.
    return marks[0] - start, end - marks[0], [request.completion() for request in requests]


def _project_out(x: jax.Array, token: Token) -> jax.Array:
    direction = np.full(x.shape, x.size**-0.5, np.float32)
    return x - (x * direction).sum() * direction


def _time_accumulate(loaded: LoadedModel, prompt: list[int]) -> float:
    """The seconds that summing the norms of every layer's expert outputs takes, once compiled."""

    def norms(values: Any, token: Token) -> list[jax.Array]:
        names = (name for name in values if name.endswith("expert_outputs"))
        return [jnp.linalg.norm(values[name], axis=1) for name in names]

    lm = LanguageModel(loaded)
    return statistics.median(
        timeit.repeat(lambda: lm.accumulate(prompt, norms), number=1, repeat=4)[1:]
    )


def _spread(outs: Sequence[Completion], steps: Sequence[slice]) -> Row:
    """The number of experts that a step read, relative to uniform routing."""
    traces = [out.trace for out in outs if out.trace]
    count, ratios = traces[0].expert_count or 1, []
    for layer, step in itertools.product(traces[0].experts, steps):
        ids = np.concatenate([trace.experts[layer][step] for trace in traces])
        uniform = count * sizes.active_expert_fraction(count, ids.shape[1], len(ids))
        ratios.append(len(np.unique(ids)) / uniform)
    return {"expert_spread": round(statistics.mean(ratios), 3)}
