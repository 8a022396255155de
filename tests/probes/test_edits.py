"""Edits of named points, against the same change made to the weights or to the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import moejax
from moejax import Intervention, Record
from moejax.engine.runner import prefill
from moejax.engine.runner.params import SamplingParams
from moejax.probes import functions
from moejax.probes.request_probe import Job
from tests.support import drafts, tiny
from tests.support.compiles import compilations
from tests.support.errors import refused

RNG = np.random.default_rng(0)
PROMPT, OTHER = RNG.integers(40, size=(2, 140)).tolist()


def edit(name, function):
    return Intervention(edit={name: function})


def test_doubling_points_equals_doubling_their_weights():
    lm = tiny.load("granite")
    doubled = moejax.load(tiny.FIXTURES / "granite", dtype="float32", cache_bytes=2**22)
    first, second = doubled.model.layers
    for weight in (first.attention.q.weight, second.attention.k.weight, second.moe.experts.down):
        weight[...] *= 2
    for layer in doubled.model.layers:
        layer.attention.o.weight[...] *= 2
    doubled.model.norm.weight[...] *= 2
    names = "layers.0.attention.q", "layers.1.attention.k", "layers.1.moe.expert_outputs"
    twice = dict.fromkeys((*names, "layers.*.attention.heads", "final"), lambda x, token: 2 * x)
    got, plain = lm.logits(PROMPT[:16], intervention=[Intervention(edit=twice), None])
    np.testing.assert_allclose(got, doubled.logits(PROMPT[:16]), atol=1e-3)
    np.testing.assert_allclose(plain, lm.logits(PROMPT[:16]), atol=1e-3)


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_a_patching_sweep_compiles_once(as_array):
    lm, record = tiny.load("granite"), Record(values="layers.1.input")
    clean, corrupt = (lm.trace(ids[:8], record).values["layers.1.input"] for ids in (PROMPT, OTHER))
    clean = as_array(clean)

    def patch(at):
        return edit(
            "layers.1.input", lambda x, token: jnp.where(token.position == at, clean[at], x)
        )

    prefill.change_input.jitted.clear_cache()
    with compilations() as first:
        traces = [lm.trace(OTHER[:8], record, intervention=patch(0))]
    with compilations() as later:
        traces += [lm.trace(OTHER[:8], record, intervention=patch(at)) for at in range(1, 8)]
    with compilations() as batched:
        together = lm.trace(OTHER[:8], record, intervention=list(map(patch, range(8))))
    assert (first.count("change_input"), later, batched.count("change_input")) == (1, [], 1)
    for at, both in enumerate(zip(traces, together, strict=True)):
        want = np.where(np.arange(8)[:, None] == at, clean, corrupt)
        for trace in both:
            np.testing.assert_allclose(trace.values["layers.1.input"], want, atol=1e-5)


def test_a_changed_value_is_never_stale():
    lm, vector, gain = tiny.load("granite"), np.zeros(144, np.float32), [1.0]
    asked, record = edit("final", lambda x, token: x * gain[0] + vector), Record(values="final")
    before = lm.trace([1, 2], record, intervention=asked).values["final"]
    vector[:], gain[0] = 3, 0.5
    with compilations() as compiled:
        after = lm.trace([1, 2], record, intervention=asked).values["final"]
    np.testing.assert_allclose(after, before / 2 + 3, atol=1e-5)
    assert not compiled


def test_one_batch_holds_other_functions_large_arrays_and_random_keys(monkeypatch):
    monkeypatch.setattr(functions, "_ROW_BUDGET", 2**18)  # Two rows' matrices at a time.
    lm, (shared, *own) = tiny.load("granite"), RNG.normal(0, 0.1, (3, 144, 144))

    def noise(key):
        return jax.random.normal(key, (144,))

    def noisy(seed):
        key = jax.random.key(seed)
        return lambda x, token: x + noise(jax.random.fold_in(key, token.position))

    each = [lambda x, token, matrix=matrix: x @ shared @ matrix for matrix in own]
    asked = [None, *(edit("final", one) for one in (*each, noisy(1), noisy(2)))]
    plain, *got = (
        t.values["final"] for t in lm.trace([1, 2], Record(values="final"), intervention=asked)
    )
    want = [plain @ shared @ matrix for matrix in own]
    for seed in (1, 2):
        keys = [jax.random.fold_in(jax.random.key(seed), position) for position in range(2)]
        want.append(plain + np.stack(list(map(noise, keys))))
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_different_edits_never_share_a_prefix():
    lm = tiny.load("granite")

    def scaled(gain):
        return edit("layers.1.input", lambda x, t: x + gain * (t.position < 128) * jnp.ones(144))

    asked = [scaled(0.0), scaled(3.0)]
    together = lm.score(PROMPT, [5, 6], intervention=asked)
    alone = [lm.score(PROMPT, [5, 6], intervention=[one, asked[0]])[0] for one in asked]
    assert together == pytest.approx(alone, abs=1e-4)
    assert abs(together[0] - together[1]) > 1e-2


def test_a_generated_token_never_enters_the_prefix_cache_under_an_edit():
    lm = tiny.load("granite").loaded
    (probe,) = lm.probes([Job(100, edit("final", lambda x, t: x))])
    params = SamplingParams(max_new_tokens=50)
    preempted = lm.generation_request(PROMPT[:100], params, probe=probe)
    preempted.extend(PROMPT[100:], [0.0] * 40)
    assert (preempted.segments(), preempted.shared_tokens()) == ([PROMPT], PROMPT[:100])


@pytest.mark.parametrize("drafted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generation_score_and_logits_agree_on_an_edit_of_generated_tokens(tmp_path, drafted):
    name = "m3" if drafted else "granite"
    plain = tiny.load(name)
    lm = tiny.load(name, draft=drafts.write_eagle3(tmp_path)) if drafted else plain
    vocabulary, vector = lm.model.config.vocab_size, RNG.normal(0, 3, lm.model.config.hidden_size)

    def edits(is_steered):
        def same_parity_only(x, token):
            return jnp.where((jnp.arange(vocabulary) + token.id) % 2 == 0, x, -jnp.inf)

        steer = {"layers.1.input": lambda x, token: x + is_steered(token) * vector}
        return Intervention(edit=steer | {"logits": same_parity_only})

    asked, prompt = edits(lambda token: token.generated), PROMPT[:6]
    out = lm.generate(prompt, max_new_tokens=10, ignore_eos=True, intervention=asked)
    assert {token % 2 for token in out.token_ids} == {prompt[-1] % 2}
    by_position = edits(lambda token: token.position >= 6)
    logits = plain.logits(prompt + out.token_ids[:-1], intervention=by_position)[5:]
    assert out.token_ids == logits.argmax(1).tolist()
    np.testing.assert_allclose(out.logprobs, log_softmax(logits, 1).max(1), atol=1e-4)
    scores = plain.score(prompt, [out.token_ids, [prompt[-1] + 1]], intervention=asked)
    assert scores == pytest.approx([sum(out.logprobs), -np.inf], abs=1e-3)


def test_an_edit_of_block_scores_chooses_the_blocks():
    oldest_first = edit("*.block_scores", lambda x, token: -jnp.indices(x.shape, jnp.float32)[1])
    trace = tiny.load("m3").trace(PROMPT[:60], Record(blocks=True), intervention=oldest_first)
    assert {tuple(row) for layer in trace.blocks.values() for row in layer[-1]} == {(0, 8, 56)}


def test_an_evaluation_applies_an_edit_and_records_its_digest(tmp_path):
    (tmp_path / "a.txt").write_text("One, two.")

    def run(gain):
        asked = edit("logits", lambda x, token: x * gain)
        return moejax.evaluate(tiny.load(), "perplexity", tmp_path / "a.txt", intervention=asked)

    flat, same, other = run(0.0), run(0.0), run(0.5)
    assert flat.scores["perplexity"] == pytest.approx(258)
    assert not moejax.compare(flat, same).results["changed"]
    assert list(moejax.compare(flat, other).results["changed"]) == ["intervention"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (
            edit("layers.0.inputs", abs),
            "no point 'layers.0.inputs'; the nearest are layers.0.input,",
        ),
        (edit("layers.0.moe.experts", abs), "layers.0.moe.experts can only be read"),
        (edit("layers.1.attention.*", abs), "layers.1.attention.pattern can only be read"),
        (edit("final", np.ones(144)), "the edit of final must be a function"),
        (edit("final", lambda x, t: x[:3]), r"final is given float32 \(144,\) .* float32 \(3,\)"),
        (edit("final", lambda x, t: x > 0), r"float32 \(144,\) .* returned bool \(144,\)"),
        (edit("final", lambda x, t: None), "returned a NoneType"),
        (edit("final", lambda x: x), "the edit of final, .* takes 1 positional argument"),
        (edit("final", lambda x, t: x + np.ones(3)), r"final, on float32 \(144,\), .*\(3,\)"),
        (edit("final", lambda x, t: np.ones((9, 144))[t.position]), "through jnp.asarray"),
        (Intervention(edit=[abs]), "edit takes a dict"),
    ],
)
def test_bad_edits(asked, message):
    with refused(message):
        tiny.load("granite").logits([1], intervention=asked)


def test_latent_attention_has_no_keys_to_edit():
    with refused("layers.0.attention.k can only be read; .* edit attention.latent"):
        tiny.load("published/deepseek-v2").logits([1], intervention=edit("*.k", abs))
