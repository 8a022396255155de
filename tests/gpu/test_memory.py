"""The default cache takes the memory that is free, and only while a call runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax.engine.runner import programs
from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import Span, decode_inputs
from moejax.loading import memory_plan
from moejax.utils import memory
from moejax_models import presets
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from tests.support.compiles import prefill_scratch

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_two_models_and_a_recording_share_what_is_free():
    """Eight layers of 128 sequences of 4,096 tokens could fill 8.6 GB; 5 GB are left for them."""
    first = moejax.random("granite-1b-a400m", layers=8, max_context=4096)
    prompts = np.random.default_rng(0).integers(49155, size=(128, 40)).tolist()
    before = memory.free_bytes()
    want = first.generate(prompts, max_new_tokens=4)
    assert memory.free_bytes() > before - 10**8

    second = moejax.random("granite-1b-a400m", layers=8, max_context=4096)
    gigabytes = memory.free_bytes() // 10**9 - 5
    ballast = [jnp.zeros((1000, 10**6), jnp.uint8) for _ in range(gigabytes)]
    jax.block_until_ready(ballast)
    assert second.generate(prompts, max_new_tokens=4) == want
    recorded = first.generate(prompts, max_new_tokens=4, record=moejax.Record(hidden="all"))
    assert all(len(out.trace.hidden) == 9 for out in recorded)


@pytest.mark.parametrize(
    ("preset", "first_layer", "format", "kernels"),
    [
        ("qwen3-30b-a3b", 0, "fp8-block", "auto"),
        ("qwen3-30b-a3b", 0, None, "xla"),
        ("minimax-m3", 3, "mxfp8", "auto"),
        ("mistral-large-3", 2, "fp8-block", "auto"),
        ("gpt-oss-20b", 0, "mxfp4", "auto"),
    ],
)
def test_the_scratch_estimate_covers_what_xla_allocates(preset, first_layer, format, kernels):
    config = presets.preset(preset, 2, first_layer)
    options = KernelOptions().with_backend(kernels)
    model = Decoder(config, Precision(quantize=format).abstract, options)
    flat, cache = FlatModel.of(model), jax.eval_shape(lambda: model.empty_cache(1024))
    table = np.zeros((128, 256), np.int32)
    slots, sampling, stops = decode_inputs([None] * 128, config.vocab_size)
    loop = programs.decode.jitted.lower(flat, cache, slots, table, sampling, stops, np.int32(1))
    needed = [
        prefill_scratch(model, cache, [Span([0] * 64)] * 128, table, 1),
        loop.compile().memory_analysis().temp_size_in_bytes,
    ]
    estimate = memory_plan.scratch_bytes(config, 128, 32768)
    print(f"\n{preset}, {kernels}: prefill and decode need {needed}; the estimate is {estimate}")
    assert max(needed) <= estimate
