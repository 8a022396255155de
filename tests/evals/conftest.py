import pytest

import moejax
from tests.support import datasets, tiny


@pytest.fixture
def data(tmp_path):
    return datasets.write_all(tmp_path / "data")


@pytest.fixture
def answering(monkeypatch):
    """The tiny model, made to give these texts. One that ends in "..." was cut off."""

    def answering(texts):
        def generate(prompts, **_):
            answers = map(texts, map(lm.tokenizer.decode, prompts)) if callable(texts) else texts
            return [
                moejax.Completion(
                    text=text.removesuffix("..."),
                    token_ids=[0],
                    logprobs=[0.0],
                    finish_reason="length" if text.endswith("...") else "stop",
                )
                for text in answers
            ]

        lm = tiny.load()
        monkeypatch.setattr(lm, "generate", generate)
        return lm

    return answering
