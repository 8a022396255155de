"""Times a whole model through `generate`, with the host's work included."""

import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moejax import loading, memory
from moejax.bench import Row
from moejax.bench.timing import copy_bandwidth, seconds
from moejax_kernels.errors import check_choice, check_integer
from moejax_kernels.rounding import TARGETS
from moejax_models import sizes
from moejax_models.cache import PAGE_SIZE


def run(
    preset: str,
    *,
    layers: int | None,
    format: str,
    backend: str | Mapping[str, str],
    tuning: str | None,
    batches: Sequence[int],
    context: int,
    prompt_tokens: int,
    new_tokens: int,
) -> Iterator[Row]:
    """A prefill row for one prompt of `prompt_tokens`, and a decode row for each batch size."""
    check_choice("format", format, ("bfloat16", *TARGETS))
    counts = {"context": context, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    for name, value in (*counts.items(), *(("batch", batch) for batch in batches)):
        check_integer(name, value, 1)
    lm = loading.random(
        preset,
        layers=layers,
        quantize=None if format == "bfloat16" else format,
        backend=backend,
        tuning=tuning,
        max_batch=max(batches),
        max_context=max(prompt_tokens, context + new_tokens) + 1,
    )
    limits, rng = lm._engine.limits, np.random.default_rng(0)
    needed = max(batches) * -(-(context + new_tokens + 1) // PAGE_SIZE)
    if needed > limits.pages:
        raise memory.OutOfMemoryError(
            f"batch {max(batches)} needs {memory.show_bytes(needed * limits.page_bytes)} of cache, "
            f"and there is {memory.show_bytes(limits.cache_bytes)}; lower the batch or the context"
        )

    def timed(batch: int, length: int, new: int) -> float:
        prompts = rng.integers(lm.model.config.vocab_size, size=(batch, length)).tolist()
        call = functools.partial(lm.generate, prompts, max_new_tokens=new)
        call()
        return statistics.median(seconds(call) for _ in range(3))

    def row(phase: str, batch: int, length: int, tokens: int, cached: int, time: float) -> Row:
        """For a step of `tokens` tokens that reads or writes `cached` tokens of cache."""
        needs = sizes.weight_bytes_read(lm.model, tokens) + cached * limits.page_bytes / PAGE_SIZE
        return {
            "op": "model",
            "preset": preset,
            "layers": len(lm.model.config.layers),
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
