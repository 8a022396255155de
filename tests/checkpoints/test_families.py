"""The families of MoE papers and their dense baselines, and the layouts that trainers save."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import moejax
from moejax.cli import app
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels import testing
from moejax_kernels.gemm.xla import as_dense
from moejax_models import presets, sizes
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from moejax_models.weights.specs import named_weights
from tests.support import small, tiny
from tests.support.errors import refused

NAMES = "llama qwen3 olmoe qwen2_moe glm4_moe glm4_moe_lite minimax_m2 mistral4".split()  # noqa: SIM905
NAMES += ["qwen3_next", "qwen3_5_moe"]
OPTIONS = {"dtype": "float32", "cache_bytes": 2**22}


def assert_matches(lm, name, generates=True):
    want = tiny.expected(name)
    logits = lm.logits(np.concatenate([want["prompt"], want["greedy"]]))[::4]
    assert max(testing.error(*pair) for pair in zip(logits, want["logits"], strict=True)) < 1e-4
    if generates:
        out = lm.generate(want["prompt"], max_new_tokens=len(want["greedy"]), ignore_eos=True)
        assert out.token_ids == want["greedy"].tolist()


def assert_same_weights(got, want):
    got, want = named_weights(got.model), named_weights(want.model)
    assert got.keys() == want.keys()
    for name, weight in got.items():
        np.testing.assert_array_equal(as_dense(weight), as_dense(want[name]), name)


@pytest.mark.parametrize("name", NAMES)
def test_logits(name):
    assert_matches(tiny.load(f"families/{name}"), f"families/{name}", generates=False)


@pytest.mark.slow
@small.eight_devices
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.exhaustive(keep=["olmoe", "qwen3_5_moe"])
def test_greedy_tokens_on_one_device_and_from_a_save_on_a_mesh(name, tmp_path):
    """On four devices, the six heads need padding. On six, three hold each KV head."""
    lm = tiny.load(f"families/{name}")
    assert_matches(lm, f"families/{name}")
    lm.save(tmp_path)
    on_six = name in ("olmoe", "qwen3_next")
    mesh = moejax.Parallel(tensor=6) if on_six else moejax.Parallel(tensor=2, expert=2)
    assert_matches(moejax.load(tmp_path, parallel=mesh, **OPTIONS), f"families/{name}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("granite", "qwen3-mixed", "m3"),
        *(f"published/{name}" for name in ("mixtral", "deepseek-v2", "gpt-oss")),
        *(f"families/{name}" for name in NAMES[2:]),
    ],
)
def test_a_checkpoint_with_the_names_that_transformers_has_in_memory(name, tmp_path):
    from tests.fixtures.regenerate_families import model_class
    from tests.support import oracle

    model = oracle.load(tiny.FIXTURES / name, model_class(name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in key for key in tiny.read_tensors(tmp_path / "model.safetensors"))
    assert_same_weights(moejax.load(tmp_path, **OPTIONS), tiny.load(name))


@pytest.mark.parametrize("scales", [1, 2])
def test_fused_experts_in_fp8(tmp_path, rng, scales):
    """Gate and up have one scale together, or one each, as in transformers' FP8 experts."""
    folder, numbers = tiny.copy("families/mistral4", tmp_path), {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            count = scales if "gate_up" in name else 1
            scale = rng.uniform(0.5, 2, (6, count, 1)).astype(np.float32)
            values = tensors[name].astype(jnp.float8_e4m3fn)
            tensors |= {name: values, f"{name}_scale_inv": scale}
            tensors[f"{name}_activation_scale"] = np.arange(1, 7, dtype=np.float32)
            rows = scale.repeat(values.shape[1] // count, 1)
            numbers[name.rpartition(".")[2]] = values.astype(np.float32) * rows

    tiny.edit_tensors(folder / "model.safetensors", quantize)
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    tiny.edit_json(folder / "config.json", quantization_config=config)
    gate, up, down = moejax.load(folder, **OPTIONS).model.layers[1].moe.experts.matrices
    np.testing.assert_allclose(
        np.hstack([as_dense(gate), as_dense(up)]), numbers["gate_up_proj"], 1e-2
    )
    np.testing.assert_allclose(as_dense(down), numbers["down_proj"], 1e-2)
    assert up.input_scale.ravel().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("olmoe-1b-7b", "Olmoe", {"intermediate_size": 1024}),
        ("qwen1.5-moe-a2.7b", "Qwen2Moe", {}),
        ("glm-4.5-air", "Glm4Moe", {"head_dim": 128, "attention_bias": True}),
        ("glm-4.7-flash", "Glm4MoeLite", {}),
        ("minimax-m2", "MiniMaxM2", {}),
        ("mistral-small-4", "Mistral4", {}),
        ("qwen3-next-80b-a3b", "Qwen3Next", {}),
        ("qwen3.5-35b-a3b", "Qwen3_5MoeText", {}),
    ],
)
def test_a_preset_has_as_many_parameters_as_transformers_model(name, kind, settings):
    """transformers' default configs are these published models', but for the `settings`."""
    import torch
    import transformers

    config = getattr(transformers, f"{kind}Config")(**settings)
    with torch.device("meta"):
        theirs = getattr(transformers, kind.removesuffix("Text") + "ForCausalLM")(config)
    model = Decoder(presets.preset(name), Precision().abstract, KernelOptions())
    assert sizes.parameters(model) == sum(one.numel() for one in theirs.state_dict().values())


@pytest.mark.slow
def test_a_model_with_no_experts_works_in_every_tool():
    lm, folder = tiny.load("families/qwen3"), tiny.FIXTURES / "families/qwen3"
    assert (
        moejax.diverge(lm, tiny.load("families/qwen3", "bfloat16"), [1, 2, 3]).verdict == "rounding"
    )
    assert "an MLP of width 20" in CliRunner().invoke(app, ["info", str(folder)]).stdout
    assert not any(".moe." in name for name in lm.points())
    with refused("needs an expert layer"):
        lm.logits([1], intervention=moejax.Intervention(top_k=1))


def test_a_tensor_of_any_dtype_in_a_skipped_part_blocks_no_load(tmp_path):
    folder = tiny.copy("families/mistral4", tmp_path)
    tensors = tiny.read_tensors(folder / "model.safetensors")
    save_file(
        tensors | {"vision_tower.packed": np.ones(2, np.uint32)}, folder / "model.safetensors"
    )
    assert_same_weights(moejax.load(folder, **OPTIONS), tiny.load("families/mistral4"))


def test_kimis_tokenizer_under_deepseeks_model_type(tmp_path):
    folder = tiny.copy("published/kimi-int4", tmp_path)
    want = open_checkpoint(folder, None).tokenizer(False).encode("It's 12345 小")
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "deepseek_v3"}))
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer")
    assert open_checkpoint(folder, None).tokenizer(False).encode("It's 12345 小") == want


def test_mistrals_config_may_name_a_method_and_use_vllms_names(tmp_path):
    folder = tiny.copy("published/mistral", tmp_path)
    config = json.loads((folder / "params.json").read_text())["quantization_config"]
    config["ignore"] = ["re:.*kv_a_proj_with_mqa$", "re:.*q_a_proj$", "re:.*gate$", "lm_head"]
    tiny.edit_json(folder / "params.json", quantization_config=None, quantization=config)
    lm, checkpoint = moejax.load(folder, **OPTIONS), open_checkpoint(folder, None)
    matrices = [spec for spec in lm.loaded.plan.target.specs if spec.role == "matrix"]
    plain = {spec.name for spec in matrices if checkpoint.declared_weight(spec) is None}
    assert plain == {f"layers.{n}.attention.{x}_down" for n in (0, 1) for x in ("q", "kv")}
    assert_same_weights(lm, tiny.load("published/mistral", activations="unquantized"))
