"""The forms that a prompt may take, and their token ids."""

import dataclasses
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from moejax.text.chat import (
    DEFAULT_CHAT,
    MAX_TEXT_BYTES,
    ChatOptions,
    check_messages,
    is_continued,
    render_chat,
)
from moejax.text.detokenizer import Detokenizer
from moejax.utils.arguments import as_python
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import ArgumentError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
NamedPair = tuple[str, Any, Any]  # What errors call it, a context, and a continuation.
Pair = tuple[list[int], list[int]]

_CHUNK = 2**17  # The characters at a time in which a long text's tokens are counted.
_TOKENS_PER_CUT = 64  # More than cutting a text in two can add to its tokens.


def split(prompts: Any) -> tuple[list[Any], bool]:
    """A prompt or a list of prompts -> a list of prompts, and whether it was one already."""
    prompts = _as_list(prompts)
    many = (
        isinstance(prompts, list) and bool(prompts) and isinstance(_as_list(prompts[0]), str | list)
    )
    return (prompts, True) if many else ([prompts], False)


def encode(
    prompt: Any,
    tokenizer: Tokenizer | None,
    vocabulary: int,
    name: str,
    chat: ChatOptions = DEFAULT_CHAT,
    max_context: int | None = None,
) -> list[int]:
    """The token ids of one prompt, which errors call `name`.

    A text that is far longer than `max_context` tokens is refused before all of it is tokenized.
    """
    return _ids(_prepare(prompt, tokenizer, name, chat), vocabulary, name, max_context)


def encode_pairs(
    named: Iterable[NamedPair],
    tokenizer: Tokenizer | None,
    vocabulary: int,
    chat: ChatOptions = DEFAULT_CHAT,
    max_context: int | None = None,
) -> Iterator[Pair]:
    """The token ids of each context and its continuation. Neighbours share a context's list.

    A string that continues a string or a chat's last message is tokenized with it as one text, as
    the model would have seen them. A token that lies across the join belongs to the continuation.
    """
    last, first = None, list[int]()
    for name, context, continuation in named:
        if context is not last or not first:
            context_name = f"the context of {name}"
            last, prepared = context, _prepare(context, tokenizer, context_name, chat)
            first = _ids(prepared, vocabulary, context_name, max_context)
        name, continuation = f"the continuation of {name}", _as_list(continuation)
        if not isinstance(continuation, str | list) or not continuation:
            raise ArgumentError(f"{name} must be a string or token ids, and not empty")
        if isinstance(continuation, list):
            yield first, check_token_ids(continuation, vocabulary, name)
        elif isinstance(prepared, _Text) and prepared.open_ended:
            whole = dataclasses.replace(prepared, text=prepared.text + continuation)
            yield _cut(_ids(whole, vocabulary, name, max_context), first, name)
        else:
            before = None if isinstance(prepared, _Text) else first
            tokenize = functools.partial(_tokenize_after, _required(tokenizer, name), before)
            yield first, _ids(_Text(continuation, tokenize), vocabulary, name, max_context)


@dataclasses.dataclass(frozen=True)
class _Text:
    """A text and the function that tokenizes it. It is not open-ended if a new turn follows."""

    text: str
    tokenize: Callable[[str], list[int]]
    open_ended: bool = True


def _prepare(
    prompt: Any, tokenizer: Tokenizer | None, name: str, chat: ChatOptions
) -> _Text | list[Any]:
    """A prompt in any form, as text to tokenize or as token ids to check."""
    prompt = _as_list(prompt)
    if not isinstance(prompt, str | list):
        raise ArgumentError(
            f"{name} must be a string, a list of chat messages or a list of token ids; "
            f"got {type(prompt).__name__}"
        )
    if not prompt:
        raise ArgumentError(f"{name} is empty")
    if isinstance(prompt, list) and isinstance(prompt[0], Mapping):
        if tokenizer is None:
            check_messages(prompt, name)  # An image is refused whether or not there is a tokenizer.
        text, control = render_chat(prompt, _required(tokenizer, name), name, chat)
        return _Text(text, control.encode, is_continued(prompt))
    if chat.tools or chat.template_kwargs:
        option = "tools" if chat.tools else "chat_template_kwargs"
        raise ArgumentError(f"{option} can only go with a chat, and {name} is not one")
    if isinstance(prompt, str):
        return _Text(prompt, functools.partial(_tokenize_raw, _required(tokenizer, name)))
    return prompt


def _ids(
    prompt: _Text | list[Any], vocabulary: int, name: str, max_context: int | None
) -> list[int]:
    if isinstance(prompt, _Text):
        _check_text(prompt, name, max_context)
        prompt = prompt.tokenize(prompt.text)
    if not prompt:
        raise ArgumentError(f"{name} is empty")
    return check_token_ids(prompt, vocabulary, name)


def _check_text(prompt: _Text, name: str, max_context: int | None) -> None:
    """Refuses a text that is invalid or plainly too long, at a cost that `max_context` bounds."""
    text = prompt.text
    try:
        size = len(text[: MAX_TEXT_BYTES + 1].encode())
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode at character {error.start}") from None
    if size > MAX_TEXT_BYTES:
        raise ArgumentError(
            f"{name} is too long: it has {len(text):,} characters, and the limit for one text is "
            f"{MAX_TEXT_BYTES >> 20} MiB of UTF-8"
        )
    if max_context is None or len(text) <= max(_CHUNK, 8 * max_context):
        return
    count = 0
    for start in range(0, len(text), _CHUNK):
        count += len(prompt.tokenize(text[start : start + _CHUNK])) - _TOKENS_PER_CUT
        if count > max_context:
            raise ArgumentError(
                f"{name} is too long: it has over {count:,} tokens, but max_context is "
                f"{max_context:,}"
            )


def _required(tokenizer: Tokenizer | None, name: str) -> Tokenizer:
    if tokenizer is None:
        raise ArgumentError(f"{name} is text, but this model has no tokenizer; give token ids")
    return tokenizer


def _tokenize_raw(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes a raw prompt. One that already starts with the BOS token gets no second one."""
    ids = tokenizer.encode(text, verbose=False)
    if len(ids) > 1 and ids[0] == ids[1]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return ids


def _tokenize_after(tokenizer: Tokenizer, before: list[int] | None, text: str) -> list[int]:
    """Tokenizes a text that follows the tokens `before`, or with None one that opens a turn."""
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    ids = tokenize(text)
    if before is not None and Detokenizer(tokenizer, before).add(ids) == " " + text:
        # SentencePiece put a space before the text, as it does at the start of any.
        return tokenize("\n" + text)[len(tokenize("\n")) :]
    return ids


def _cut(whole: list[int], context: list[int], name: str) -> Pair:
    """Cuts a text's ids where they part from those of its context alone."""
    join = sum(itertools.takewhile(bool, map(operator.eq, context, whole[:-1])))
    if not join:
        raise ArgumentError(f"{name} merges with the context's first token; give token ids")
    return context if join == len(context) else whole[:join], whole[join:]


def check_token_ids(ids: Sequence[Any], vocabulary: int, name: str) -> list[int]:
    """`ids` as Python integers. Raises unless all are in the vocabulary."""
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return list(ids)  # The usual case, at a third of the loop's cost.
    checked = []
    for position, token in enumerate(ids):
        if type(token) is not int:
            token = as_python(token)
            if not isinstance(token, numbers.Integral) or isinstance(token, bool):
                raise ArgumentError(
                    f"{name} has {token!r:.60} at position {position}, not a token id"
                )
        if not 0 <= int(token) < vocabulary:
            raise ArgumentError(
                f"{name} has token id {token} at position {position}, outside the vocabulary "
                f"of 0 to {vocabulary - 1}"
            )
        checked.append(int(token))
    return checked


def _as_list(value: Any) -> Any:
    """Arrays, tuples and ranges as lists."""
    return list(value) if isinstance(value, tuple | range) else as_python(value)
