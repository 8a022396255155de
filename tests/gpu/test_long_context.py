"""Two sparse MiniMax-M3 layers at real size, on a million tokens."""

import time

import jax
import numpy as np
import pytest

import moejax
from moejax.engine.runner.inputs import Span
from tests.support.compiles import prefill_scratch
from tests.support.figures import report

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def scratch_bytes(lm, context):
    """What one chunk of 8,192 tokens needs besides the weights and the cache."""
    table = np.zeros((1, -(-context // 128)), np.int32)
    cache = jax.eval_shape(lambda: lm.model.empty_cache(table.size))
    return prefill_scratch(lm.model, cache, [Span([0] * 8192)], table, 128)


def test_a_million_tokens():
    context = 1_000_064
    lm = moejax.random(
        "minimax-m3",
        first_layer=3,
        layers=2,
        quantize="fp8-block",
        max_context=context,
        max_batch=1,
    )
    prompt = np.random.default_rng(0).integers(200064, size=1_000_000).tolist()
    first = lm.generate(prompt, max_new_tokens=16)
    start = time.perf_counter()
    assert lm.generate(prompt, max_new_tokens=16) == first
    seconds = time.perf_counter() - start
    # Prefill gives the last token the probability that decode gave it.
    again = lm.generate(prompt + first.token_ids[:-1], max_new_tokens=1)
    assert again.logprobs[0] == pytest.approx(first.logprobs[-1], abs=0.2)

    whole, quarter = scratch_bytes(lm, context), scratch_bytes(lm, context // 4)
    report(seconds=round(seconds, 2), scratch_bytes=whole, quarter_scratch_bytes=quarter)
    assert whole <= 4 * quarter
