"""The decode loop of models at real sizes, on the GPU kernels."""

import re

import jax
import numpy as np
import pytest

import moejax
from moejax.engine.runner import programs
from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import decode_inputs
from moejax_models.weights.specs import size_in_bytes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("batch", [1, 64])
def test_the_loop_copies_neither_cache_nor_weights(batch):
    model = moejax.random("qwen3-30b-a3b", layers=2, quantize="fp8-block", cache_bytes=2**28).model
    cache = jax.eval_shape(lambda: model.empty_cache(4096))
    slots, sampling, stops = decode_inputs([None] * batch, 151936)
    flat, table = FlatModel.of(model), np.zeros((batch, 16), np.int32)
    loop = programs.decode.jitted.lower(flat, cache, slots, table, sampling, stops, np.int32(1))
    program = loop.compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == size_in_bytes(cache)
    # The scratch is what sampling takes. At batch 1 that is less than the query matrix.
    assert memory.temp_size_in_bytes < 8 * batch * 151936 * 4
    # Nothing makes FP8 arrays or the cache's but the kernels, whose results are tuples.
    made = re.findall(
        r"= (?:f8e4m3fn\[|bf16\[(?:4096,4,128|2097152),128\])\S* ([\w-]+)\(", program.as_text()
    )
    assert "parameter" in made
    assert set(made) <= {"parameter", "get-tuple-element", "bitcast"}


def test_the_loop_does_not_copy_the_recurrent_states():
    model = moejax.random("qwen3.5-35b-a3b", layers=4, quantize="fp8-block", max_batch=2).model
    cache = jax.eval_shape(lambda: model.empty_cache(16, 128))
    slots, sampling, stops = decode_inputs([None], model.config.vocab_size)
    inputs = slots, np.zeros((1, 16), np.int32), sampling, stops, np.int32(1)
    program = programs.decode.jitted.lower(FlatModel.of(model), cache, *inputs)
    memory = program.compile().memory_analysis()
    assert memory.alias_size_in_bytes == size_in_bytes(cache)
    assert memory.temp_size_in_bytes < size_in_bytes(cache[0].memory)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("qwen3-30b-a3b", {"layers": 2, "quantize": "fp8-block"}),
        ("mistral-large-3", {"layers": 4, "quantize": "fp8-block"}),
        ("qwen3.5-35b-a3b", {"layers": 4, "quantize": "fp8-block"}),
        ("deepseek-v3.2", {"layers": 2, "quantize": "fp8-block", "top_blocks": 128}),
        ("gpt-oss-20b", {"quantize": "mxfp4", "exclude": "attention"}),  # Whole, as published.
    ],
)
def test_generation_follows_the_logits(preset, options):
    lm = moejax.random(preset, **options, cache_bytes=2**28)
    prompts = [list(range(n, 2 * n)) for n in (110, 140, 200)]
    outs = lm.generate(prompts, max_new_tokens=24, temperature=1.0, top_k=50, top_p=0.9)
    for prompt, out in zip(prompts, outs, strict=True):
        logprobs = jax.nn.log_softmax(lm.logits(prompt + out.token_ids[:-1])[-24:])
        assert (
            np.median(
                np.abs(logprobs[np.arange(24), np.array(out.token_ids)] - np.array(out.logprobs))
            )
            < 0.05
        )
        assert (np.array(out.logprobs) > np.sort(logprobs)[:, -150]).all()
