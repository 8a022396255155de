import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from moejax.text import TextStream
from tests.support import tiny


@pytest.mark.parametrize(
    ("text", "stop", "want"),
    [
        ("naïve 日本語 🙂!", (), "naïve 日本語 🙂!"),
        ("one END two", ("END",), "one "),
        ("EN, EN, ENEND", ("END",), "EN, EN, EN"),
        ("almost EN", ("END",), "almost EN"),
        ("abcd", ("bcd", "cd", "abcde"), "a"),
        ("日本語", ("語",), "日本"),
        ("a</s>b", ("</s>",), "a"),
    ],
)
def test_pieces_add_up_and_never_show_a_stop_string(text, stop, want):
    tokenizer, pieces = tiny.load().tokenizer, []
    stream = TextStream(tokenizer, tokenizer.encode("Où 日本"), stop, pieces.append)
    stopped = any(map(stream.add, tokenizer.encode(text, add_special_tokens=False)))
    stream.close()
    assert "".join(pieces) == stream.text == want
    assert stopped == (want != text)


def test_a_leading_space_survives_a_tokenizer_that_strips_it():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    core.decoder = tokenizers.decoders.Metaspace()
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=core), [0], ())
    stream.add(1)
    stream.close()
    assert stream.text == " b"
