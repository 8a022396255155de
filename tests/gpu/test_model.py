"""Whole models at real sizes, on the GPU kernels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax.engine import programs
from moejax.engine.inputs import decode_inputs
from moejax.engine.spmd import FlatModel
from moejax_kernels import RaggedBatch
from moejax_models import presets
from moejax_models.weights import size_in_bytes
from tests.support import arrays

pytestmark = pytest.mark.gpu

PREFILL, DECODE = 2048, 48


@jax.jit
def forward(model, tokens, length, cache):
    table = jnp.arange(len(cache[0].kv.keys), dtype=jnp.int32)[None, ::-1]
    out = model(tokens, RaggedBatch(jnp.array([0, len(tokens)]), length[None], table), cache)
    routes = jnp.stack([own.experts for own in out.chosen if own.experts is not None], 1)
    return model.logits(out.hidden[-256:]), jnp.sort(routes[-256:]), out.cache


def run(preset, backend, **options):
    """The logits and the experts of the last prefilled tokens, and of the decoded ones."""
    lm = moejax.random(preset, layers=4, **options, backend=backend, cache_bytes=2**28)
    tokens = np.random.default_rng(0).integers(
        lm.model.config.vocab_size, size=PREFILL + DECODE, dtype=np.int32
    )
    cache, steps = lm.model.empty_cache(17), []
    for start, end in [(0, PREFILL), *((n, n + 1) for n in range(PREFILL, len(tokens)))]:
        *results, cache = forward(lm.model, tokens[start:end], np.int32(end), cache)
        steps.append(jax.device_get(results))
    return {
        "prefill": steps[0],
        "decode": [np.concatenate(a) for a in zip(*steps[1:], strict=True)],
    }


def gaps(label, got, want):
    """The relative error of the logits in prefill and in decode, where the experts agree."""
    for phase in got:
        (logits, routes), (want_logits, want_routes) = got[phase], want[phase]
        agree = (routes == want_routes).all((1, 2))
        error = arrays.error(logits[agree], want_logits[agree])
        print(f"{label} {phase}: {error:.4f} on the {agree.mean():.0%} whose experts agree")
        assert agree.mean() > 0.25
        yield error


@pytest.mark.parametrize(
    ("preset", "quantize", "activations"),
    [
        ("qwen3-30b-a3b", "fp8-block", "fp8"),
        ("qwen3-30b-a3b", None, "unquantized"),
        ("mistral-large-3", "fp8-block", "unquantized"),
        ("mistral-large-3", None, "unquantized"),
        ("gpt-oss-20b", "mxfp4", "unquantized"),
        ("gpt-oss-20b", None, "unquantized"),
    ],
)
def test_four_layers_give_the_xla_logits(preset, quantize, activations):
    got, want = (
        run(preset, b, quantize=quantize, activations=activations) for b in ("auto", "xla")
    )
    assert max(gaps(f"{preset} {quantize}", got, want)) < 2e-2
    experts = presets.preset(preset, 4).layers[-1].feed_forward.experts
    used = len(np.unique(got["prefill"][1][:, -1]))
    assert used > 15 / 16 * experts  # The last layer still spreads its load.


def test_fp8_activations_amplify_any_difference_alike():
    """Mistral's dense layers carry the gap past 2e-2, even when every product is xla's own."""
    only_attention = dict.fromkeys(("linear", "routing", "experts"), "xla")
    got, control, want = (
        run("mistral-large-3", backend, quantize="fp8-block")
        for backend in ("auto", only_attention, "xla")
    )
    assert max(gaps("kernels", got, want)) < 1.25 * max(gaps("control", control, want))


@pytest.mark.parametrize("batch", [1, 64])
def test_the_loop_copies_neither_cache_nor_weights(batch):
    model = moejax.random("qwen3-30b-a3b", layers=2, quantize="fp8-block", cache_bytes=2**28).model
    cache = jax.eval_shape(lambda: model.empty_cache(4096))
    slots, sampling, stops = decode_inputs([None] * batch, 151936)
    flat, table = FlatModel.of(model), np.zeros((batch, 16), np.int32)
    program = programs.decode.lower(
        flat, cache, slots, table, sampling, stops, np.int32(1)
    ).compile()
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == size_in_bytes(cache)
    # The scratch is what sorting the logits takes. At batch 1 that is less than the query matrix.
    assert memory.temp_size_in_bytes < 8 * batch * 151936 * 4
    # Nothing makes FP8 arrays but the kernels, and nothing makes the cache's but the scatters.
    made = re.findall(
        r"= (f8e4m3fn\[|bf16\[(?:4096,4,128|2097152),128\])\S* ([\w-]+)\(", program.as_text()
    )
    assert {op for _, op in made} <= {
        "parameter",
        "get-tuple-element",
        "bitcast",
        "scatter",
        "fusion",
    }
    assert [op for _, op in made].count("fusion") == len(jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("qwen3-30b-a3b", {"layers": 2, "quantize": "fp8-block"}),
        ("mistral-large-3", {"layers": 4, "quantize": "fp8-block"}),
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
