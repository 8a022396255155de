"""Times a whole model through `generate`, with the host's work included."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moejax import loading, memory
from moejax.bench import Row, shares
from moejax.bench.timing import copy_bandwidth, seconds
from moejax.engine.engine import Engine
from moejax.language_model import LanguageModel, plan_of
from moejax.plan import Plan
from moejax.tuner.files import read_table
from moejax_kernels.errors import check_choice, check_integer
from moejax_kernels.rounding import TARGETS
from moejax_models import presets, sizes
from moejax_models.cache import PAGE_SIZE
from moejax_models.decoder import Decoder
from moejax_models.parallel import Parallel
from moejax_models.precision import Precision
from moejax_models.step import KernelOptions


def run(
    preset: str,
    *,
    layers: int | None,
    format: str,
    backend: str | Mapping[str, str],
    tuning: str | None,
    parallel: Parallel,
    one_share: bool,
    batches: Sequence[int],
    context: int,
    prompt_tokens: int,
    new_tokens: int,
) -> Iterator[Row]:
    """A prefill row for one prompt of `prompt_tokens`, and a decode row for each batch size.

    With `one_share`, the layout's first device runs alone, and nothing crosses a link.
    """
    check_choice("format", format, ("bfloat16", *TARGETS))
    counts = {"context": context, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    for name, value in (*counts.items(), *(("batch", batch) for batch in batches)):
        check_integer(name, value, 1)
    precision = Precision(quantize=None if format == "bfloat16" else format)
    wanted = max(prompt_tokens, context + new_tokens) + 1, max(batches)
    if one_share:
        options = KernelOptions.parse("auto", "auto", backend, read_table(tuning), parallel)
        make = functools.partial(Decoder, presets.preset(preset, layers))
        plan = Plan.make(shares.first_share(make, precision, options), None, (*wanted, None))
        lm = LanguageModel(preset, plan, Engine(shares.draw(plan.target), plan.limits))
    else:
        lm = loading.random(
            preset,
            layers=layers,
            quantize=precision.quantize,
            backend=backend,
            tuning=tuning,
            parallel=parallel,
            max_context=wanted[0],
            max_batch=wanted[1],
        )
    share, vocabulary = plan_of(lm).target.share, lm.model.embedding.weight.get_value().shape[0]
    vocabulary = min(vocabulary, share.config.vocab_size)  # A lone share has only some tokens.
    limits, rng = plan_of(lm).limits, np.random.default_rng(0)
    needed = max(batches) * -(-(context + new_tokens + 1) // PAGE_SIZE)
    if needed > limits.pages:
        raise memory.OutOfMemoryError(
            f"batch {max(batches)} needs {memory.show_bytes(needed * limits.page_bytes)} of cache, "
            f"and there is {memory.show_bytes(limits.cache_bytes)}; lower the batch or the context"
        )

    layout = {**dataclasses.asdict(parallel), "one_share": one_share}

    def timed(batch: int, length: int, new: int) -> float:
        prompts = rng.integers(vocabulary, size=(batch, length)).tolist()
        call = functools.partial(lm.generate, prompts, max_new_tokens=new)
        call()
        return statistics.median(seconds(call) for _ in range(3))

    def row(phase: str, batch: int, length: int, tokens: int, cached: int, time: float) -> Row:
        """For a step of `tokens` tokens that reads or writes `cached` tokens of cache."""
        needs = sizes.weight_bytes_read(share, tokens) + cached * limits.page_bytes / PAGE_SIZE
        return {
            "op": "model",
            "preset": preset,
            "layers": len(lm.model.config.layers),
            **(layout if parallel.devices > 1 else {}),
            "phase": phase,
            "batch": batch,
            "context": length,
            "format": format,
            "device": memory.device_name(),
            "us": round(time * 1e6, 1),
            "tokens_per_s": round(tokens / time, 1),
            "bandwidth_share": round(needs / time / copy_bandwidth(), 3),
        }

    time = timed(1, prompt_tokens, 1)  # To the first new token.
    yield row("prefill", 1, prompt_tokens, prompt_tokens, prompt_tokens, time)
    for batch in batches:
        step = (timed(batch, context, 1 + new_tokens) - timed(batch, context, 1)) / new_tokens
        yield row("decode", batch, context, batch, batch * (context + new_tokens // 2), step)
