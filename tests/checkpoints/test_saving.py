"""Saved checkpoints come back bit for bit, and a save that fails loses nothing."""

import json
import os
import signal
import subprocess
import sys

import filelock
import jax
import numpy as np
import pytest

import moejax
from moejax_checkpoints.orbax.manifest import checksum
from moejax_kernels import testing
from moejax_models.weights.specs import named_weights
from tests.support import tiny
from tests.support.errors import refused

MIXTRAL = tiny.FIXTURES / "published/mixtral"


def reopen(folder, **options):
    return moejax.load(folder, **{"dtype": "float32", "cache_bytes": 2**22} | options)


def assert_same(got, want):
    assert got.model.config == want.model.config
    (got, got_tree), (want, want_tree) = (
        jax.tree.flatten(named_weights(lm.model)) for lm in (got, want)
    )
    assert got_tree == want_tree
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture
def saved(tmp_path):
    reopen(MIXTRAL).save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("published/deepseek-v3", {}),
        ("published/gpt-oss-mxfp4", {"dtype": "bfloat16"}),
        ("published/kimi-int4", {}),
        ("published/ct-fp8-dynamic", {}),
        ("published/hf-fp8-ue8m0", {}),
        ("published/modelopt-mixed", {}),
        ("m3-mxfp8", {}),
        ("granite", {"quantize": "fp8-tensor", "exclude": "attention"}),
    ],
)
def test_every_format_comes_back_bit_for_bit(tmp_path, name, options):
    lm = reopen(tiny.FIXTURES / name, **options)
    lm.save(tmp_path)
    assert_same(reopen(tmp_path, dtype=lm.model.dtype), lm)


@pytest.mark.parametrize("name", ["granite", "published/mistral-qscale"])
def test_the_tokenizer_and_stop_tokens_come_back(tmp_path, name):
    lm, prompts = tiny.load(name), ["Hi, naïve 混合", [{"role": "user", "content": "Hi"}]]
    lm.save(tmp_path)
    again = reopen(tmp_path)
    assert again.encode(prompts) == lm.encode(prompts)
    assert again.loaded.eos_token_ids == lm.loaded.eos_token_ids != ()


def test_cache_scales_are_kept_by_a_model_that_did_not_use_them(tmp_path):
    folder = tiny.copy("published/mixtral", tmp_path)
    scale = {"model.layers.0.self_attn.k_scale": np.float32(0.5)}
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(scale))
    reopen(folder).save(tmp_path / "saved")
    weights = named_weights(reopen(tmp_path / "saved", kv_cache="fp8").model)
    assert weights["layers.0.attention.cache_scales"].tolist() == [0.5, 0.5]


def test_a_saved_model_takes_loads_options(saved):
    options = {"quantize": "nvfp4", "exclude": "attention.k", "dtype": "bfloat16"}
    assert_same(reopen(saved, **options), reopen(MIXTRAL, **options))


@pytest.mark.parametrize(
    "folder", sorted(tiny.FIXTURES.glob("saved-v*/*")), ids=lambda f: f"{f.parent.name}/{f.name}"
)
def test_a_save_of_each_version_opens(folder):
    """These were written by `moejax convert`, and must never be written again."""
    want = np.load(folder / "expected.npz")
    logits = reopen(folder, activations="unquantized").logits(np.r_[want["prompt"], want["greedy"]])
    kept = logits[:: len(logits) // len(want["logits"])]  # Most hold every fourth row.
    assert max(map(testing.error, kept, want["logits"])) < 1e-4


@pytest.mark.parametrize("format", ["orbax", "huggingface"])
def test_no_file_names_a_folder_of_its_maker(tmp_path, format):
    source = tiny.copy("granite", tmp_path / "private-project")
    reopen(source).save(saved := source.with_name("saved"), format=format)
    files = [path for path in saved.rglob("*") if path.is_file()]
    assert any(path.name == "tokenizer_config.json" for path in files)
    assert [path for path in files if b"private-project" in path.read_bytes()] == []


def test_a_save_logs_no_warning(tmp_path, caplog):
    reopen(tiny.FIXTURES / "granite").save(tmp_path)
    assert not caplog.text


def test_nothing_is_overwritten_unasked(saved, tmp_path):
    other = reopen(MIXTRAL, quantize="mxfp8")
    with refused("already holds a checkpoint"):
        other.save(saved)
    with refused("already holds other files"):
        other.save(tmp_path, overwrite=True)
    with refused("cannot save to .*Not a directory"):
        other.save(saved / "moejax.json")
    with filelock.FileLock(saved / ".moejax.lock"), refused("another save is writing"):
        other.save(saved, overwrite=True)
    assert_same(reopen(saved), reopen(MIXTRAL))
    (saved / "notes.txt").write_text("mine")
    other.save(saved, overwrite=True)
    assert_same(reopen(saved), other)
    assert len(list(saved.glob("data-*"))) == 1
    assert (saved / "notes.txt").read_text() == "mine"


def save_in_a_process(sabotage, *folders):
    program = f"""
import os, resource, signal, sys, moejax
lm = moejax.load({str(tiny.FIXTURES / "qwen3")!r})
{sabotage}
for folder in sys.argv[1:]:
    try: lm.save(folder, overwrite=True)
    except moejax.MoejaxError as error: print(error)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", program, *folders]
    return subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )


@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
class TestFailures:
    @pytest.mark.slow
    def test_a_killed_save(self, saved, tmp_path):
        kill = "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)"
        for folder in (saved, tmp_path / "new"):
            assert save_in_a_process(kill, folder).returncode == -signal.SIGKILL
        lm = reopen(MIXTRAL)
        assert_same(reopen(saved), lm)
        with refused("has not finished"):
            reopen(tmp_path / "new")
        lm.save(tmp_path / "new")
        assert len(list((tmp_path / "new").glob("data-*"))) == 1

    def test_a_write_that_fails_as_on_a_full_disk(self, saved, tmp_path):
        before = sorted(saved.rglob("*"))
        limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
        errors = save_in_a_process(limit, saved, tmp_path / "new").stdout.splitlines()
        assert ["cannot save to" in e and "File too large" in e for e in errors] == [True, True]
        assert sorted(saved.rglob("*")) == before
        assert not (tmp_path / "new").exists()
        assert_same(reopen(saved), reopen(MIXTRAL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "version is 3, and this moejax reads up to 2"),
        (lambda m: m.update(data="../elsewhere"), "not a data folder inside"),
        (lambda m: m["config"].update(hidden_size="96"), "damaged.*config.hidden_size"),
        (
            lambda m: m["config"].update(hidden_size=64),
            r"shape is \[40, 96\], but the config needs",
        ),
        (lambda m: m["files"].update({"weights/../../x": ""}), "points outside"),
        (lambda m: m["config"].pop("layers"), "damaged.*missing required field `layers`"),
        (lambda m: m["weights"].pop("norm"), "the weight norm is missing"),
        (
            lambda m: m["weights"].update(extra={"dtype": "float32"}),
            "no place for the weight 'extra'",
        ),
        (
            lambda m: m["weights"]["norm"].update(dtype="bfloat16"),
            "no bfloat16 values for the weight norm",
        ),
    ],
)
def test_a_wrong_manifest_with_the_right_checksum(saved, change, message):
    change(manifest := json.loads((saved / "moejax.json").read_text()))
    (saved / "moejax.json").write_text(json.dumps(manifest | {"checksum": checksum(manifest)}))
    with refused(message):
        reopen(saved)


def test_a_truncated_or_missing_chunk_is_not_read_as_zeros(saved):
    (chunk,) = saved.glob("*/weights/head.values/0.0")
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with refused("cannot read the weight head"):
        reopen(saved)
    chunk.unlink()
    with refused("cannot read the weight head"):
        reopen(saved)
