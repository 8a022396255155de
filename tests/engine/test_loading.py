import subprocess
import sys

import numpy as np
import pytest

import moejax
from moejax_kernels import testing
from tests.support import simulate, tiny
from tests.support.errors import refused


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "dtype must be one of bfloat16, float32"),
        ({"quantize": "int2"}, "quantize must be one of fp8-block"),
        ({"activations": "fp8"}, "needs quantized weights"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"backend": {"expert": "xla"}}, "an operation in backend must be one of"),
        ({"backend": {"experts": "triton"}}, "triton cannot run experts: "),
        ({"max_context": 4096}, "max_context must be an integer from 1 to 2048"),
        ({"max_batch": 0}, "max_batch must be"),
        ({"max_context": 1000, "cache_bytes": 10**5}, "1,000 tokens need 393,216"),
        ({"cache_bytes": 10**15}, "does not fit"),
        ({"revision": "main"}, "revision applies to a Hub id"),
    ],
)
def test_bad_options(options, message):
    with refused(message):
        moejax.load(tiny.FIXTURES / "granite", **options)


def test_random_models_are_seeded():
    def logits(seed):
        lm = moejax.random("granite-1b-a400m", layers=1, seed=seed, cache_bytes=2**22)
        return lm.logits([1, 2, 3])

    first = logits(0)
    assert first.shape == (3, 49155)
    np.testing.assert_array_equal(logits(0), first)
    assert abs(np.corrcoef(logits(1).ravel(), first.ravel())[0, 1]) < 0.1
    with refused("the preset must be one of .*qwen3-30b-a3b"):
        moejax.random("qwen")
    with refused("layers must be an integer from 1 to 48"):
        moejax.random("qwen3-30b-a3b", layers=49)


@pytest.mark.slow
def test_folded_scales_keep_the_weights_and_survive_saving(tmp_path):
    exact, folded = (
        tiny.load("m3-mxfp8", activations="unquantized", fold_scales=fold) for fold in (False, True)
    )
    assert "mxfp8" not in folded.describe().split("Weights")[1]
    assert testing.error(folded.logits([5, 6, 7]), exact.logits([5, 6, 7])) < 1e-4
    folded.save(tmp_path / "folded")
    again = moejax.load(tmp_path / "folded", dtype="float32", cache_bytes=2**22)
    want = tiny.load("m3-mxfp8", fold_scales=True).logits([5, 6, 7])
    np.testing.assert_array_equal(again.logits([5, 6, 7]), want)
    with refused("fold_scales is for mxfp8 weights"):
        tiny.load(quantize="nvfp4", fold_scales=True)


def test_describe_says_what_runs_where_and_why():
    lm = moejax.random("granite-1b-a400m", layers=1, quantize="fp8-block", cache_bytes=2**22)
    assert "matrices in fp8-block" in lm.describe()
    with simulate.compiled(90):
        lines = [" ".join(line.split()) for line in lm.describe().splitlines()]
    assert "experts 32x512x1024 fp8-block 1-32 tokens triton at most 12 rows per expert" in lines
    assert "experts 32x512x1024 fp8-block 64-8192 tokens mosaic over 12 rows per expert" in lines
    with simulate.compiled(80):
        assert "not triton: it needs compute capability 8.9 for fp8-block weights" in lm.describe()
    with simulate.compiled(75):
        assert "not triton: it needs compute capability 8.0 or more" in lm.describe()


def test_importing_changes_no_jax_setting_and_starts_no_backend():
    program = (
        "import sys, jax; before = dict(jax.config.values); import moejax, moejax.cli;"
        "assert {k: jax.config.values[k] for k in before} == before;"
        "assert not {'torch', 'triton', 'transformers'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 2); assert len(jax.devices('cpu')) == 2"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
