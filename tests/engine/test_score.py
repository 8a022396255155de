import jax
import numpy as np
import pytest

from moejax.text import prompts
from moejax.utils import progress
from tests.support import tiny
from tests.support.compiles import prefilled_chunks
from tests.support.errors import refused


def plain_sum(lm, context, continuation):
    logprobs = jax.nn.log_softmax(lm.logits(context + continuation))[len(context) - 1 : -1]
    return float(np.asarray(logprobs)[np.arange(len(continuation)), continuation].sum())


def test_a_sum_is_that_of_transformers_logits():
    expected = tiny.expected("granite")
    ids, logprobs = expected["prompt"].tolist(), jax.nn.log_softmax(expected["logits"])
    want = sum(float(logprobs[at - 1, ids[at]]) for at in range(3, len(ids)))
    assert tiny.load().score(ids[:3], ids[3:]) == pytest.approx(want, rel=1e-5)


def test_each_context_is_prefilled_once(monkeypatch):
    """Three contexts wait for two slots, and the continuations cross chunks and pages."""
    lm, rng = tiny.load(max_batch=2), np.random.default_rng(0)
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 16)
    contexts = [rng.integers(256, size=n).tolist() for n in (120, 1, 9)]
    sizes = [(0, 30), (1, 1), (0, 1), (2, 2), (1, 20), (0, 3)]
    pairs = [(contexts[i], rng.integers(256, size=n).tolist()) for i, n in sizes]
    want = [plain_sum(lm, *pair) for pair in pairs]
    counts = prefilled_chunks(monkeypatch, lm)
    np.testing.assert_allclose(lm.score(*zip(*pairs, strict=True)), want, rtol=1e-5)
    assert sum(counts) == 130 + sum(n - 1 for _, n in sizes)


def test_the_forms_of_a_pair():
    lm, chat = tiny.load(), [{"role": "user", "content": "Hi"}]
    ids = lm.encode("Hi there")
    assert lm.score("Hi", [" there", "!"]) == lm.score([ids[:3]] * 2, [ids[3:], "!"])
    assert lm.score([chat], " there") == [lm.score(lm.encode(chat), ids[3:])]


def test_a_token_across_the_join_belongs_to_the_continuation():
    class Words:
        def encode(self, text, **_):
            return [len(word) for word in text.replace(" ", "\0 ").split("\0")]

    assert list(prompts.encode_pairs([("", "an ", "apple pie")], Words(), 9)) == [([2], [6, 4])]


def test_a_context_is_tokenized_once_for_its_continuations():
    texts = []

    class Letters:
        def encode(self, text, **_):
            texts.append(text)
            return list(text.encode())

    named = [("", context, end) for context in ("ab", "c") for end in "de"]
    pairs = list(prompts.encode_pairs(named, Letters(), 256))
    assert pairs == [([97, 98], [100]), ([97, 98], [101]), ([99], [100]), ([99], [101])]
    assert texts == ["ab", "abd", "abe", "c", "cd", "ce"]


def test_tokenizing_shows_progress_and_clears_it_before_an_error(monkeypatch, capsys):
    lm = tiny.load()
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    capsys.readouterr()
    with refused("the continuation of pair 1"):
        lm.score("a", ["b", ""])
    *shown, blanked, rest = capsys.readouterr().err.split("\r")
    assert "Tokenizing" in shown[-1]
    assert not (blanked + rest).strip()


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        (["a", "b"], ["c"], "2 contexts and 1 continuations"),
        ("", "a", "the context of the pair is empty"),
        ("a", ["b", ""], "the continuation of pair 1 must be"),
        ("a", [999], "token id 999"),
        ([1] * 2048, [1], "too long: it has 2,049 tokens"),
    ],
)
def test_bad_pairs_are_named(contexts, continuations, message):
    with refused(message):
        tiny.load().score(contexts, continuations)
