"""Qwen3-Next and Qwen3.5, whose recurrent layers keep a state for each slot.

`test_families.py` and `test_export.py` compare their prefill, saves and exports with transformers.
"""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from typer.testing import CliRunner

import moejax
from moejax.cli import app
from moejax.engine import scheduler
from moejax.engine.request import GenerationRequest
from moejax.loading import memory_plan
from moejax.loading.options import LoadOptions
from moejax_checkpoints.huggingface import families
from moejax_kernels import testing
from moejax_models import presets, sizes
from moejax_models.config import with_layers
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from moejax_models.weights.specs import size_in_bytes
from tests.checkpoints.test_export import assert_same_model
from tests.checkpoints.test_families import OPTIONS, assert_same_weights
from tests.support import small, tiny
from tests.support.errors import refused

NEXT, QWEN3_5 = "families/qwen3_next", "families/qwen3_5_moe"
BOTH = [pytest.param(NEXT, marks=pytest.mark.slow), QWEN3_5]


def config_of(name, **changes):
    values = json.loads((tiny.FIXTURES / name / "config.json").read_text())
    return values.get("text_config", values) | changes


def in_chunks(name, monkeypatch):
    """The model with two slots and three pages, whose prefill chunks end inside a kernel's."""
    limits = tiny.load(name).loaded.plan.limits
    lm = tiny.load(name, cache_bytes=3 * limits.page_bytes + 2 * limits.slot_bytes, max_batch=2)
    monkeypatch.setattr(lm.loaded.engine.runner, "min_chunk", 128)
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 75)
    return lm


def sequence_and_logprobs(name):
    """transformers' greedy sequence, and its log-probabilities at every fourth position."""
    want = tiny.expected(name)
    return [*want["prompt"].tolist(), *want["greedy"].tolist()], log_softmax(want["logits"], 1)


@pytest.mark.parametrize("name", BOTH)
def test_chunked_prefill_in_reused_slots(name, monkeypatch):
    lm, (tokens, _) = in_chunks(name, monkeypatch), sequence_and_logprobs(name)
    for logits in lm.logits([tokens[:2], tokens, tokens[:77], tokens[:1], tokens]):
        want = tiny.expected(name)["logits"][: -(-len(logits) // 4)]
        np.testing.assert_allclose(logits[::4], want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BOTH)
def test_decode_beside_idle_slots_and_after_preemption(name, monkeypatch):
    """The prompts share a page's worth of tokens, which must not come from the prefix cache."""
    lm, (tokens, logprobs) = in_chunks(name, monkeypatch), sequence_and_logprobs(name)
    monkeypatch.setattr(lm.loaded.engine.runner, "long_decode", 4)
    resumed, segments = [], GenerationRequest.segments

    def noting(request):
        resumed.append(len(request.token_ids))
        return segments(request)

    monkeypatch.setattr(GenerationRequest, "segments", noting)
    prompts = [tokens[:120], tokens[:119], tokens[:140], tokens[:3], tokens[:142], tokens[:141]]
    outs = lm.generate(prompts, max_new_tokens=10, ignore_eos=True, top_logprobs=1)
    assert any(resumed)
    for prompt, out in zip(prompts, outs, strict=True):
        # Where the prompt is a start of transformers' own, so are the new tokens.
        if len(prompt) >= 140:
            assert out.token_ids == tokens[len(prompt) :][:10]
            for place in range(-(len(prompt) - 1) % 4, 10, 4):
                want = logprobs[(len(prompt) - 1 + place) // 4].max()
                assert out.logprobs[place] == pytest.approx(want, abs=1e-4)
        whole = log_softmax(lm.logits(prompt + out.token_ids[:-1])[-10:], 1)
        assert out.token_ids == whole.argmax(1).tolist()
        np.testing.assert_allclose(out.logprobs, whole.max(1), atol=1e-4)


def test_each_continuation_starts_from_the_state_after_its_context(rng, monkeypatch):
    lm, (tokens, _) = in_chunks(QWEN3_5, monkeypatch), sequence_and_logprobs(QWEN3_5)
    endings = [rng.integers(40, size=size).tolist() for size in (5, 1, 90, 2, 7)]
    pairs = [(context, ending) for context in (tokens[:130], tokens[9:20]) for ending in endings]
    spans, next_span = [], scheduler.RunningSequence.next_span
    monkeypatch.setattr(
        scheduler.RunningSequence, "next_span", lambda *a: spans.append(next_span(*a)) or spans[-1]
    )
    scores = lm.score(*map(list, zip(*pairs, strict=True)))
    assert sum(len(span.tokens) for span in spans if not span.segment) == 130 + 11
    at_once = tiny.load(QWEN3_5).score(*map(list, zip(*pairs, strict=True)))  # It has more slots.
    np.testing.assert_allclose(at_once, scores, 1e-5)
    for (context, ending), score in zip(pairs, scores, strict=True):
        rows = log_softmax(lm.logits(context + ending[:-1])[-len(ending) :], 1)
        assert score == pytest.approx(rows[range(len(ending)), ending].sum(), rel=1e-5)


@pytest.mark.slow
@small.eight_devices
def test_points_edits_and_scores_on_a_mesh():
    """Four devices hold the six heads in threes, so the last two hold only padding."""
    mesh = moejax.Parallel(tensor=2, expert=2)
    one, many = tiny.load(QWEN3_5), tiny.load(QWEN3_5, parallel=mesh)
    record, prompt = moejax.Record(values="layers.0.attention.*"), list(range(3, 19))
    halved = moejax.Intervention(edit={"layers.0.attention.beta": lambda x, token: x / 2})
    want, got = (lm.trace(prompt, record, intervention=halved).values for lm in (one, many))
    assert len(want) == 7
    for name, value in want.items():
        assert testing.error(got[name], value) < 1e-5, name
    pairs = [[1, 2, 3]] * 2 + [[4, 5]] * 2, [[6, 7], [8, 9, 10]] * 2
    np.testing.assert_allclose(many.score(*pairs), one.score(*pairs), 1e-5)


def test_one_name_is_recorded_in_layers_of_both_kinds():
    lm, prompt, record = tiny.load(QWEN3_5), [5, 6, 7], moejax.Record(values="*.attention.heads")
    trace = lm.generate(prompt, max_new_tokens=3, ignore_eos=True, record=record).trace
    assert [value.shape for value in trace.values.values()] == [(5, 6, 7), (5, 6, 12), (5, 6, 7)]
    outputs = lm.trace(trace.token_ids, moejax.Record(values="*.attention.output")).values
    for number, layer in enumerate(lm.model.layers):
        heads = trace.values[f"layers.{number}.attention.heads"].reshape(5, -1)
        want = outputs[f"layers.{number}.attention.output"]
        assert testing.error(heads @ layer.attention.o.weight[...].T, want) < 1e-5


def test_the_points_are_the_delta_rules_inputs():
    """A head whose memory is wiped at a token gives, before its norm, only that token's value."""
    lm, name = tiny.load(QWEN3_5), "layers.0.attention."
    wipe = moejax.Intervention(edit={name + "log_decay": lambda x, token: x - np.inf})
    values = lm.trace([5, 6, 7, 8], moejax.Record(values=name + "*"), intervention=wipe).values
    q, k, v, beta, heads = (values[name + point] for point in ("q", "k", "v", "beta", "heads"))
    assert (q.shape, v.shape, beta.shape) == ((4, 2, 10), (4, 6, 7), (4, 6))
    cosines = (q * k).sum(2) / np.linalg.norm(q, axis=2) / np.linalg.norm(k, axis=2)
    read = (cosines.repeat(3, 1) * beta)[..., None] * v * 10**-0.5
    layer = lm.model.layers[0]
    x = layer.attention_norm(lm.model.embed(np.array([5, 6, 7, 8])))
    gate = jax.nn.silu(layer.attention.output_gate(x)).reshape(4, 6, 7)
    assert testing.error(heads, layer.attention.output_norm(read) * gate) < 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gradients_match_transformers(rng):
    import torch

    from tests.support import oracle

    theirs, model = oracle.load(tiny.FIXTURES / NEXT), tiny.load(NEXT).model
    tokens, lengths = rng.integers(40, size=(2, 70)), (70, 9)
    for row, length in zip(torch.tensor(tokens), lengths, strict=True):
        (theirs(row[None, :length], labels=row[None, :length]).loss * (length - 1) / 77).backward()
    mask = np.arange(70) < np.array(lengths)[:, None]
    got = jax.jit(jax.grad(lambda model: model.loss(tokens, mask)))(model)
    ours, net = got.layers[0].attention, theirs.model.layers[0].linear_attn
    filters = np.vstack([conv[...] for conv in (ours.q_conv, ours.k_conv, ours.v_conv)])
    pairs = [
        (got.embedding.weight[...], theirs.model.embed_tokens.weight.grad),
        (filters, net.conv1d.weight.grad[:, 0]),
        (ours.log_rate[...], net.A_log.grad),
        (ours.time_step_bias[...], net.dt_bias.grad),
        (ours.beta.weight[...], net.in_proj_ba.weight.grad.view(2, 6, 48)[:, :3].flatten(0, 1)),
        (ours.output_norm.weight[...], net.norm.weight.grad),
    ]
    for mine, want in pairs:
        assert testing.error(mine, want.numpy()) < 1e-4


@pytest.mark.parametrize("root", ["model.", "model.language_model."])
def test_qwen3_5_without_its_vision_tower(tmp_path, root):
    def text_only(tensors):
        named = {k.replace("model.language_model.", root): v for k, v in tensors.items()}
        tensors.clear()
        tensors |= {k: v for k, v in named.items() if "visual" not in k}
        tensors["mtp.fc.weight"] = named["lm_head.weight"]

    folder = tiny.copy(QWEN3_5, tmp_path)
    tiny.edit_tensors(folder / "model.safetensors", text_only)
    config = config_of(QWEN3_5, architectures=["Qwen3_5MoeForCausalLM"])
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_weights(moejax.load(folder, **OPTIONS), tiny.load(QWEN3_5))


@pytest.mark.slow
@pytest.mark.parametrize("name", [NEXT, QWEN3_5])
def test_block_fp8_scales_follow_their_rows_into_a_packed_tensor(name, tmp_path):
    """The export is dequantized here as one matrix, as transformers and vLLM do."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
    config = config_of(name, **sizes, num_hidden_layers=2, architectures=None)
    config["layer_types"] = config["layer_types"][:2]
    lm = moejax.random(config, quantize="fp8-block", exclude="moe", **OPTIONS)
    lm.save(tmp_path / "fp8", format="huggingface")
    assert_same_model(moejax.load(tmp_path / "fp8", **OPTIONS), lm)
    moejax.load(tmp_path / "fp8", exclude="*", **OPTIONS).save(
        tmp_path / "f32", format="huggingface"
    )
    packed, plain = (
        tiny.read_tensors(*(tmp_path / folder).glob("*.safetensors")) for folder in ("fp8", "f32")
    )
    joined = [key for key in plain if ("in_proj_qkv" in key or "q_proj.w" in key)]
    assert len(joined) == 2
    for key in joined:
        scales = packed[key + "_scale_inv"].repeat(128, 0)
        np.testing.assert_allclose(np.float32(packed[key]) * scales, plain[key], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor"])
def test_an_export_refuses_sections_that_cannot_share_their_scales(format, tmp_path):
    with refused("in_proj_qkv.weight joins matrices that are quantized apart"):
        tiny.load(QWEN3_5, quantize=format).save(tmp_path, format="huggingface")


def test_the_state_is_in_the_memory_plan(monkeypatch):
    def plan(layers=None, **options):
        config = presets.preset("qwen3.5-35b-a3b", layers)
        model = Decoder(config, Precision(quantize="fp8-block").abstract, KernelOptions())
        monkeypatch.setattr(memory_plan, "free_bytes", lambda _: size_in_bytes(model) + 12 * 10**9)
        limits = memory_plan.plan_limits([model], LoadOptions(**options))
        cache = jax.eval_shape(lambda: model.empty_cache(limits.pages, limits.state_slots))
        assert limits.cache_bytes == size_in_bytes(cache)
        return limits, model

    monkeypatch.setattr(memory_plan.jax, "default_backend", lambda: "gpu")
    limits, model = plan()
    assert limits.slot_bytes == 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert sizes.cache_bytes_read(model, 1000) == 1000 * 10 * 2 * 2 * 256 * 2
    assert limits.max_batch == 64  # The states of 128 would take most of the room.
    assert limits.cache_bytes + limits.scratch_bytes <= 12 * 10**9
    assert plan(4, max_batch=3, cache_bytes=10**8)[0].cache_bytes <= 10**8
    assert plan(3)[0].max_context == 32768  # These layers have no pages.
    with refused("the recurrent states of max_batch 16 need"):
        plan(4, max_batch=16, cache_bytes=10**8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_num_key_heads": 4}, "linear_num_key_heads is 4, which does not divide 6"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"linear_key_head_dim": 10**6}, "above moejax's limit"),
        ({"layer_types": ["linear_attention"]}, "must list 3 of"),
        ({"layer_types": ["sliding_attention"] * 3}, "must list 3 of"),
        ({"attn_output_gate": False}, "attn_output_gate is false"),
    ],
)
def test_a_config_that_cannot_be_run(change, message):
    with refused(message):
        families.translate(config_of(NEXT, **change))


def test_a_draft_is_refused(tmp_path):
    with refused("recurrent layers cannot take back a rejected token"):
        moejax.load(tiny.FIXTURES / NEXT, draft=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3.5-35b-a3b", "Qwen3_5MoeText"), ("qwen3-next-80b-a3b", "Qwen3Next")]
)
def test_a_preset_is_transformers_default_config(name, kind):
    """But for the context and RoPE's base, which the defaults do not take from the models."""
    import transformers

    values = getattr(transformers, f"{kind}Config")().to_dict()
    values["rope_parameters"]["rope_theta"] = 1e7
    config = dataclasses.replace(families.translate(values), max_context=262144)
    assert config == presets.preset(name)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_benchmarks_count_the_state(monkeypatch):
    def rows(*arguments):
        result = CliRunner().invoke(app, ["bench", *arguments, "--json"], catch_exceptions=False)
        return list(map(json.loads, result.stdout.splitlines()))

    prefill, decode = rows("delta-net", "--batch", "2", "--prompt-tokens", "70")
    moved = 2 * (2 * (8192 + 4096) + 2 * (4 * 32 * 128 * 128 + 2 * 3 * 8192))
    assert decode["gb_s"] == pytest.approx(moved / decode["us"] / 1e3, abs=0.1)
    assert min(prefill["us"], decode["us"]) > 10  # So the work was not optimized away.

    config = with_layers(families.translate(config_of(QWEN3_5)), 1)
    monkeypatch.setitem(presets.PRESETS, "tiny", config)
    sizes_of_steps = "--batch", "2", "--context", "8", "--prompt-tokens", "8", "--new-tokens", "2"
    _, decode = rows("model", "--preset", "tiny", "--format", "bfloat16", *sizes_of_steps)
    weights = sizes.weight_bytes_read(Decoder(config, Precision().abstract, KernelOptions()), 2)
    assert decode["bytes"] - weights == 2 * 2 * (4 * 6 * 10 * 7 + 2 * 3 * (20 + 20 + 42))
