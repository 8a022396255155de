"""Speculation: the drafts compute what they should, and the output is the target's regardless."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import moejax
from moejax.cli import app
from moejax.engine.runner import programs, speculative
from moejax.engine.runner.inputs import Span, prefill_inputs
from moejax_kernels.quantization.formats import format_of
from moejax_models import sizes
from moejax_models.decoder import Decoder
from moejax_models.eagle import Draft
from tests.support import drafts, small, tiny
from tests.support.compiles import prefilled_chunks
from tests.support.errors import refused

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PROMPT = np.random.default_rng(0).integers(40, size=70).tolist()
LATEST = {"fc_norm": True, "norm_output": True}
OLDER = {"layer": "layers.0", "rows": 48, "embedding": True}
OLDER |= {"norm_before_fc": True, "norm_before_residual": True}


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    return drafts.write_eagle3(tmp_path_factory.mktemp("eagle3"), **LATEST)


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr` for what the compiled programs call."""

    def forget(compiled=(speculative.decode, programs.first_token)):
        for program in compiled:
            program.jitted.clear_cache()

    forget()
    yield monkeypatch.setattr
    forget()


def script(patch, outputs, wrong):
    """Makes the draft tokens for request i those of `outputs[i]`, but at the `wrong` places.

    The draft still runs, and fills its cache.
    """
    table, real = np.zeros((len(outputs), 512), np.int32), speculative._propose
    for row, output in zip(table, outputs, strict=True):
        row[: len(output)] = [token ^ (place in wrong) for place, token in enumerate(output)]

    def propose(model, draft, cache, state, drafted, page_table, sampling):
        own, cache = real(model, draft, cache, state, drafted, page_table, sampling)
        places = state.num_generated[:, None] + jnp.arange(own.shape[1])
        return jnp.asarray(table)[sampling.stream[:, 2:3], places], cache

    patch(speculative, "_propose", propose)


@jax.jit
def hidden_states(model, tokens, batch):
    """The input of every layer, and the final hidden states."""
    output = model(tokens, batch, model.empty_cache(1))
    return [points["input"] for points in output.points[:-1]], output.hidden


@pytest.mark.parametrize("kind", ["latest", slow("older"), slow("eagle")])
@pytest.mark.exhaustive(keep=["latest", "eagle"])
def test_the_drafts_logits_in_the_loop_are_the_references(tmp_path, patch, kind):
    """The prompt takes three chunks, and the rounds accept 3, 0, 1 and 2 of three draft tokens."""
    if kind == "eagle":
        name, folder, reference = "published/mistral", drafts.write_eagle(tmp_path), drafts.Eagle
    else:
        folder = drafts.write_eagle3(tmp_path, **(LATEST if kind == "latest" else OLDER))
        name, reference = "m3", drafts.Eagle3
    alone = tiny.load(name, activations="unquantized")
    want = alone.generate(PROMPT, max_new_tokens=15, ignore_eos=True)
    lm, seen, real = tiny.load(name, activations="unquantized", draft=folder), [], Draft.logits

    def recorded(*args):
        jax.debug.callback(
            lambda a: seen.append(np.array(a[0])), logits := real(*args), ordered=True
        )
        return logits

    patch(Draft, "logits", recorded)
    patch(lm.loaded.engine.runner, "max_chunk", 32)
    script(patch, [want.token_ids], wrong={5, 7, 10})
    out = lm.generate(PROMPT, max_new_tokens=15, ignore_eos=True)
    assert (out.token_ids, out.drafted, out.accepted) == (want.token_ids, 15, 9)
    np.testing.assert_allclose(out.logprobs, want.logprobs, atol=2e-4)

    tokens, model = PROMPT + out.token_ids, alone.model
    states = hidden_states(model, *prefill_inputs([Span(tokens)], np.zeros((1, 1), np.int32), 128))
    tables = (np.asarray(table.weight.get_value()) for table in (model.embedding, model.head))
    reference = reference(folder, *tables)
    features, expected = reference.features(*jax.device_get(states)), []
    for known in 70 + np.array([1, 5, 6, 8, 11]):
        after, before = tokens[1:known], features[: known - 1]
        for _ in range(3):
            logits, onward = reference(after, before)
            expected.append(logits[-1])
            after, before = [*after, logits[-1].argmax()], np.concatenate([before, onward[-1:]])
    np.testing.assert_allclose(seen, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "rates"),
    [(range(99), (0, 0)), ({2, 3, 7, 9, 16, 17, 18}, (0.2, 0.8)), ((), (1, 1))],
    ids=["never", "sometimes", "always"],
)
@pytest.mark.exhaustive(keep=["sometimes"])
def test_a_ragged_batch_gives_what_it_does_alone(eagle3, patch, wrong, rates):
    """With sparse attention, greedy and sampled, over a page's end, and with two slots."""
    prompts = [(PROMPT * 2)[:120], [5], PROMPT[:30]]
    alone, lm = (tiny.load("m3", max_batch=2, **more) for more in ({}, {"draft": eagle3}))
    greedy = {"max_new_tokens": 22, "ignore_eos": True}
    random = greedy | {"temperature": 2.0, "top_p": 0.9}
    wanted = alone.generate(prompts, **greedy)
    # The two runs' requests are told apart by their index, so the second has three more before it.
    sampled = alone.generate(prompts * 2, **random)[3:]
    script(patch, [out.token_ids for out in (*wanted, *sampled)], wrong)
    got = lm.generate(prompts, **greedy) + lm.generate(prompts * 2, **random)[3:]
    for out, want in zip(got, wanted + sampled, strict=True):
        assert out.token_ids == want.token_ids
        np.testing.assert_allclose(out.logprobs, want.logprobs, atol=2e-4)
        assert rates[0] <= out.acceptance_rate <= rates[1]
    assert sampled[0].acceptance_rate is None


@pytest.mark.slow
def test_a_stop_token_inside_an_accepted_draft_ends_the_output(eagle3, patch):
    settings = {"max_new_tokens": 20, "temperature": 3.0, "ignore_eos": True}
    tokens, decodes = tiny.load("m3").generate(PROMPT, **settings).token_ids, []
    assert tokens.index(tokens[2]) == 2
    script(patch, [tokens], wrong=())
    lm = tiny.load("m3", draft=eagle3)
    real = speculative.decode

    def decode(*args):
        decodes.append((results := real(*args))[1])
        return results

    patch(speculative, "decode", decode)
    out = lm.generate(PROMPT, **settings, stop_token_ids=[tokens[2]])
    assert (out.token_ids, out.finish_reason) == (tokens[:3], "stop")
    assert decodes[-1].drafted[:, 0].tolist()[:2] == [3, 0]  # The device stopped, too.


@pytest.mark.slow
def test_shared_pages_preemption_and_a_full_context(eagle3, monkeypatch):
    page_bytes = tiny.load("m3", draft=eagle3).loaded.engine.runner.limits.page_bytes
    lm = tiny.load("m3", draft=eagle3, cache_bytes=4 * page_bytes, max_context=290)
    stem, chunks = (PROMPT * 4)[:250], prefilled_chunks(monkeypatch, lm)
    prompts = [stem, [*stem[:129], *stem[:121]], [*stem[:128], 41, *stem[:121]]]
    settings = {"max_new_tokens": 40, "temperature": 3.0, "ignore_eos": True}
    monkeypatch.setattr(lm.loaded.engine.runner, "long_decode", 1)
    got, want = (model.generate(prompts, **settings) for model in (lm, tiny.load("m3")))
    assert [out.token_ids for out in got] == [out.token_ids for out in want]
    assert chunks[0] == 250 + 122  # The second shares a page.
    assert sum(chunks) > 250 + 122 + 250  # One was prefilled again.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafted", "rate"), [([0.5, 0.3, 0.2], 0.875), ([0, 0, 1], 0), ([0.5, 0.5, 0], 1)]
)
@pytest.mark.exhaustive(keep=["*-0.875"])
def test_sampling_keeps_the_targets_distribution(eagle3, patch, drafted, rate):
    """The target is [0.5, 0.5, 0]. Top-k 2 turns the first draft into [0.625, 0.375, 0]."""

    def fixed(p):
        return lambda *args: (
            jnp.zeros((len(args[-1]), 96)) + jnp.log(jnp.pad(jnp.array(p), (0, 93)))
        )

    patch(Decoder, "logits", fixed([0.5, 0.5, 0.0]))
    patch(Draft, "logits", fixed(np.float32(drafted)))
    lm = tiny.load("m3", draft=eagle3, draft_tokens=1)
    outs = lm.generate([[1]] * 4, max_new_tokens=500, temperature=1.0, top_k=2, ignore_eos=True)
    tokens = np.array([out.token_ids for out in outs]).ravel()
    pairs = np.bincount(tokens[::2] * 2 + tokens[1::2])
    assert len(pairs) == 4
    assert stats.chisquare(pairs).pvalue > 1e-3
    assert np.mean([out.acceptance_rate for out in outs]) == pytest.approx(rate, abs=0.03)


@small.eight_devices
@pytest.mark.slow
@pytest.mark.parametrize(("name", "tensor", "expert"), [("m3", 2, 1), ("published/mistral", 2, 2)])
@pytest.mark.exhaustive(keep=["m3*"])
def test_a_sharded_draft_proposes_as_a_whole_one(tmp_path, name, tensor, expert):
    """Sampling is hot, so that the two models often draw the same token."""
    folder = (
        drafts.write_eagle3(tmp_path, **OLDER) if name == "m3" else drafts.write_eagle(tmp_path)
    )
    layouts = None, moejax.Parallel(tensor=tensor, expert=expert)
    models = [tiny.load(name), *(tiny.load(name, draft=folder, parallel=p) for p in layouts)]
    alone, whole, split = (
        lm.generate(PROMPT, max_new_tokens=40, temperature=12.0, ignore_eos=True) for lm in models
    )
    assert alone.token_ids == whole.token_ids == split.token_ids
    assert 0 < whole.acceptance_rate == split.acceptance_rate < 1
    assert models[2].score(PROMPT, [1, 2]) == pytest.approx(
        models[0].score(PROMPT, [1, 2]), rel=0.02
    )


def test_an_eagle_keeps_its_own_format(tmp_path):
    lm = tiny.load("published/mistral", draft=drafts.write_eagle(tmp_path))
    assert set(map(format_of, sizes.matrices(lm.model))) - {"float32"} == {"fp8-block"}
    assert all(
        matrix.input_scale is not None for matrix in sizes.matrices(lm.loaded.engine.runner.draft)
    )
    assert "matrices in fp8-tensor" in lm.describe()


@pytest.mark.slow
def test_a_file_run_reports_the_acceptance_rate(eagle3, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"token_ids": PROMPT, "ignore_eos": True}))
    args = ["generate", tiny.FIXTURES / "m3", "--draft", eagle3, "--temperature", 50]
    args += ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    said = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stderr
    rate = json.loads((tmp_path / "out.jsonl").read_text())["acceptance_rate"]
    assert 0 < rate <= 1
    assert f"acceptance rate was {rate:.1%}" in said


def test_the_speculators_format_and_the_defaults_of_rope(tmp_path):
    folder = drafts.write_eagle3(tmp_path, layer="layers.0", rope_theta=None)
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda t: t.update({"verifier_norm.weight": np.ones(64, "f4")}),
    )
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    layer = json.loads((folder / "config.json").read_text()) | {
        "rope_scaling": rope | {"original_max_position_embeddings": 64},
        "layer_types": ["sliding_attention"],
        "use_sliding_window": True,
        "sliding_window": 20,
    }
    config = {"architectures": ["Eagle3DraftModel"], "transformer_layer_config": layer}
    (folder / "config.json").write_text(json.dumps(config | {"target_hidden_size": None}))
    read = moejax.load(tiny.FIXTURES / "m3", draft=folder).loaded.engine.runner.draft.draft_config
    attention = read.body.layers[0].attention
    assert (read.normed_residual, attention.window) == (True, 20)
    assert (attention.rope.theta, attention.rope.llama3.factor) == (10000, 8)


def test_the_layers_that_an_eagle3_reads(tmp_path):
    def taps(settings, **options):
        folder = drafts.write_eagle3(tmp_path, **settings)
        return moejax.load(
            tiny.FIXTURES / "m3", draft=folder, **options
        ).loaded.engine.runner.draft.draft_config.taps

    assert taps({}) == (0, 1, 2)
    assert taps({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}) == (1, 2, 3)
    assert taps({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}) == (1, 2, 3)
    assert taps({"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}) == (0, 1, 1)
    assert taps({}, draft_layers=[2, 0, 0]) == (0, 0, 2)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"hidden_size": 32}, {}, "a draft for another model: its hidden_size is 32, .* is 64"),
        ({"architectures": ["LlamaForCausalLM"]}, {}, "is not a draft"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers is 2, which moejax does not implement"),
        ({"draft_vocab_size": 50}, {}, r"lm_head.weight has shape \[96, 64\]"),
        ({"rows": 49}, {}, "d2t does not name distinct tokens"),
        ({}, {"draft_layers": [0, 1, 4]}, "each layer that the draft reads .* from 0 to 3; got 4"),
        ({}, {"draft_layers": [0, 1]}, r"fc.weight has shape \[64, 192\]"),
        ({}, {"draft_tokens": 0}, "draft_tokens must be an integer from 1 to 16"),
        ({}, {"draft": None, "draft_layers": [1]}, "draft_layers needs a draft"),
        ({}, {"draft": "./nowhere"}, "there is no folder nowhere"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused(tmp_path, settings, options, message):
    options = {"draft": drafts.write_eagle3(tmp_path, **settings)} | options
    with refused(message):
        moejax.load(tiny.FIXTURES / "m3", **options)


def test_a_whole_model_is_not_taken_for_an_eagle():
    with refused("has no eagle_linear, so it is no draft"):
        moejax.load(drafts.MISTRAL, draft=drafts.MISTRAL)
