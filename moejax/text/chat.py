"""Checks chat messages, and renders them with a model's chat template."""

import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moejax.text.chat_template import ChatTemplate, compile_template
from moejax.text.control_tokens import ControlTokens, control_tokens
from moejax.utils.arguments import as_python
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import ArgumentError, reported_as

Message = dict[str, Any]

MAX_MESSAGES = 100_000
MAX_TEXT_BYTES = 8 * 2**20  # Tokenizing takes up to 200 bytes of memory for each byte of text.

_ROLES = ("system", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TESTS_NULL_CONTENT = re.compile(r"\bcontent\W* is (not )?none")
# Stands at the end of a message that is to be continued. Its space shows if the template trims.
_END = "\ufdd1\ufdee "
# Template variables that moejax sets itself.
_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "strftime_now")


@dataclasses.dataclass(frozen=True)
class ChatOptions:
    """What a chat template is given besides the messages.

    Attributes:
        tools: the JSON schemas of the functions that the model may call.
        template_kwargs: further variables for the template, such as `enable_thinking`.
        date: the day that the template sees as today. None means the real date.
    """

    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    date: datetime.date | None = None

    def __post_init__(self) -> None:
        tools, variables = self.tools, self.template_kwargs
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
        ):
            raise ArgumentError(f"tools must be a list of JSON schemas; got {tools!r:.60}")
        if variables is not None and not (
            isinstance(variables, Mapping) and all(isinstance(key, str) for key in variables)
        ):
            raise ArgumentError(
                f"chat_template_kwargs must map names to values; got {variables!r:.60}"
            )
        for key in _RESERVED:
            if key in (variables or {}):
                raise ArgumentError(f"chat_template_kwargs cannot set {key}, which moejax sets")
        if self.date is not None and not isinstance(self.date, datetime.date):
            raise ArgumentError(f"the chat's date must be a datetime.date; got {self.date!r:.60}")


DEFAULT_CHAT = ChatOptions()


def check_messages(messages: Sequence[Any], name: str) -> None:
    """Raises unless every message of the chat called `name` has a role and text."""
    _normalize(messages, name)


def is_continued(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a chat ends inside a message of the assistant's, which the model is to continue."""
    return messages[-1]["role"] == "assistant" and not as_python(messages[-1].get("tool_calls"))


def render_chat(
    messages: Sequence[Any], tokenizer: Tokenizer, name: str, options: ChatOptions
) -> tuple[str, ControlTokens]:
    """The text of the chat called `name`, and the `ControlTokens` whose `encode` tokenizes it."""
    chat = _normalize(messages, name)
    if not tokenizer.chat_template:
        raise ArgumentError(f"{name} is a chat, but this model has no chat template")
    # The template comes with the checkpoint, and may fail in any way.
    with reported_as(ArgumentError, "the chat template cannot be compiled", Exception):
        source = tokenizer.get_chat_template(tools=options.tools or None)
        template = compile_template(source)
    _check_template_reads(template, chat, options, name)
    control = control_tokens(tokenizer, source)
    variables = {**(options.template_kwargs or {}), "tools": options.tools or None}

    def render(messages: list[Message], add_generation_prompt: bool) -> str:
        given = {"documents": None, **tokenizer.special_tokens_map, **_escape(variables, control)}
        given |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return template.render(given, options.date)

    with reported_as(ArgumentError, f"the chat template refused {name}", Exception):
        escaped = [_escape(message, control, message["role"] == "assistant") for message in chat]
        if any(a["content"] != b["content"] for a, b in zip(chat, escaped, strict=True)):
            # Escaping hides control tokens from the template's own checks, such as gpt-oss's.
            render(_adapt_tool_calls(chat, template), not is_continued(chat))
        chat = _adapt_tool_calls(escaped, template)
        text = _continue_last(chat, render) if is_continued(chat) else render(chat, True)
    for number, message in enumerate(chat):
        if message["role"] not in _ROLES and (message["content"] or "").strip() not in text:
            raise ArgumentError(
                f"the chat template leaves out message {number} of {name}, whose role is "
                f"{message['role']!r:.60}; the usual roles are {', '.join(_ROLES)}"
            )
    return text, control


def _continue_last(chat: list[Message], render: Callable[[list[Message], bool], str]) -> str:
    """The text of a chat, without what the template writes after its last message's content."""
    *earlier, last = chat
    content = last["content"]
    if content.startswith("<think>") and "</think>" not in content:
        # A template would take unfinished reasoning for the answer, and close the reasoning first.
        return re.sub(r"<think>\s*\Z", "", render(earlier, True)) + content
    text = render([*earlier, last | {"content": content + _END}], False)
    before, found, after = text.partition(_END.strip())
    # A template may change the spacing around reasoning, but must not drop the reasoning.
    if not found or found in after or not _unspaced(before).endswith(_unspaced(content)):
        raise ValueError(
            "the assistant's last message cannot be continued, because the template does not "
            "write all of it exactly once"
        )
    return before if after.startswith(" ") else before.rstrip()


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _normalize(messages: Sequence[Any], name: str) -> list[Message]:
    """Copies of the messages, with each content as one string and with no null fields."""
    if len(messages) > MAX_MESSAGES:
        raise ArgumentError(
            f"{name} has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}"
        )
    chat = []
    for number, given in enumerate(messages):
        place = f"message {number} of {name}"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise ArgumentError(f"{place} needs a role and content")
        message = {key: as_python(value) for key, value in given.items() if value is not None}
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif not isinstance(message["tool_calls"], list | tuple):
            raise ArgumentError(f"{place} needs a list as its tool_calls")
        content = message.get("content", "" if "tool_calls" in message else None)
        parts = content if isinstance(content, list | tuple) else [content]
        message["content"] = "".join(_text_of(part, place) for part in parts)
        # Templates read the reasoning under either of these two names.
        if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        chat.append(message)
    if (length := sum(len(message["content"]) for message in chat)) > MAX_TEXT_BYTES:
        raise ArgumentError(
            f"{name} is too long: it has {length:,} characters, and the limit for one text is "
            f"{MAX_TEXT_BYTES >> 20} MiB of UTF-8"
        )
    return chat


def _text_of(part: Any, place: str) -> str:
    if isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS:
        part = part.get("text")
    if not isinstance(part, str):
        raise ArgumentError(
            f"{place} needs a string or a list of text parts as its content; "
            "images and other media are not supported"
        )
    return part


def _check_template_reads(
    template: ChatTemplate, chat: list[Message], options: ChatOptions, name: str
) -> None:
    """Refuses whatever the template would ignore."""
    if options.tools and "tools" not in template.variables:
        raise ArgumentError(f"{name} has tools, but this model's chat template does not read them")
    if "tool_calls" not in template.source and any("tool_calls" in message for message in chat):
        raise ArgumentError(
            f"{name} has tool_calls, but this model's chat template does not read them"
        )
    for key in options.template_kwargs or {}:
        if key not in template.variables:
            raise ArgumentError(
                f"chat_template_kwargs has {key!r:.60}, which this model's chat template "
                "does not read"
            )


def _escape(value: Any, control: ControlTokens, reply: bool = False) -> Any:
    """A copy of JSON data with the control tokens in its strings escaped."""
    value = as_python(value)
    if isinstance(value, str):
        return control.escape(value, reply)
    if isinstance(value, Mapping):
        return {_escape(k, control): _escape(v, control, reply) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, control, reply) for item in value]
    return value


class _Arguments(dict[str, Any]):
    """A tool call's arguments, given as JSON text. Templates want either an object or the text."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, other: str) -> str:
        return self._text + other

    def __radd__(self, other: str) -> str:
        return other + self._text


def _adapt_tool_calls(chat: list[Message], template: ChatTemplate) -> list[Message]:
    """The chat, with tool calls in OpenAI's form put into the form that the template expects."""
    adapted = []
    for message in chat:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(_parse_arguments, message["tool_calls"]))}
            if not message["content"] and _TESTS_NULL_CONTENT.search(template.source):
                message["content"] = None  # DeepSeek's template writes calls only beside a null.
        adapted.append(message)
    return adapted


def _parse_arguments(call: Any) -> Any:
    match call:
        case {"function": function}:
            return {**call, "function": _parse_arguments(function)}
        case {"arguments": str(text)}:
            # A model may have written arguments that are not a JSON object. They stay text.
            with contextlib.suppress(ValueError):
                if isinstance(values := json.loads(text), dict):
                    return {**call, "arguments": _Arguments(values, text)}
    return call
