"""Tiny DeepSeek-V3.2 and GLM-5 checkpoints against transformers, at seven times the budget."""

import json

import numpy as np
import pytest

import moejax
from moejax_checkpoints.huggingface import families
from moejax_kernels import testing
from moejax_models import presets
from tests.checkpoints.test_families import OPTIONS
from tests.support import small, tiny
from tests.support.errors import refused

DEEPSEEK, GLM = NAMES = "token-sparse/deepseek_v32", "token-sparse/glm_moe_dsa"


def whole(want):
    return np.concatenate([want["prompt"], want["greedy"]])


def worst(lm, want):
    return max(map(testing.error, lm.logits(whole(want)), want["logits"]))


def config_of(name, **changes):
    return json.loads((tiny.FIXTURES / name / "config.json").read_text()) | changes


@pytest.mark.parametrize("name", NAMES)
def test_prefill(name):
    assert worst(tiny.load(name), tiny.expected(name)) < 1e-4


@pytest.mark.parametrize("name", [pytest.param(DEEPSEEK, marks=pytest.mark.slow), GLM])
def test_chunks_and_decode_in_a_batch_with_reused_slots(name, monkeypatch):
    """Five requests pass through two slots, so later ones get slots and pages that were used."""
    lm, want = tiny.load(name, max_batch=2), tiny.expected(name)
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 16)
    prompt, greedy = want["prompt"], want["greedy"].tolist()
    prompts = [prompt[::-1], prompt[:60] // 2, prompt, [1, 2, 3], whole(want)[:-4]]
    options = {"max_new_tokens": 12, "ignore_eos": True, "record": moejax.Record(values="logits")}
    outs = lm.generate(prompts, **options)
    assert (outs[2].token_ids, outs[4].token_ids[:4]) == (greedy, greedy[-4:])
    (alone,) = lm.generate([prompt], **options)
    for out in (outs[2], outs[4], alone):
        assert max(map(testing.error, out.trace.values["logits"], want["logits"])) < 1e-4
    assert alone.token_ids == greedy


@pytest.mark.parametrize(
    ("name", "top_blocks", "key"),
    [
        (DEEPSEEK, "all", "dense_logits"),
        pytest.param(GLM, "all", "dense_logits", marks=pytest.mark.slow),
        pytest.param(GLM, 9, "other_logits", marks=pytest.mark.slow),
    ],
)
def test_another_number_of_tokens_is_another_model(name, top_blocks, key):
    lm, want = tiny.load(name, top_blocks=top_blocks), tiny.expected(name)
    assert worst(lm, want) > 0.1
    assert testing.error(lm.logits(whole(want))[-8:], want[key]) < 1e-4


@pytest.mark.slow
@small.eight_devices
def test_a_save_on_a_mesh(tmp_path):
    tiny.load(GLM).save(tmp_path)
    lm = moejax.load(tmp_path, parallel=moejax.Parallel(tensor=2, expert=2), **OPTIONS)
    want, record = tiny.expected(GLM), moejax.Record(blocks=True, values="logits")
    assert lm.model.config == tiny.load(GLM).model.config
    out = lm.generate(want["prompt"], max_new_tokens=12, ignore_eos=True, record=record)
    assert out.token_ids == want["greedy"].tolist()
    assert max(map(testing.error, out.trace.values["logits"], want["logits"])) < 1e-4
    assert set(out.trace.blocks[2][-1, 0]) == set(want["chosen_2"][-2])


@pytest.mark.slow
def test_an_fp8_cache_rounds_the_latents_and_keys_but_not_the_index_keys():
    import torch

    from tests.support import oracle

    def rounding(expand):
        return lambda *cached: expand(*(a.to(torch.float8_e4m3fn).float() for a in cached))

    theirs, want = oracle.load(tiny.FIXTURES / DEEPSEEK), tiny.expected(DEEPSEEK)
    for layer in theirs.model.layers:
        layer.self_attn.expand_kv = rounding(layer.self_attn.expand_kv)
    with torch.no_grad():
        rounded = theirs(torch.tensor(whole(want))[None]).logits[0].numpy()
    assert testing.error(rounded, want["logits"]) > 0.01
    assert worst(tiny.load(DEEPSEEK, kv_cache="fp8"), want | {"logits": rounded}) < 1e-4


def test_a_layer_with_no_indexer_caches_no_index_keys_and_cannot_come_first():
    cache = tiny.load(GLM).model.empty_cache(1)
    assert [layer.index_keys is not None for layer in cache] == [True, False, True, False, False]
    with refused("start the model at a layer with an indexer"):
        moejax.random(config_of(GLM), first_layer=1, **OPTIONS)


@pytest.mark.parametrize(
    ("spelling", "kinds"),
    [
        ({"index_topk_pattern": "FSSFS"}, "FSSFS"),
        ({"index_topk_freq": 2}, "FFSFS"),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, "FSSFS"),
        ({}, "FFFFF"),
    ],
)
def test_the_other_ways_to_say_which_layers_have_an_indexer(spelling, kinds):
    config = families.translate(config_of(GLM, indexer_types=None, **spelling))
    assert [layer.attention.has_indexer for layer in config.layers] == [k == "F" for k in kinds]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (GLM, {"indexer_types": ["shared"] + ["full"] * 4}, "no selection to reuse"),
        (GLM, {"indexer_types": ["full"]}, "must say of 5 layers"),
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        (DEEPSEEK, {"indexer_types": ["full", "shared"]}, "only glm_moe_dsa"),
        (DEEPSEEK, {"q_lora_rank": None}, "q_lora_rank is missing"),
        (DEEPSEEK, {"index_head_dim": 8}, "no room for RoPE's 16 channels"),
        (DEEPSEEK, {"index_topk": 0}, "index_topk is 0"),
        (DEEPSEEK, {"layer_types": ["full_attention"] * 2}, "layer_types"),
    ],
)
def test_variants_are_refused(name, changes, message):
    with refused(message):
        families.translate(config_of(name, **changes))


@pytest.mark.slow
def test_glm_5s_preset_is_transformers_default_config():
    import transformers

    config = transformers.GlmMoeDsaConfig(rope_parameters={"rope_theta": 1e6})
    assert families.translate(config.to_dict()) == presets.preset("glm-5")
