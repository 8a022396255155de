"""Reads a file of prompts, and checks all that can be checked without a model."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moejax.engine.runner.params import MAX_SAMPLES, SamplingParams
from moejax.runs import columns
from moejax.text import prompts
from moejax.text.chat import ChatOptions, check_messages
from moejax.utils import files, tables
from moejax_kernels.errors import ArgumentError, check_integer

MAX_RESULTS = 10**8  # For a whole run.

_JSON_PROMPT = re.compile(r'[\s\[]*(\{.*)?"(prompt|messages|token_ids)"\s*:', re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Defaults:
    """The command's flags, which apply wherever a record has no value of its own."""

    settings: SamplingParams
    samples: int
    chat: bool
    chat_options: ChatOptions


@dataclasses.dataclass(frozen=True)
class Item:
    """A prompt with all its arguments.

    Attributes:
        extras: the record's other columns, which are copied into its results.
        place: where the record is in the file, such as "line 3".
    """

    id: str | int
    prompt: prompts.Prompt
    settings: SamplingParams
    samples: int
    chat_options: ChatOptions
    extras: dict[str, Any]
    place: str


def read_items(path: Path, defaults: Defaults) -> list[Item]:
    """The items of a JSONL, JSON, CSV, TSV, parquet or plain text file."""
    items, places = list[Item](), dict[str | int, str]()
    records, from_csv = _records(path), tables.format_of(path) == "csv"
    for place, fields in records:
        try:
            item = _item(*columns.split_columns(fields, from_csv), len(items), place, defaults)
            if item.id in places:
                raise ArgumentError(f"the id {item.id!r:.60} is also that of {places[item.id]}")
        except ArgumentError as error:
            raise ArgumentError(f"{path}, {place}: {error}") from None
        places[item.id] = place
        items.append(item)
    if not items:
        raise ArgumentError(f"{path} has no prompts")
    if (total := sum(item.samples for item in items)) > MAX_RESULTS:
        raise ArgumentError(f"{path} asks for {total:,} results, and the limit is {MAX_RESULTS:,}")
    return items


def _records(path: Path) -> Iterable[tables.FileRecord]:
    """A .txt file has a prompt on each line, unless its name or its first lines say otherwise."""
    if path.suffix.lower() == ".txt" and tables.format_of(path) is None:
        text = files.read_text(path)
        first = itertools.islice(files.numbered_lines(text), 5)
        if not any(_JSON_PROMPT.match(line) for _, line in first):
            if tables.has_header(text, columns.PROMPTS):
                raise ArgumentError(
                    f"{path} starts like a table with a header; name it .csv or .tsv if it is "
                    "one, or else give its prompts as JSONL"
                )
            return ((place, {"prompt": line}) for place, line in files.numbered_lines(text))
    return tables.read_records(path, columns.KNOWN, required=(*columns.PROMPTS, "body"))


def _item(
    arguments: dict[str, Any], extras: dict[str, Any], index: int, place: str, defaults: Defaults
) -> Item:
    if sum(key in arguments for key in columns.PROMPTS) != 1:
        raise ArgumentError(
            f"it needs one of prompt, messages and token_ids; it has {[*arguments, *extras]!r:.200}"
        )
    name, samples = arguments.get("id", index), arguments.get("samples", defaults.samples)
    if type(name) not in (str, int):
        raise ArgumentError(f"id must be a string or an integer; got {name!r:.60}")
    check_integer("samples", samples, 1, MAX_SAMPLES)
    own = {key: arguments[key] for key in columns.SETTINGS if key in arguments}
    settings = dataclasses.replace(defaults.settings, **own)
    prompt, options = _prompt(arguments, defaults.chat), _chat_options(arguments, defaults)
    for key, value in [
        ("system", arguments.get("system")),
        ("tools", options.tools),
        ("chat_template_kwargs", options.template_kwargs),
    ]:
        if value and not isinstance(prompt[0], dict):
            raise ArgumentError(f"{key} needs a chat: give messages, or a prompt with --chat")
    if "system" in arguments:
        prompt = _with_system(prompt, arguments["system"])
    return Item(name, prompt, settings, samples, options, extras, place)


def _prompt(arguments: dict[str, Any], chat: bool) -> Any:
    key = next(key for key in columns.PROMPTS if key in arguments)
    prompt = arguments[key]
    if prompt in ("", []):
        raise ArgumentError(f"{key} is empty")
    if key == "prompt" and isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if chat else prompt
    if key == "token_ids" and isinstance(prompt, list):
        return prompts.check_token_ids(prompt, 2**31, key)
    # Data sets for reinforcement learning keep a chat's messages under "prompt".
    if isinstance(prompt, list) and (key == "messages" or isinstance(prompt[0], dict)):
        check_messages(prompt, key)
        return prompt
    kind = {"prompt": "a string", "messages": "a list of messages", "token_ids": "a list of ids"}
    raise ArgumentError(f"{key} must be {kind[key]}; got {prompt!r:.60}")


def _with_system(messages: list[Any], system: Any) -> list[Any]:
    if not isinstance(system, str):
        raise ArgumentError(f"system must be a string; got {system!r:.60}")
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise ArgumentError("system differs from the system message in messages; keep one of them")
    return messages


def _chat_options(arguments: dict[str, Any], defaults: Defaults) -> ChatOptions:
    """A record's tools replace the flag's, and its template variables are added to the flag's."""
    flags = defaults.chat_options
    own = ChatOptions(arguments.get("tools", flags.tools), arguments.get("chat_template_kwargs"))
    variables = {**(flags.template_kwargs or {}), **(own.template_kwargs or {})}
    return ChatOptions(own.tools or None, variables or None)
