"""The installed `moejax` command, on the tuned kernels, with weights that were trained on text."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("trained")
    subprocess.run([sys.executable, "-m", "tests.support.training", folder], cwd=ROOT, check=True)
    return folder


@pytest.fixture
def expected(checkpoint):
    return json.loads((checkpoint / "expected.json").read_text())


@pytest.fixture
def command(tmp_path):
    """Runs away from the checkout, so that it tests what is installed."""

    def run(*arguments):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
        command = [sys.executable, "-m", "moejax", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "xla backend" not in result.stderr
        return result.stdout

    return run


def test_check_passes_on_the_gpu_kernels(command):
    """Expanded latent attention also traces its absorbed branch, whose two GEMMs are XLA's."""
    lines = command("check").splitlines()
    assert lines[-1].endswith("checks passed.")
    (with_xla,) = (line for line in lines if "xla" in line)
    assert re.match(r"ok +latent attention, expanded +mosaic, xla, triton:", with_xla)


def test_generate_continues_as_transformers_does(command, checkpoint, expected):
    """Only the first tokens are compared, since bfloat16 may break a later near-tie either way."""
    text = command("generate", checkpoint, "--prompt", expected["prompt"], "--max-new-tokens", 16)
    print(f"\nmoejax: {text!r}; transformers: {''.join(expected['reply'])!r}")
    assert text.startswith("".join(expected["reply"][:4]))


@pytest.mark.parametrize(("format", "bound"), [(None, 1e-3), ("fp8-block", 5e-3), ("mxfp8", 5e-3)])
def test_perplexity_equals_transformers(command, checkpoint, expected, format, bound):
    flags = ["--data", checkpoint / "held-out.txt", "--window", expected["window"], "--json"]
    flags += ["--quantize", format] if format else []
    results = json.loads(command("eval", checkpoint, "perplexity", *flags))
    perplexity = results["metrics"]["perplexity"]["value"]
    print(f"\n{format or 'bfloat16'}: {perplexity:.4f}; transformers: {expected['perplexity']:.4f}")
    assert expected["perplexity"] < 100  # An untrained model's is about 1,024.
    assert perplexity == pytest.approx(expected["perplexity"], rel=bound)
