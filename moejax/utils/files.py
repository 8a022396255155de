"""Reads text files as people save them, and replaces files in one step."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from moejax_checkpoints.hub import decode_text
from moejax_kernels.errors import ArgumentError, brief

# Legal in JSON, but some readers end a line there, or a terminal obeys them.
_AWKWARD = re.compile("[\x7f-\x9f\u2028\u2029]")
_VALUE_START = re.compile(r"[^\s\ufeff]")  # Files joined by `cat` have a BOM between their lines.


def read_text(path: Path) -> str:
    """A file in any Unicode encoding, without its BOM and with newlines as Python has them."""
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ArgumentError(f"{path}, line {line}: not {error.encoding.upper()}") from None


def numbered_lines(text: str) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each after its place: "line 3"."""
    return ((f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """The values of a JSONL file or of a JSON array, each after its place.

    A value may span several lines, as `jq` writes them.
    """
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while match := _VALUE_START.search(text, end):
        is_first = end == 0
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_array = is_first and text[start] == "["
            raise ArgumentError(
                f"{path}, line {error.lineno if is_array else line}: not JSON ({error.msg}: line "
                f"{error.lineno}, column {error.colno})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{path}, line {line}: {brief(error)}") from None
        if is_first and isinstance(value, list) and not _VALUE_START.search(text, end):
            yield from ((f"item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def json_line(value: Any) -> bytes:
    """A line of a JSONL file, in UTF-8."""
    text = json.dumps(value, ensure_ascii=False)
    text = _AWKWARD.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"


def flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path, suffix: str = "partial") -> Iterator[IO[bytes]]:
    """A file that becomes `path` once it is whole. An interruption leaves the old one.

    Writers that may be at work together each need a `suffix` of their own.
    """
    partial = path.with_name(f".{path.name}.{suffix}")
    try:
        with partial.open("wb") as file:
            yield file
            flush(file)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
