"""Exports in the published layouts: moejax and transformers read them, and nothing is lost."""

import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

import moejax
from moejax.cli import app
from moejax_checkpoints.huggingface import safetensors
from moejax_checkpoints.huggingface.export import writer
from moejax_kernels import testing
from moejax_kernels.gemm.xla import as_dense
from moejax_models.config import expert_layers
from moejax_models.weights.specs import named_weights
from tests.checkpoints.test_families import NAMES, OPTIONS
from tests.support import small, tiny
from tests.support.errors import refused

PLAIN = ["granite", "qwen3-mixed", "m3", *(f"families/{name}" for name in NAMES)]
PLAIN += [f"published/{name}" for name in ("mixtral", "deepseek-v2", "gpt-oss")]
PLAIN += ["token-sparse/glm_moe_dsa"]
QUANTIZED = [
    "deepseek-v3",
    "kimi-int4",
    "mistral",
    "mistral-qscale",
    "gpt-oss-mxfp4",
    "hf-fp8-ue8m0",
]
QUANTIZED += [f"ct-{name}" for name in ("fp8", "fp8-dynamic", "mxfp8", "mxfp4")]
PROMPT = list(range(3, 19))


def tensors_in(folder):
    return {
        k: v for file in folder.glob("*.safetensors") for k, v in tiny.read_tensors(file).items()
    }


def assert_same_model(got, want):
    assert got.model.config == want.model.config
    got, want = named_weights(got.model), named_weights(want.model)
    for name, weight in want.items():
        for field in ("format", "block", "power_of_two", "weight_only", "input_scale"):
            assert np.array_equal(getattr(got[name], field, None), getattr(weight, field, None))
        np.testing.assert_array_equal(as_dense(got[name]), as_dense(weight), name)


@pytest.mark.parametrize("name", PLAIN)
def test_an_unchanged_model_exports_its_published_tensors(name, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 20_000)
    tiny.load(name, "bfloat16").save(tmp_path, format="huggingface")
    got, want = tensors_in(tmp_path), tensors_in(tiny.FIXTURES / name)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert got.keys() == want.keys()
    for key, tensor in want.items():
        assert (got[key].dtype, got[key].shape) == (tensor.dtype, tensor.shape), key
        assert got[key].tobytes() == tensor.tobytes(), key


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model_comes_back_the_same(name, tmp_path):
    lm = tiny.load(f"published/{name}", activations="unquantized")
    lm.save(tmp_path, format="huggingface")
    assert_same_model(moejax.load(tmp_path, activations="unquantized", **OPTIONS), lm)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.exhaustive(keep=["granite", "m3", "*deepseek*", "*gpt-oss"])
def test_transformers_reads_a_pruned_and_edited_model(name, tmp_path):
    import torch

    from tests.fixtures.regenerate_families import model_class
    from tests.support import oracle

    lm = moejax.load(tiny.FIXTURES / name, **OPTIONS)
    moe = next(iter(expert_layers(lm.model.config).values()), None)
    if moe and (size := moe.experts // moe.routing.groups) > 2:  # A group needs two experts.
        lm.prune(range(1, moe.experts, size))
    lm.model.norm.weight[...] *= 1.1
    lm.save(tmp_path, format="huggingface")
    with torch.no_grad():
        want = oracle.load(tmp_path, model_class(name))(torch.tensor([PROMPT])).logits[0]
    assert testing.error(lm.logits(PROMPT), want.numpy()) < 1e-4
    assert_same_model(moejax.load(tmp_path, **OPTIONS), lm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format", "bound"),
    [
        *(("qwen3", format, 1e-4) for format in ("fp8-block", "fp8-tensor", "mxfp8", "mxfp4")),
        ("families/qwen3", "nvfp4", 2**-9),  # transformers rounds its weights to bfloat16.
    ],
)
def test_transformers_reads_a_quantized_model(name, format, bound, tmp_path):
    import torch

    from tests.support import oracle

    config = json.loads((tiny.FIXTURES / name / "config.json").read_text())
    config |= {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 128}
    config |= {"num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 1}
    config.pop("layer_types", None)
    lm = moejax.random(config, quantize=format, activations="unquantized", **OPTIONS)
    lm.save(tmp_path, format="huggingface")
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    tiny.edit_json(tmp_path / "config.json", quantization_config=written | {"dequantize": True})
    with torch.no_grad():
        want = oracle.load(tmp_path).float()(torch.tensor([PROMPT])).logits[0]
    assert testing.error(lm.logits(PROMPT), want.numpy()) < bound


def test_the_command_keeps_the_tokenizer_and_the_generation_config(tmp_path):
    source = tiny.FIXTURES / "granite"
    command = ["convert", str(source), str(tmp_path), "--format", "huggingface", "--layers", "1"]
    CliRunner().invoke(app, command, catch_exceptions=False)
    lm, chat = moejax.load(tmp_path), [{"role": "user", "content": "Hi"}]
    assert len(lm.model.layers) == 1
    assert lm.encode(["Hi", chat]) == tiny.load().encode(["Hi", chat])
    name = "generation_config.json"
    assert (tmp_path / name).read_bytes() == (source / name).read_bytes()
    with refused("never replaces its own source"):
        lm.save(tmp_path, format="huggingface", overwrite=True)


def test_only_an_export_is_overwritten_and_a_failure_loses_nothing(tmp_path, monkeypatch):
    lm, folder = tiny.load("qwen3"), tmp_path / "out"
    tiny.load("granite").save(folder, format="huggingface")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with refused("already holds a checkpoint"):
        lm.save(folder, format="huggingface")

    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, refused("No space left on device"):
        patch.setattr(safetensors, "write_file", fail)
        lm.save(folder, format="huggingface", overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    lm.save(folder, format="huggingface", overwrite=True)
    assert (os.listdir(tmp_path), (folder / "tokenizer.json").exists()) == (["out"], False)
    (folder / "notes.txt").write_text("mine")
    with refused("holds other files"):
        lm.save(folder, format="huggingface", overwrite=True)


def test_what_the_format_cannot_express_is_refused_before_writing(tmp_path):
    uneven = moejax.load(tiny.FIXTURES / "qwen3", **OPTIONS)
    uneven.prune({0: [1]})
    for lm, message in [
        (uneven, "one number of experts for all layers, and this model's have from 4 to 5"),
        (tiny.load("published/modelopt-mixed", activations="unquantized"), "one quantized format"),
        (tiny.load("qwen3", quantize="nvfp4"), "without their global scales"),
        (tiny.load("granite", quantize="fp8-block"), "no form for quantized experts"),
        (small.make("mixtral-8x7b"), "starts from the model's own config.json"),
    ]:
        with refused(message):
            lm.save(tmp_path / "out", format="huggingface")
    with refused("format must be one of orbax, huggingface"):
        uneven.save(tmp_path / "out", format="gguf")
    assert not os.listdir(tmp_path)
