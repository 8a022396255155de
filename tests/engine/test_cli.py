import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

from moejax.bench import dsa, moe, workloads
from moejax.cli import app, output
from moejax_models import presets
from tests.support import tiny
from tests.support.errors import refused

GRANITE = str(tiny.FIXTURES / "granite")


def run(*args):
    result = CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def command(tmp_path, *args):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    return subprocess.run([sys.executable, "-m", "moejax", *args], env=env, capture_output=True)


@pytest.mark.slow
def test_generate_prints_the_librarys_text_and_keeps_compiled_programs(tmp_path):
    flags = ["--dtype", "float32", "--temperature", "3", "--top-k", "50", "--seed", "4"]
    result = command(tmp_path, "generate", GRANITE, "--prompt", "Hi", "--chat", *flags)
    want = tiny.load().generate(
        [{"role": "user", "content": "Hi"}], temperature=3, top_k=50, seed=4
    )
    assert (result.returncode, result.stdout.decode()) == (0, want.text + "\n")
    assert list((tmp_path / "moejax" / "compiled").glob("jit_decode*"))


def test_an_error_is_one_line_and_comes_before_loading(tmp_path):
    result = command(tmp_path, "generate", "./nowhere", "--prompt", "Hi", "--top-p", "2")
    assert (result.returncode, result.stdout) == (1, b"")
    assert result.stderr.splitlines()[-1] == b"moejax: top_p must be above 0 and at most 1; got 2.0"
    assert b"Traceback" not in result.stderr


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    output.write("a\x1b[2J\r[red]\tb\n")
    assert capsys.readouterr().out == "a\\x1b[2J\\x0d[red]\tb\n"


def test_info_needs_only_the_config(tmp_path):
    shutil.copy(tiny.FIXTURES / "qwen3" / "config.json", tmp_path)
    stored = json.loads((tiny.FIXTURES / "qwen3" / "model.safetensors.index.json").read_text())
    text = run("info", tmp_path, "--backend", "experts=xla, linear=xla")
    assert f"Parameters   {stored['metadata']['total_parameters']:,}" in text
    assert "asked for" in text


def test_info_says_when_a_model_does_not_fit():
    text = run("info", "qwen3-235b-a22b", "--dtype", "float32")
    assert "Weights      940.37 GB" in text
    assert "does not fit" in text


@pytest.mark.slow
@pytest.mark.heavy
def test_bench_moe(monkeypatch):
    monkeypatch.setitem(moe.SHAPES, "small", ((8, 512, 512), 2))
    flags = ("bench", "moe", "--shape", "small", "--tokens", 1, "--tokens", 512)
    one, many = map(json.loads, run(*flags, "--json").splitlines())
    assert (
        one.items() >= {"op": "moe", "shape": "small", "tokens": 1, "format": "fp8-block"}.items()
    )
    assert (one["weight_mb"], many["weight_mb"], many["gflop"]) == (2, 6, 1.6)
    assert many["us"] > one["us"] > 1  # So the work was not optimized away.
    assert "weight_mb" in run(*flags[:-2])


def test_bench_linear():
    sizes = ("--outputs", 1024, "--inputs", 2048, "--tokens", 100)
    row = json.loads(run("bench", "linear", *sizes, "--format", "fp8-channel", "--json"))
    want = {"shape": "1024x2048", "activations": "fp8", "weight_mb": 2, "gflop": 0.4}
    assert row.items() >= want.items()
    assert min(row["us"], row["xla_bfloat16_us"]) > 1


@pytest.mark.parametrize(("count", "top_k", "hot"), [(128, 4, 13), (256, 8, 26), (8, 2, 1)])
def test_skewed_routing_gives_a_tenth_of_the_experts_half_of_the_choices(count, top_k, hot):
    for logits in workloads.router_logits((2, 4096, count), top_k, "skewed"):
        loads = np.bincount(np.argsort(-logits)[:, :top_k].ravel())
        assert np.sort(loads)[-hot:].sum() / loads.sum() == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
@pytest.mark.heavy
def test_bench_msa_and_mla():
    prefill, decode = map(
        json.loads, run("bench", "msa", "--length", 130, "--batch", 1, "--json").splitlines()
    )
    assert (prefill["op"], decode["op"], decode["batch"]) == ("msa-prefill", "msa-decode", 1)
    # Prefill does the work of 130 queries, and decode that of one.
    assert prefill["attend_us"] > 2 * decode["attend_us"] > 2
    assert prefill["us"] > prefill["attend_us"]
    row = json.loads(run("bench", "mla", "--heads", 16, "--batch", 8, "--length", 256, "--json"))
    assert row["gb_s"] == pytest.approx(8 * 256 * 576 * 2 / row["us"] / 1e3, abs=0.1)


@pytest.mark.slow
def test_bench_dsa(monkeypatch):
    """With calls of 1 ms, a prompt of three chunks takes 3, and its queries see 1 to 22 tokens."""

    def time_us(function, shared, inputs):
        assert np.isfinite(np.float32(jax.jit(function)(shared, inputs[-1]))).all()
        return 1e3

    config = tiny.load("token-sparse/deepseek_v32").model.config.layers[0].attention
    monkeypatch.setattr(dsa, "SHAPES", {"tiny": dataclasses.replace(config, heads=4000)})
    monkeypatch.setattr(dsa, "CHUNK", 16)
    monkeypatch.setattr(dsa, "time_us", time_us)
    flags = "--shape", "tiny", "--length", 40, "--json"
    prefill, decode = map(json.loads, run("bench", "dsa", *flags).splitlines())
    assert (prefill["us"], prefill["dense_us"], decode["us"], decode["batch"]) == (
        3e3,
        3e3,
        1e3,
        32,
    )
    per_token = 2 * 4000 * (40 + 16 + 40)
    assert prefill["attend_tflop_s"] == round((253 + 18 * 22) * per_token / 3e9, 2)
    assert decode["attend_tflop_s"] == round(32 * 22 * per_token / 1e9, 2)


def test_bench_attention():
    flags = ("bench", "attention", "--shape", "gpt-oss", "--batch", 2, "--length", 64)
    row = json.loads(run(*flags, "--new", 32, "--json"))
    assert row.items() >= {"op": "attention", "batch": 2, "new": 32, "length": 64}.items()
    flops = 2 * sum(range(33, 65)) * 64 * 64 * 4  # Sequences, keys seen, heads, and channels.
    assert row["tflop_s"] == pytest.approx(flops / row["us"] / 1e6, abs=0.01)
    with refused("new must be at most the length, 64"):
        run(*flags, "--new", 65)


def test_convert(tmp_path):
    run("convert", GRANITE, tmp_path, "--quantize", "mxfp4", "--exclude", "attention")
    assert "matrices in bfloat16 and mxfp4" in run("info", tmp_path)
    with refused("already holds a checkpoint"):  # Before the model is looked for.
        run("convert", "./nowhere", tmp_path)
    run("convert", tmp_path, tmp_path, "--overwrite", "--exclude", "*")
    assert "matrices in bfloat16\n" in run("info", tmp_path)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("layout", [(), ("--tensor", 4, "--expert", 4, "--one-share")])
@pytest.mark.exhaustive(keep=["layout0"])
def test_bench_model(layout):
    sizes = ("--layers", 1, "--batch", 1, "--context", 16, "--prompt-tokens", 16, "--new-tokens", 8)
    text = run("bench", "model", "--preset", "granite-1b-a400m", *sizes, *layout, "--json")
    prefill, decode = map(json.loads, text.splitlines())
    assert (prefill["phase"], decode["phase"], decode["batch"]) == ("prefill", "decode", 1)
    assert prefill["tokens_per_s"] == pytest.approx(16e6 / prefill["us"], rel=0.01)
    assert decode["tokens_per_s"] == pytest.approx(1e6 / decode["us"], rel=0.02)
    assert decode["bandwidth_share"] > 0


@pytest.mark.slow
def test_bench_model_by_kernel(monkeypatch):
    monkeypatch.setitem(presets.PRESETS, "tiny", tiny.load().model.config)
    flags = "bench", "model", "--preset", "tiny", "--format", "bfloat16", "--batch", 1, "--profile"

    def decode_launches(new_tokens):
        sizes = "--context", 16, "--prompt-tokens", 16, "--new-tokens", new_tokens
        rows = list(map(json.loads, run(*flags, *sizes, "--json").splitlines()))
        assert [row["phase"] for row in rows if row["kernel"] == "idle"] == ["prefill", "decode"]
        return sum(row["launches"] for row in rows if row["phase"] == "decode")

    # The counts are for one step, and leave the prefill out, so more steps change them little.
    assert decode_launches(8) == pytest.approx(decode_launches(32), rel=0.1)
    with refused("--profile covers prefill and decode"):
        run(*flags, "--accumulate")


@pytest.mark.slow
def test_bench_startup():
    sizes = ("--prompts", 2, "--long-prompt", 20, "--new-tokens", 2)
    text = run("bench", "startup", tiny.FIXTURES / "granite", "--layers", 1, *sizes, "--json")
    load, *calls, total = map(json.loads, text.splitlines())
    assert (load["call"], len(calls), total["call"]) == ("load", 9, "all nine")
    assert total["first_s"] == pytest.approx(sum(row["first_s"] for row in calls), abs=0.06)
    assert total["repeated_s"] < total["first_s"]


@pytest.mark.slow
@pytest.mark.heavy
def test_bench_model_with_probes():
    sizes = ("--layers", 1, "--batch", 1, "--context", 16, "--prompt-tokens", 16, "--new-tokens", 2)
    probes = ("--values", "*.router_logits", "--edit", "layers.0.input", "--accumulate")
    text = run("bench", "model", "--preset", "granite-1b-a400m", *sizes, *probes, "--json")
    rows = list(map(json.loads, text.splitlines()))
    assert [row["phase"] for row in rows] == ["prefill", "accumulate", "decode"]
