"""Tiny checkpoints that transformers wrote give the numbers that transformers gave."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from moejax_kernels import testing
from tests.support import tiny


@pytest.mark.parametrize("name", tiny.NAMES)
def test_logits_greedy_tokens_and_logprobs(name):
    lm, want = tiny.load(name), tiny.expected(name)
    logits = lm.logits(np.concatenate([want["prompt"], want["greedy"]]))
    assert logits.dtype == np.float32
    assert max(map(testing.error, logits, want["logits"])) < 1e-4

    new = len(want["greedy"])
    out = lm.generate(want["prompt"], max_new_tokens=new, ignore_eos=True)
    assert out.token_ids == want["greedy"].tolist()
    logprobs = jax.nn.log_softmax(want["logits"][-new - 1 : -1])[np.arange(new), want["greedy"]]
    np.testing.assert_allclose(out.logprobs, logprobs, atol=1e-4)


@pytest.mark.parametrize("name", ["granite", "qwen3-mixed"])
def test_quantizing_while_loading(name):
    want = tiny.expected(name)
    logits = tiny.load(name, quantize="fp8-block", activations="unquantized").logits(want["prompt"])
    assert testing.error(logits[-8:], want["fp8_logits"]) < 1e-4
    assert testing.error(logits, want["logits"][: len(logits)]) > 1e-2


@pytest.mark.parametrize("name", ["granite", "qwen3-mixed"])
def test_a_quantized_model_rounds_its_activations_by_default(name):
    want = tiny.expected(name)
    logits = tiny.load(name, quantize="fp8-block").logits(want["prompt"][:3])
    assert testing.error(logits, want["fp8_activation_logits"]) < 1e-4


def test_bfloat16_stays_close():
    want = tiny.expected("qwen3")
    logits = tiny.load("qwen3", "bfloat16").logits(want["prompt"])
    assert np.median(list(map(testing.error, logits, want["logits"]))) < 3e-2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_script_regenerates_the_fixtures(tmp_path):
    for script in ("", "_m3", "_published", "_families", "_token_sparse"):
        command = [sys.executable, "-m", f"tests.fixtures.regenerate{script}", tmp_path]
        subprocess.run(command, cwd=tiny.FIXTURES.parents[1], check=True)
    groups = "published", "families", "token-sparse"
    grouped = (f"{one}/{path.name}" for one in groups for path in (tiny.FIXTURES / one).iterdir())
    for name in (*tiny.NAMES, "m3", "m3-mxfp8", *grouped):
        again = np.load(tmp_path / name / "expected.npz")
        for key, want in tiny.expected(name).items():
            assert testing.error(again[key], want) < 1e-4
