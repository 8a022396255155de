"""Named points: recording them, summing over them, and the logit lens."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax import Intervention, Record
from moejax.engine.runner import limits
from moejax.probes import functions, request_probe, windows
from moejax.probes.positions import Positions
from moejax_kernels import testing
from moejax_models.context import OPERATIONS
from tests.support import drafts, small, tiny
from tests.support.compiles import prefilled_chunks
from tests.support.errors import refused

GPU_BACKENDS = ("triton", "mosaic")
PROMPT = np.random.default_rng(0).integers(40, size=150).tolist()
EVERYTHING = Record(values="*")


def assert_same_values(got, want, rows=slice(None)):
    assert got.values.keys() == want.values.keys()
    for name, value in got.values.items():
        np.testing.assert_allclose(value, want.values[name][rows], atol=2e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3-mixed", "published/gpt-oss", "published/deepseek-v2", "m3"]
)
def test_every_point_matches_a_hook_in_transformers(name):
    import transformers

    from tests.support import hooks, oracle

    kind = [transformers.AutoModelForImageTextToText] if name == "m3" else []
    prompt = tiny.expected(name)["prompt"].tolist()
    values = tiny.load(name).trace(prompt, EVERYTHING).values
    want = hooks.hooked_values(oracle.load(tiny.FIXTURES / name, *kind), prompt)
    errors = hooks.errors_by_point(values, want)
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_a_trace_has_the_listed_shapes_and_the_lens_gives_the_logits():
    lm, want = tiny.load("granite"), tiny.expected("granite")
    trace = lm.trace(want["prompt"], Record(values="*", hidden=[2]))
    shapes = lm.points()
    assert shapes["layers.1.attention.pattern"] == (6, 2048)
    assert shapes["layers.0.moe.expert_outputs"] == (2, 144)
    shapes |= {name: (6, 150) for name in shapes if name.endswith("pattern")}
    assert {name: value.shape[1:] for name, value in trace.values.items()} == shapes
    for logits in (trace.values["logits"], lm.unembed(trace.hidden[2])):
        np.testing.assert_allclose(logits, want["logits"][:150], atol=1e-3)
    assert lm.unembed(trace.hidden[2][-1]).shape == (258,)
    assert 'values["layers.*.attention.q"]' in str(trace)
    with refused(r"floats \[..., 144\]; got shape \(3,\)"):
        lm.unembed([1, 2, 3])


@pytest.mark.parametrize("given", [-1, 3, [9, -2, 9], slice(2, 40, 3), slice(-3, 12), slice(8, -2)])
def test_what_may_be_asked_for_covers_every_length(given):
    positions = Positions(given)
    possible = positions.possible(10, 30)
    for length in range(10, 31):
        want = np.atleast_1d(np.arange(length)[given])
        np.testing.assert_array_equal(positions.of(length), want)
        assert possible[want].all()
    assert positions.possible(30, 30).sum() == len(set(want))


def test_some_positions_of_a_generation_are_those_of_a_whole_trace(monkeypatch):
    """The prompts share a page, which is computed only once, as nothing in it is recorded."""
    lm = tiny.load("granite")
    prefilled = prefilled_chunks(monkeypatch, lm)
    prompts, positions = [PROMPT[:140], PROMPT[:145]], [-1, 130, 146]
    record = Record(values="*", positions=positions)
    outs = lm.generate(prompts, max_new_tokens=10, ignore_eos=True, record=record)
    assert sum(prefilled) == 140 + 145 - 128
    for prompt, out in zip(prompts, outs, strict=True):
        whole = lm.trace(prompt + out.token_ids[:-1], Record(values="*", hidden=[2]))
        assert out.trace.positions.tolist() == [len(whole) - 1, 130, 146]
        assert out.trace.token_ids.tolist() == whole.token_ids[positions].tolist()
        assert_same_values(out.trace, whole, positions)


def test_a_trace_of_some_positions_is_replayed_at_those():
    lm = tiny.load("granite")
    other = lm.trace(PROMPT[20:40], Record(experts=True, positions=[7, 3]))
    free, pinned = lm.trace(
        PROMPT[:20], Record(experts=True), intervention=[None, Intervention(replay=other)]
    )
    want = free.experts[0].copy()
    assert (want[[7, 3]] != other.experts[0]).any()
    want[[7, 3]] = other.experts[0]
    np.testing.assert_array_equal(pinned.experts[0], want)


def test_rows_that_are_copied_while_the_next_loop_runs_all_arrive(monkeypatch):
    """The copy is slow, so that every reader must wait for it."""
    lm, real = tiny.load("granite"), windows.distribute_rows
    monkeypatch.setattr(windows, "distribute_rows", lambda *a: time.sleep(0.2) or real(*a))
    monkeypatch.setattr(lm.loaded.engine.runner, "long_decode", 4)
    prompts, record = [PROMPT[:5], PROMPT[5:14]], Record(experts=True)
    outs = lm.generate(prompts, max_new_tokens=12, ignore_eos=True, record=record)
    for prompt, out in zip(prompts, outs, strict=True):
        whole = lm.trace(prompt + out.token_ids[:-1], record)
        np.testing.assert_array_equal(out.trace.experts[1], whole.experts[1])
        np.testing.assert_allclose(out.trace.expert_weights[1], whole.expert_weights[1], atol=1e-5)


@pytest.mark.slow
def test_a_small_budget_a_draft_and_preemption_change_no_value(tmp_path, monkeypatch):
    plain, draft = tiny.load("m3"), drafts.write_eagle3(tmp_path)
    page = tiny.load("m3", draft=draft).loaded.plan.limits.page_bytes
    lm = tiny.load("m3", draft=draft, cache_bytes=3 * page, max_batch=2)
    monkeypatch.setattr(lm.loaded.engine.runner, "long_decode", 1)
    monkeypatch.setattr(limits, "_MIN_RECORDING_BYTES", 2**21)
    prompts = [PROMPT[:120], PROMPT[30:148]]
    outs = lm.generate(prompts, max_new_tokens=20, ignore_eos=True, record=EVERYTHING)
    assert lm.loaded.engine.runner.recording.rows == 32
    for prompt, out in zip(prompts, outs, strict=True):
        assert_same_values(out.trace, plain.trace(prompt + out.token_ids[:-1], EVERYTHING))


@pytest.mark.slow
@small.eight_devices
@pytest.mark.parametrize(("name", "mesh"), [("minimax-m3", (2, 2)), ("deepseek-v3", (1, 2))])
def test_a_mesh_records_and_edits_whole_values(name, mesh):
    def ramp(x, token):
        return x * jnp.linspace(0.5, 1.5, x.size).reshape(x.shape)

    whole, split = small.make(name), small.make(name, *mesh)
    names = ["attention.q", "attention.heads", "moe.expert_outputs", "moe.weights"]
    names += (
        ["attention.latent"] if "deepseek" in name else ["attention.k", "attention.block_scores"]
    )
    asked = Intervention(edit={f"layers.1.{name}": ramp for name in names} | {"logits": ramp})
    traces = [lm.trace(PROMPT[:60], EVERYTHING, intervention=asked) for lm in (split, whole)]
    assert_same_values(*traces)


@pytest.mark.slow
def test_every_backend_records_and_edits_the_same(backend):
    kernels = backend
    if jax.default_backend() != "gpu":  # The interpreters take minutes over attention at this size.
        kernels = dict.fromkeys(OPERATIONS, "xla")
        kernels |= dict.fromkeys(("routing", "experts", "norm"), backend)
    names = "layers.0.attention.k", "layers.0.moe.router_logits", "layers.0.moe.expert_outputs"
    asked = Intervention(edit=dict.fromkeys(names, lambda x, token: -x))
    got, want = (
        small.make(small.kernel_sized(), **options).trace(
            PROMPT[:12], EVERYTHING, intervention=asked
        )
        for options in ({"dtype": "bfloat16", "backend": kernels}, {"backend": "xla"})
    )
    for name, value in got.values.items():
        assert np.median(list(map(testing.error, value, want.values[name]))) < 2e-2, name


def test_accumulate_sums_what_a_trace_records(monkeypatch):
    lm, prompts = tiny.load("granite"), [PROMPT, PROMPT[:140], PROMPT[:1]]
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 64)
    monkeypatch.setattr(functions, "_ROW_BUDGET", 2**21)  # 16 of these results at a time.

    def of_token(values, token):
        x, ids = values["layers.1.input"], values["layers.0.moe.experts"]
        norms = jnp.linalg.norm(values["layers.0.moe.expert_outputs"], axis=1)
        return {
            "n": 1,
            "large": 2**30 - token.id,
            "first": token.position == 0,
            "floats": [jnp.outer(x, x), jnp.zeros(5).at[ids].add(norms)],
            "sink": values["layers.1.attention.pattern"][:, 0],
        }

    got = lm.accumulate(prompts, of_token)
    traces = [lm.trace(prompt, Record(values="*", hidden=[2])) for prompt in prompts[:2]]
    ids = [token for prompt in prompts for token in prompt]
    assert (got["n"], got["first"], got["large"]) == (291, 3, 291 * 2**30 - sum(ids))

    def joined(name, index=()):
        parts = [trace.values[name][:, *index] for trace in traces]
        return np.concatenate([*parts, parts[0][:1]])

    x, norms = (
        joined("layers.1.input"),
        np.linalg.norm(joined("layers.0.moe.expert_outputs"), axis=2),
    )
    np.testing.assert_allclose(got["floats"][0], x.T @ x, atol=1e-2)
    by_expert = np.bincount(joined("layers.0.moe.experts").ravel(), norms.ravel())
    np.testing.assert_allclose(got["floats"][1], by_expert, rtol=1e-5)
    sink = joined("layers.1.attention.pattern", (slice(None), 0)).sum(0)
    np.testing.assert_allclose(got["sink"], sink, rtol=1e-4)


def test_a_recording_that_cannot_fit_is_refused_before_the_work(monkeypatch):
    lm = tiny.load("granite")
    monkeypatch.setattr(request_probe, "free_on_host", lambda: 10**8)
    monkeypatch.setattr(lm.loaded.engine.runner, "prefill", None)
    # Twice 2 layers, 6 heads, 2,000 queries and keys, and 4 bytes.
    with refused("recording attention.pattern needs 384.00 MB, and this machine has 100.00 MB"):
        lm.trace([1] * 2000, Record(values="layers.*.attention.pattern"))
    with refused("attention.pattern needs 384.00 MB"):
        lm.generate([1], max_new_tokens=2000, record=Record(values="*.pattern"))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (Record(values="layers.1.moe.router"), "nearest are layers.1.moe.router_logits, "),
        (Record(values=["layers.*.mlp.output"]), "no point 'layers.\\*.mlp.output'"),
        (Record(values=[3]), "must be a string"),
        (Record(values="final", positions=5), "positions has 5, .* at most 3 tokens"),
        (Record(values="final", positions=[True, False]), "positions takes an integer"),
        (Record(values="final", positions=slice(None, None, -1)), "positive step"),
    ],
)
def test_bad_records(record, message):
    with refused(message):
        tiny.load("granite").trace([1, 2, 3], record)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda values, token: values["layer.0.input"], "nearest are layers.0.input"),
        (lambda values, token: None, "must return real numbers"),
        (lambda values, token: 1 if token.id else 0, "use jnp.where in place of if"),
        ("final", "takes a function"),
    ],
)
def test_bad_functions_to_accumulate(function, message):
    with refused(message):
        tiny.load("granite").accumulate([1, 2, 3], function)


class NoAttention(nnx.Module):
    def __call__(self, x, cache, step):
        return x, cache


def test_a_point_that_a_users_module_skips_is_refused():
    lm = moejax.load(tiny.FIXTURES / "granite", dtype="float32", layers=1, max_context=128)
    lm.model.layers[0].attention = NoAttention()
    with refused("layers.0.attention.q cannot be edited"):
        lm.logits([1], intervention=Intervention(edit={"*.q": lambda x, token: x}))
    with refused("to record layers.0.attention.pattern"):
        lm.trace([1], Record(values="*.pattern"))
