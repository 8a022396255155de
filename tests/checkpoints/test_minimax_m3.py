"""Tiny MiniMax-M3 checkpoints against transformers, at six times the selection budget."""

import json

import jax
import numpy as np
import pytest

import moejax
from moejax_kernels import testing
from moejax_kernels.quantization.minifloats import FP8
from tests.support import tiny
from tests.support.errors import refused

EXACT = {"activations": "unquantized"}
Q_PROJ = "language_model.model.layers.1.self_attn.q_proj.weight"


def worst(lm, want):
    logits = lm.logits(np.concatenate([want["prompt"], want["greedy"]]))
    return max(map(testing.error, logits, want["logits"]))


@pytest.mark.parametrize("name", ["m3", "m3-mxfp8"])
@pytest.mark.slow
def test_prefill_chunks_and_decode(name, monkeypatch):
    lm, want = tiny.load(name, **EXACT), tiny.expected(name)
    assert worst(lm, want) < 1e-4
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 16)
    assert worst(lm, want) < 1e-4
    _, out = lm.generate([[1, 2, 3], want["prompt"]], max_new_tokens=24, ignore_eos=True)
    assert out.token_ids == want["greedy"].tolist()


@pytest.mark.parametrize(("top_blocks", "key"), [("all", "dense_logits"), (5, "top_5_logits")])
def test_another_number_of_blocks_is_another_model(top_blocks, key):
    lm, want = tiny.load("m3", top_blocks=top_blocks), tiny.expected("m3")
    assert worst(lm, want) > 0.1
    assert testing.error(lm.logits(want["prompt"])[-8:], want[key]) < 1e-4


@pytest.mark.parametrize("matrix", ["q_proj.weight", "experts.1.w1.weight"])
def test_a_stored_nan_gets_the_nan_scale_that_the_gpu_kernels_need(tmp_path, matrix):
    def spoil(tensors):
        name = next(name for name in tensors if name.endswith(matrix))
        tensors[name].view(np.uint8)[1, 2] = 0x7F

    folder = tiny.copy("m3-mxfp8", tmp_path)
    tiny.edit_tensors(folder / "model.safetensors", spoil)
    arrays = jax.tree.leaves(moejax.load(folder, cache_bytes=2**22).model)
    assert sum((array == 255).sum() for array in arrays if array.dtype == np.uint8) == 1


def test_mxfp8_stays_8_bit_and_equals_quantizing_while_loading():
    stored = tiny.load("m3-mxfp8", "bfloat16", fold_scales=False)
    rounded = tiny.load("m3", "bfloat16", quantize="mxfp8", fold_scales=False)
    for lm in (stored, rounded):
        moe = lm.model.layers[1].moe
        assert (moe.experts.matrices[0].values.dtype, moe.experts.matrices[0].scales.dtype) == (
            FP8,
            np.uint8,
        )
        assert (
            moe.selection_bias.get_value().dtype
            == moe.router.weight.get_value().dtype
            == np.float32
        )
    assert "rounded to FP8" in stored.describe()
    np.testing.assert_array_equal(stored.logits(range(40)), rounded.logits(range(40)))


def test_a_flat_config_with_rotary_dim_alone(tmp_path):
    folder = tiny.copy("m3-mxfp8", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    flat = config["text_config"] | {
        "model_type": "minimax_m3",
        "quantization_config": config["quantization_config"],
    }
    del flat["partial_rotary_factor"]
    (folder / "config.json").write_text(json.dumps(flat))
    lm = moejax.load(folder, dtype="float32", cache_bytes=2**22, **EXACT)
    assert worst(lm, tiny.expected("m3-mxfp8")) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["text_config"].update(attention_output_gate=True), "attention_output_gate"),
        (lambda c: c["text_config"].update(moe_layer_freq=[0, 1]), "must list 3 layers"),
        (
            lambda c: c["text_config"]["sparse_attention_config"].update(sparse_score_type="lse"),
            "lse",
        ),
        (lambda c: c["quantization_config"].update(moe_quant_algo="INT2"), "INT2"),
        (lambda c: c.pop("quantization_config"), "is float8_e4m3fn, not bfloat16"),
    ],
)
def test_variants_are_refused(tmp_path, change, message):
    path = tiny.copy("m3-mxfp8", tmp_path) / "config.json"
    change(config := json.loads(path.read_text()))
    path.write_text(json.dumps(config))
    with refused(message):
        moejax.load(path.parent)


def test_a_dropped_scale_is_named(tmp_path):
    path = tiny.copy("m3-mxfp8", tmp_path) / "model.safetensors"
    path.write_bytes(
        path.read_bytes().replace(f"{Q_PROJ}_scale_inv".encode(), f"{Q_PROJ}_scale_old".encode())
    )
    with refused(f"{Q_PROJ}_scale_inv is missing"):
        moejax.load(path.parent)


def test_bad_options():
    with refused("already mxfp8"):
        tiny.load("m3-mxfp8", quantize="fp8-block")
    with refused("top_blocks, unless it is 'all', must be"):
        tiny.load("m3", top_blocks=0)
    with refused("top_blocks needs sparse attention"):
        tiny.load("qwen3", top_blocks=4)
    with refused("images and other media are not supported"):
        tiny.load("m3").generate([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}])
