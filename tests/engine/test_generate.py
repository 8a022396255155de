import logging

import jax
import numpy as np
import pytest

import moejax
from moejax.engine.runner import prefill, programs
from moejax_kernels import testing
from tests.support import tiny
from tests.support.errors import refused

SAMPLED = {"temperature": 3.0, "ignore_eos": True}


@pytest.fixture
def lm():
    return tiny.load()


def prompts(*lengths):
    return [np.random.default_rng(n).integers(256, size=n).tolist() for n in lengths]


def test_decode_equals_prefill_across_pages_and_chunks(lm):
    (prompt,) = prompts(600)
    out = lm.generate(prompt, max_new_tokens=60, **SAMPLED)
    logprobs = jax.nn.log_softmax(lm.logits(prompt + out.token_ids)[599:-1])
    np.testing.assert_allclose(
        out.logprobs, logprobs[np.arange(60), np.array(out.token_ids)], atol=2e-4
    )
    assert out.finish_reason == "length"


def test_chunks_change_no_logit(lm, monkeypatch):
    (prompt,) = prompts(200)
    whole = lm.logits(prompt)
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 16)
    assert testing.error(lm.logits(prompt), whole) < 1e-5


def test_a_prompt_gives_the_same_tokens_alone_and_in_a_batch(lm):
    batch = prompts(1, 500, 128)
    alone = [lm.generate(prompt, max_new_tokens=20) for prompt in batch]
    for together, single in zip(lm.generate(batch, max_new_tokens=20), alone, strict=True):
        assert together.token_ids == single.token_ids
        np.testing.assert_allclose(together.logprobs, single.logprobs, atol=1e-4)


@pytest.mark.slow
def test_requests_wait_for_slots_and_pages_and_keep_their_streams(lm):
    batch, settings = prompts(5, 200, 9, 120, 14, 3, 7), {"stop_token_ids": range(0, 256, 16)}
    cramped = tiny.load(max_batch=2, cache_bytes=3 * 128 * 768)  # Three pages.
    want = lm.generate(batch, max_new_tokens=30, **SAMPLED, **settings)
    got = cramped.generate(batch, max_new_tokens=30, **SAMPLED, **settings)
    assert [o.token_ids for o in got] == [o.token_ids for o in want]
    assert len({len(o.token_ids) for o in got}) > 3


def test_streams_depend_on_the_seed_and_the_index(lm):
    def run(count, seed):
        return [
            o.token_ids for o in lm.generate([[7]] * count, max_new_tokens=20, seed=seed, **SAMPLED)
        ]

    three = run(3, 5)
    assert run(1, 5) == three[:1]
    assert len({tuple(t) for t in (*three, *run(1, 6), *run(1, 5 + 2**32))}) == 5


def test_stale_pages_may_hold_nan(lm):
    want = lm.generate([1, 2, 3], max_new_tokens=5)
    lm.loaded.engine.runner._cache = jax.tree.map(
        lambda a: a + np.nan, lm.loaded.engine.runner._cache
    )
    assert lm.generate([1, 2, 3], max_new_tokens=5) == want


@pytest.mark.parametrize("place", [0, 20])
def test_a_stop_token_is_kept_in_the_ids_but_not_the_text(lm, place):
    free = lm.generate("Hi", max_new_tokens=30, **SAMPLED).token_ids
    end = free.index(free[place])
    out = lm.generate("Hi", max_new_tokens=30, stop_token_ids=[free[place]], **SAMPLED)
    assert (out.token_ids, out.finish_reason) == (free[: end + 1], "stop")
    assert (out.text, len(out.logprobs)) == (lm.tokenizer.decode(free[:end]), end + 1)


def test_the_models_own_stop_token(tmp_path, lm):
    free = lm.generate("Hi", max_new_tokens=8, **SAMPLED).token_ids
    folder = tiny.copy("granite", tmp_path)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[257, free[3]])
    lm = moejax.load(folder, dtype="float32", cache_bytes=2**22)
    assert lm.generate("Hi", max_new_tokens=8, temperature=3.0).token_ids == free[:4]
    assert lm.generate("Hi", max_new_tokens=8, **SAMPLED).token_ids == free


def test_a_stop_string_ends_streamed_text(lm):
    free, pieces = lm.generate("Hi", **SAMPLED), []
    stop = next(s for i in range(20, 50) if (s := free.text[i : i + 2]).isascii())
    out = lm.generate("Hi", stop=stop, on_text=pieces.append, **SAMPLED)
    assert "".join(pieces) == out.text == free.text[: free.text.index(stop)]
    assert out.finish_reason == "stop"
    assert lm.tokenizer.decode(out.token_ids) == out.text + stop
    assert len(pieces) > 3


def test_the_forms_of_a_prompt(lm):
    ids = lm.tokenizer.encode("Hi", add_special_tokens=False)
    chat = [{"role": "user", "content": "Hi"}]
    assert lm.encode("Hi") == [256, *ids]
    assert lm.tokenizer.decode(lm.encode(chat)) == "<user>Hi</s><assistant>"
    assert lm.encode(["Hi", chat, ids]) == [lm.encode("Hi"), lm.encode(chat), ids]
    assert lm.encode(np.array([ids, ids])) == [ids, ids]
    assert lm.encode(jax.numpy.array(ids)) == lm.encode(tuple(np.array(ids))) == ids
    assert [len(logits) for logits in lm.logits(["Hi", [1]])] == [3, 1]


def test_a_model_without_a_tokenizer_takes_ids():
    lm = tiny.load("qwen3")
    assert lm.generate([1, 2], max_new_tokens=1).text is None
    with refused("no tokenizer; give token ids"):
        lm.generate("Hi")
    with refused("need a tokenizer"):
        lm.generate([1], stop="x")


def test_other_lengths_and_settings_compile_nothing(lm, caplog):
    def compiles(prompt, **settings):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            lm.generate(prompt, **settings)
        return [r.getMessage() for r in caplog.records if "Compiling" in r.getMessage()]

    programs.decode.jitted.clear_cache()
    assert compiles(prompts(70)[0], max_new_tokens=4, ignore_eos=True)
    assert not compiles(prompts(128)[0], max_new_tokens=100, temperature=0.7, top_k=5, seed=3)
    assert not compiles(prompts(65)[0], temperature=1, top_p=0.5, stop="ab", stop_token_ids=[1, 2])


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([], {}, "the prompt is empty"),
        (["a", []], {}, "prompt 1 is empty"),
        ([1] * 2049, {}, "too long: it has 2,049 tokens.*max_context is 2,048"),
        ([1] * 2000, {}, "2,000 tokens and max_new_tokens is 64"),
        ([1, 258], {}, "token id 258 at position 1, outside the vocabulary of 0 to 257"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "1.5 at position 0, not a token id"),
        (None, {}, "must be a string"),
        ("a\udc80", {}, "not valid Unicode"),
        ([{"content": "a"}], {}, "needs a role"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "images"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"top_k": 0}, "top_k must be"),
        ("a", {"top_k": 0.5}, "top_k must be"),
        ("a", {"top_p": 0}, "top_p must be"),
        ("a", {"top_p": 1.5}, "top_p must be"),
        ("a", {"seed": -1}, "seed must be"),
        ("a", {"stop": [""]}, "stop must hold"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids has token id 999"),
        (["a", "b"], {"on_text": print}, "on_text takes one prompt"),
    ],
)
def test_bad_requests_are_named_and_leave_the_model_usable(lm, prompt, settings, message):
    before = lm.generate("Hi", max_new_tokens=3)
    with refused(message):
        lm.generate(prompt, **settings)
    assert lm.generate("Hi", max_new_tokens=3) == before


def test_the_context_can_be_filled_exactly():
    lm = tiny.load(max_context=20)
    assert len(lm.generate([1] * 15, max_new_tokens=5, ignore_eos=True).token_ids) == 5


def test_a_failure_that_takes_the_cache_with_it_leaves_the_model_usable(lm, monkeypatch):
    before, decode = lm.generate("Hi", max_new_tokens=3), programs.decode

    def fail(*args):
        decode(*args)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nand details")

    with monkeypatch.context() as patch, refused("ran out of memory"):
        patch.setattr(programs, "decode", fail)
        lm.generate("Hi", max_new_tokens=3)
    assert lm.generate("Hi", max_new_tokens=3) == before


def test_a_call_from_inside_on_text_is_refused(lm):
    with refused("already running"):
        lm.generate("Hi", on_text=lambda _: lm.logits("a"), **SAMPLED)


def test_nothing_compiles_once_text_streams(lm, caplog):
    def compiled():
        return [r.getMessage() for r in caplog.records if "Compiling" in r.getMessage()]

    for program in (prefill.run_layer, programs.first_token, programs.decode):
        program.jitted.clear_cache()
    counts = []
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        lm.generate("Hi", on_text=lambda _: counts.append(len(compiled())), **SAMPLED)
    assert any("decode" in message for message in compiled())
    assert set(counts) == {len(compiled())}
