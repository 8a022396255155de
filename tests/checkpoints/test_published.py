"""A tiny checkpoint of each family and quantization convention, against transformers."""

import json

import jax
import numpy as np
import pytest

import moejax
from moejax.text import prompts
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels import QuantizedArray, dequantize, testing
from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.quantization.formats import format_of, fp8_inputs
from moejax_models import context, sizes
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.layers import moe
from moejax_models.weights.precision import Precision, matches
from moejax_models.weights.specs import named_weights, size_in_bytes
from tests.support import tiny
from tests.support.errors import refused

FORMATS = {  # Each checkpoint's quantized formats, and how it says to round their activations.
    "deepseek-v2-lite": set(),
    "deepseek-v2": set(),
    "deepseek-v3": {"fp8-block dynamic"},
    "kimi-int4": {"int4"},
    "mistral": {"fp8-block dynamic"},
    "mistral-qscale": {"fp8-tensor static"},
    "gpt-oss": set(),
    "gpt-oss-mxfp4": {"mxfp4"},
    "mixtral": set(),
    "ct-fp8": {"fp8-tensor static"},
    "ct-fp8-dynamic": {"fp8-channel dynamic"},
    "ct-mxfp8": {"mxfp8 dynamic"},
    "ct-mxfp4": {"mxfp4"},
    "ct-nvfp4": {"nvfp4"},
    "hf-fp8-static": {"fp8-tensor static"},
    "hf-fp8-ue8m0": {"fp8-block power-of-two"},
    "modelopt-fp8-block": {"fp8-block dynamic"},
    "modelopt-fp8-channel": {"fp8-channel dynamic"},
    "modelopt-nvfp4": {"nvfp4"},
    "modelopt-mixed": {"nvfp4", "mxfp8 dynamic", "fp8-tensor static"},
}


def load(name, **options):
    return tiny.load(f"published/{name}", **options)


def worst(lm, name):
    want = tiny.expected(f"published/{name}")
    logits = lm.logits(np.concatenate([want["prompt"], want["greedy"]]))[::4]
    return max(testing.error(*pair) for pair in zip(logits, want["logits"], strict=True))


def scheme(weight):
    if not fp8_inputs([weight], "auto")[0]:
        return weight.format
    rule = "power-of-two" if weight.power_of_two else "dynamic"
    return f"{weight.format} {rule if weight.input_scale is None else 'static'}"


def schemes(lm):
    return {scheme(w) for w in sizes.matrices(lm.model) if isinstance(w, QuantizedArray)}


def test_every_fixture_is_listed():
    assert {path.name for path in (tiny.FIXTURES / "published").iterdir()} == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_logits_and_greedy_tokens(name):
    lm, want = load(name, activations="unquantized"), tiny.expected(f"published/{name}")
    assert schemes(lm) == FORMATS[name]
    assert worst(lm, name) < 1e-4
    out = lm.generate(want["prompt"], max_new_tokens=len(want["greedy"]), ignore_eos=True)
    assert out.token_ids == want["greedy"].tolist()


@pytest.mark.parametrize(
    "name", ["deepseek-v3", "kimi-int4", "gpt-oss-mxfp4", "modelopt-nvfp4", "modelopt-mixed"]
)
def test_the_config_alone_gives_the_size(name):
    checkpoint = open_checkpoint(tiny.FIXTURES / "published" / name, None)
    precision = Precision("float32")
    model = Decoder(
        checkpoint.config,
        lambda s: precision.abstract(s, checkpoint.declared_weight(s)),
        KernelOptions(),
    )
    assert size_in_bytes(model) == size_in_bytes(load(name, activations="unquantized").model)


@pytest.mark.parametrize("name", ["mistral", "gpt-oss"])
@pytest.mark.slow
@pytest.mark.exhaustive(keep=["mistral"])
def test_chunks_batches_bfloat16_and_an_fp8_cache(name, monkeypatch):
    lm, want = load(name, activations="unquantized"), tiny.expected(f"published/{name}")
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 32)
    _, out = lm.generate([[1, 2, 3], want["prompt"]], max_new_tokens=12, ignore_eos=True)
    assert out.token_ids == want["greedy"].tolist()
    narrow = load(name, dtype="bfloat16", kv_cache="fp8", activations="unquantized")
    assert (
        1e-3
        < np.median(list(map(testing.error, narrow.logits(want["prompt"])[::4], want["logits"])))
        < 0.2
    )


MISTRAL_FP8 = {"qformat_weight": "fp8_e4m3"}
MISTRAL_BLOCKS = {
    "qscheme_act": "BLOCK",
    "qscheme_weight": "BLOCK",
    "block_size_out": 128,
    "block_size_in": 128,
}
WEIGHT_ONLY = {
    "targets": ["re:.*"],
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
}


@pytest.mark.parametrize(
    ("name", "config", "renamed", "want"),
    [
        (
            "mistral-qscale",
            {"quantization": MISTRAL_FP8 | {"qscheme_act": "NO_SCALES"}},
            {"qscale_act": None},
            "fp8-tensor dynamic",
        ),
        (
            "mistral",
            {"quantization": MISTRAL_FP8 | MISTRAL_BLOCKS, "quantization_config": None},
            {"weight_scale": "qscale_weight"},
            "fp8-block dynamic",
        ),
        (
            "hf-fp8-static",
            {},
            {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"},
            "fp8-tensor static",
        ),
        (
            "ct-fp8-dynamic",
            {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": {"g": WEIGHT_ONLY},
                }
            },
            {},
            "fp8-channel",
        ),
    ],
)
def test_other_spellings_of_the_same_weights(tmp_path, name, config, renamed, want):
    def rename(tensors):
        for old in list(tensors):
            module, _, last = old.rpartition(".")
            tensor = tensors.pop(old)
            if new := renamed.get(last, last):
                tensors[f"{module}.{new}"] = tensor

    folder = tiny.copy(f"published/{name}", tmp_path)
    tiny.edit_json(folder / ("params.json" if "mistral" in name else "config.json"), **config)
    tiny.edit_tensors(next(folder.glob("*.safetensors")), rename)
    got, original = moejax.load(folder, dtype="float32"), load(name, activations="unquantized")
    assert schemes(got) == {want}
    for a, b in zip(sizes.matrices(got.model), sizes.matrices(original.model), strict=True):
        np.testing.assert_array_equal(as_dense(a), as_dense(b))


def test_each_expert_keeps_its_input_scale():
    stored = tiny.read_tensors(tiny.FIXTURES / "published/mistral-qscale/consolidated.safetensors")
    weights = named_weights(load("mistral-qscale", activations="unquantized").model)
    want = [stored[f"layers.1.experts.{i}.w3.qscale_act"].item() for i in range(6)]
    assert weights["layers.1.moe.experts.up"].input_scale.ravel().tolist() == want


@pytest.mark.parametrize("name", ["deepseek-v3", "ct-fp8", "ct-fp8-dynamic", "ct-mxfp8"])
def test_default_activations_are_rounded_as_compressed_tensors_does(name):
    want = tiny.expected(f"published/{name}")
    logits = load(name).logits(want["prompt"][:3])
    assert testing.error(logits, want["fp8_activation_logits"]) < 1e-4
    assert testing.error(logits[0], want["logits"][0]) > 1e-3


def test_four_bit_weights_take_unquantized_activations_by_default():
    assert (
        worst(load("ct-nvfp4"), "ct-nvfp4")
        < 1e-4
        < worst(load("ct-nvfp4", activations="fp8"), "ct-nvfp4")
    )


def test_the_selection_bias_stays_float32():
    weights = named_weights(load("deepseek-v3", dtype="bfloat16").model)
    stored = tiny.read_tensors(tiny.FIXTURES / "published/deepseek-v3/model.safetensors")
    want = stored["model.layers.1.mlp.gate.e_score_correction_bias"]
    np.testing.assert_array_equal(weights["layers.1.moe.selection_bias"], want, strict=True)


def test_the_routed_scale_applies_once_and_not_to_the_shared_expert(monkeypatch):
    def ones(x, ids, weights, *matrices, **options):
        return weights.sum(1, keepdims=True)

    monkeypatch.setattr(moe, "experts", ones)
    monkeypatch.setattr(moe.Mlp, "__call__", lambda *args: 1)
    layer = load("deepseek-v3", activations="unquantized").model.layers[1].moe
    terms = layer(jax.numpy.ones((1, 144)), context.Step(None, np.zeros(1), np.zeros(1)))
    assert sum(terms).item() == pytest.approx(3.5)


@pytest.mark.parametrize("name", ["mistral-qscale", "kimi-int4"])
def test_tokenizers_give_their_makers_ids(name):
    folder = tiny.FIXTURES / "published" / name
    tokenizer = open_checkpoint(folder, None).tokenizer(trust_remote_code=False)
    for prompt, want in json.loads((folder / "expected_ids.json").read_text()):
        assert prompts.encode(prompt, tokenizer, 1000, "the prompt") == want
        if isinstance(prompt, str):
            assert tokenizer.decode(want).removeprefix("<s>") == prompt


def test_mistral_takes_text_and_chats():
    lm = load("mistral-qscale", activations="unquantized")
    assert lm.tokenizer.eos_token_id == 2
    out = lm.generate([{"role": "user", "content": "Hi"}], max_new_tokens=3, ignore_eos=True)
    assert out.text == lm.tokenizer.decode(out.token_ids)
    with refused("only plain alternating turns"):
        lm.encode([{"role": "tool", "content": "4"}])


@pytest.mark.slow
def test_a_real_tekken_vocabulary(tmp_path):
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    from tests.fixtures.regenerate_tokenizers import TEXTS
    from tests.support.granite import TEXT

    real = MistralTokenizer._data_path() / "tekken_240911.json"
    folder = tiny.copy("published/mistral", tmp_path)
    (folder / "tekken.json").write_bytes(real.read_bytes())
    text = TEXT + "".join(TEXTS)
    ours = open_checkpoint(folder, None).tokenizer(trust_remote_code=False)
    assert ours.encode(text) == Tekkenizer.from_file(real).encode(text, bos=True, eos=False)


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4"])
def test_quantize_covers_the_matrices_that_are_not_excluded(format):
    plain = named_weights(load("gpt-oss", activations="unquantized").model)
    held = named_weights(
        load(
            "gpt-oss", quantize=format, fold_scales=False, exclude=("layers.0.attention", "*.down")
        ).model
    )
    quantized = {name for name, weight in held.items() if format_of(weight) == format}
    experts = {f"layers.{i}.moe.experts.{x}" for i in (0, 1) for x in ("gate", "up")}
    assert quantized == experts | {f"layers.1.attention.{x}" for x in "qkvo"}
    for name, weight in held.items():
        if name in quantized:
            assert (
                0.01
                < testing.error(dequantize(weight), plain[name])
                < (0.15 if "4" in format else 0.04)
            )
        else:
            np.testing.assert_array_equal(weight, plain[name], strict=True)


def test_exclude_dequantizes_what_the_checkpoint_quantized():
    lm = load("modelopt-mixed", exclude=("experts.up", "attention.o"), activations="unquantized")
    formats = {
        name.removeprefix("layers.0."): format_of(w) for name, w in named_weights(lm.model).items()
    }
    assert (formats["moe.experts.up"], formats["attention.o"]) == ("float32", "float32")
    assert (formats["moe.experts.gate"], formats["attention.q"]) == ("nvfp4", "mxfp8")
    assert worst(lm, "modelopt-mixed") < 1e-4


def test_patterns_match_whole_parts_of_a_name():
    assert matches("mlp.gate", "model.layers.0.mlp.gate")
    assert not matches("mlp.gate", "model.layers.0.mlp.gate_proj")
    assert not matches("layers.1", "layers.10.attention.q")
    assert matches("layers.1*.q", "layers.10.attention.q")
    with refused("exclude pattern 'self_attn' matches nothing; .* layers.0.attention.q"):
        load("mixtral", quantize="mxfp8", exclude=("attention", "self_attn"))
    with refused("already nvfp4; it cannot become mxfp4"):
        load("ct-nvfp4", quantize="mxfp4")
