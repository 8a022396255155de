"""A model over several devices computes what it does on one."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import moejax
from moejax import Parallel
from moejax.cli import app
from moejax_kernels import testing
from moejax_models.weights.specs import named_weights, size_in_bytes
from tests.support import small, tiny
from tests.support.errors import refused

pytestmark = small.eight_devices

PROMPT = np.random.default_rng(0).integers(40, size=60).tolist()
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check_logits(got, want, rounded):
    """With FP8 inputs, another order of sums rounds a few values the other way."""
    errors = list(map(testing.error, got, want))
    assert min(errors) < 1e-5
    assert max(errors) < (0.1 if rounded else 1e-4)


@functools.cache
def on_one_device(name, quantize):
    lm = small.make(name, quantize=quantize)
    return logits_and_tokens(lm)


def logits_and_tokens(lm):
    """Both calls have the same batch, so that they share one prefill program."""
    prompts = [PROMPT, PROMPT[:3]]
    tokens = [out.token_ids for out in lm.generate(prompts, max_new_tokens=6)]
    return np.concatenate(lm.logits(prompts)), tokens


@pytest.mark.parametrize(
    ("name", "quantize", "tensor", "expert"),
    [
        ("minimax-m3", "mxfp8", 2, 4),
        slow("minimax-m3", "mxfp8", 4, 1),
        slow("minimax-m3", "mxfp8", 1, 2),
        slow("mistral-large-3", "fp8-block", 8, 1),
        slow("mistral-large-3", "fp8-block", 1, 4),
        slow("mistral-large-3", "fp8-block", 2, 2),
        slow("deepseek-v3", None, 2, 1),
        slow("deepseek-v3", None, 1, 8),
        slow("deepseek-v3", None, 2, 2),
        slow("kimi-k2", "fp8-block", 4, 2),
        slow("gpt-oss-20b", "mxfp4", 4, 1),
        slow("gpt-oss-20b", "mxfp4", 1, 2),
        slow("gpt-oss-20b", "mxfp4", 4, 2),
        slow("qwen3-30b-a3b", "nvfp4", 8, 1),
        slow("qwen3-30b-a3b", "nvfp4", 1, 2),
        slow("qwen3-30b-a3b", "nvfp4", 2, 2),
        slow("mixtral-8x7b", "fp8-tensor", 1, 4),
        slow("granite-1b-a400m", None, 2, 1),
        slow("granite-1b-a400m", None, 1, 4),
        slow("granite-1b-a400m", None, 4, 2),
    ],
)
@pytest.mark.exhaustive(keep=["mistral*-8-1", "gpt-oss*-4-2", "qwen3*-2-2", "granite*-1-4"])
def test_logits_and_tokens(name, quantize, tensor, expert):
    lm = small.make(name, tensor, expert, quantize=quantize)
    got, want = logits_and_tokens(lm), on_one_device(name, quantize)
    check_logits(got[0], want[0], rounded="fp8" in (quantize or ""))
    assert got[1] == want[1]
    first = sum(a.addressable_shards[0].data.nbytes for a in jax.tree.leaves(lm.model))
    assert (
        first
        == size_in_bytes(lm.loaded.plan.shards)
        < 0.6 * size_in_bytes(lm.loaded.plan.target.whole)
    )


@pytest.mark.parametrize(
    ("name", "tensor", "expert"),
    [
        ("published/gpt-oss-mxfp4", 2, 3),
        slow("published/gpt-oss", 2, 1),
        slow("published/mistral", 4, 2),
        slow("published/mistral-qscale", 4, 2),
        slow("published/deepseek-v2-lite", 2, 3),
        slow("published/mixtral", 2, 3),
        slow("published/mixtral", 4, 1),
    ],
)
@pytest.mark.exhaustive(keep=["*mistral-4-2", "*deepseek*"])
def test_a_published_checkpoint_gives_transformers_logits(name, tensor, expert):
    lm = tiny.load(name, activations="unquantized", parallel=Parallel(tensor=tensor, expert=expert))
    want = tiny.expected(name)
    logits = lm.logits(np.concatenate([want["prompt"], want["greedy"]]))[::4]
    check_logits(logits, want["logits"], rounded=False)


def same_weights(split, whole):
    got, want = split.loaded.plan.target.whole_weights(split.model), named_weights(whole.model)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), path


@pytest.mark.slow
def test_a_save_from_one_layout_loads_onto_any(tmp_path):
    whole = small.make("gpt-oss-20b", quantize="fp8-block")
    small.make("gpt-oss-20b", 4, 2, quantize="fp8-block").save(tmp_path)
    for layout in (None, Parallel(tensor=2, expert=2), Parallel(expert=8)):
        same_weights(moejax.load(tmp_path, dtype="float32", parallel=layout), whole)


@pytest.mark.slow
def test_a_shard_that_would_end_inside_a_scale_block():
    """An eighth of 1,536 is a block and a half. Six devices take two blocks, and two take none."""
    config = small.config("qwen3-235b-a22b", width=1536)
    config = dataclasses.replace(config, layers=config.layers[:1])
    split, whole = (small.make(config, tensor, quantize="fp8-block") for tensor in (8, 1))
    assert "16 experts of width 256" in split.describe()
    check_logits(split.logits(PROMPT), whole.logits(PROMPT), rounded=True)


@pytest.mark.parametrize(("tensor", "expert"), [slow(1, 1), (2, 1), slow(1, 2), slow(2, 2)])
def test_an_output_bias_is_added_once(monkeypatch, tensor, expert):
    """All that the layer adds to the stream is the experts' bias of 1, and attention's of 2."""
    fills = {"embedding": 0, "down": 0, "down_bias": 1, "o": 0, "o.bias": 2}

    def weight(spec, precision, seed):
        fill = next((v for name, v in fills.items() if f".{spec.name}".endswith(f".{name}")), 0.5)
        return jax.numpy.full(spec.shape, fill, np.float32)

    monkeypatch.setattr("moejax.loading.loader.random_weight", weight)
    config = small.config("gpt-oss-20b", width=64)
    # With so large an epsilon the final norm only scales, by 0.5 / 1e6. The head sums halves of 96.
    config = dataclasses.replace(config, layers=config.layers[:1], norm_eps=1e12)
    logits = small.make(config, tensor, expert).logits([1, 2, 3])
    np.testing.assert_allclose(logits, 3 * 0.5e-6 * 48, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("granite", (4, 1), "its 6 attention heads do not divide by 4"),
        ("granite", (2, 2), "its 5 experts do not divide by 2"),
        ("granite", (6, 5), "it needs 30 devices, and JAX has 8"),
        ("published/ct-fp8-dynamic", (2, 1), "cannot be split by width"),
    ],
)
def test_an_impossible_layout_is_refused_with_one_that_works(name, layout, message):
    with pytest.raises(moejax.MoejaxError, match=message) as caught:
        tiny.load(name, parallel=Parallel(tensor=layout[0], expert=layout[1]))
    tensor, expert = map(
        int, re.search(r"=(\d+), expert=(\d+)\) works$", str(caught.value)).groups()
    )
    assert tensor * expert > 1
    same_weights(tiny.load(name, parallel=Parallel(tensor=tensor, expert=expert)), tiny.load(name))


def test_bad_arguments():
    with refused("tensor must be an integer of at least 1"):
        Parallel(tensor=0)
    with refused("parallel takes a moejax.Parallel; got 2"):
        tiny.load(parallel=2)


def test_info_gives_the_memory_of_a_device_that_is_not_here():
    def info(*flags):
        args = ["info", "mistral-large-3", "--quantize", "fp8-block", *flags]
        return CliRunner().invoke(app, args, catch_exceptions=False).stdout

    text = info("--tensor", "4", "--expert", "4")
    held = float(re.search(r"a device holds ([\d.]+) GB of weights", text)[1])
    assert 675.3 / 16 < held < 675.3 / 16 + 1.2  # The latents' projections and routers are whole.
    assert "58 x 8 heads of 192 on a latent of 512; top 4 of 32 experts of width 1,024" in text
    with refused(r"Parallel\(tensor=4, expert=1\) works|Parallel\(tensor=2, expert=1\) works"):
        info("--tensor", "3")
