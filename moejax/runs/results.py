"""A run's output file, which the user may move, edit or save again at any time.

While a run lasts, its results are also kept in a journal: a temporary file with no name, which
nothing else can change. The output is written again from the journal when it is found changed.
"""

import contextlib
import io
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from moejax.completion import Completion
from moejax.runs.prompt_file import Item
from moejax.runs.record import RunRecord, record_path
from moejax.utils import files
from moejax.utils.progress import say
from moejax_kernels.errors import ArgumentError

Key = tuple[int, int]  # An item's index, and the number of a sample.

_FIELDS = (
    "id", "sample", "text", "token_ids", "finish_reason", "logprobs", "top_logprobs",
    "acceptance_rate", "error",
)  # fmt: skip
_LINE_START = '{"id": '


class Results:
    """The results of a run over `items`, and their output file at `path`."""

    def __init__(self, path: Path, items: Sequence[Item], journal: IO[bytes]) -> None:
        self.path, self._items, self._journal = path, items, journal
        self._offsets: dict[Key, int] = {}  # Where each result's line is in the journal.
        self._known_lines: set[int] = set()  # Hashes of lines that a rewrite would not lose.
        self._size = 0  # The output's size, as this run left it.
        self._record: RunRecord = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def is_started(self) -> bool:
        """Whether the output has any text."""
        return any(_lines(self.path))

    def read_earlier(self) -> None:
        """Takes the results in the output, but for errors and a last line that was cut short."""
        indices = {item.id: index for index, item in enumerate(self._items)}
        first_seen: dict[Key, tuple[int, int]] = {}
        for (number, line), following in itertools.pairwise(
            itertools.chain(_lines(self.path), [(0, "")])
        ):
            self._known_lines.add(hash(line))
            place = f"{self.path}, line {number}"
            try:
                fields = json.loads(line)
                line.encode()  # Raises if the file was saved in an encoding that is not Unicode.
                key = index, sample = indices[fields["id"]], int(fields["sample"])
                failed = fields["finish_reason"] == "error"
                if not 0 <= sample < self._items[index].samples:
                    raise KeyError(sample)
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError) and not following[1]
                if is_cut and _LINE_START.startswith(line[: len(_LINE_START)]):
                    continue
                raise ArgumentError(
                    f"{place}: this run did not write that; it writes one result a line, as JSON "
                    "in UTF-8; correct or delete the line to resume"
                ) from None
            if failed:
                continue
            content = hash(json.dumps([fields.get("text"), fields.get("token_ids")]))
            earlier, earlier_content = first_seen.setdefault(key, (number, content))
            if content != earlier_content:
                raise ArgumentError(
                    f"{place}: line {earlier} has another result for the same id and sample; "
                    "delete one of them to resume"
                )
            self._keep(key, self._fields(key) | fields if key in self else fields)

    def start(self, record: RunRecord) -> None:
        """Writes the run's record and the results so far. Call this before `add`."""
        self._record = record
        self.rewrite()

    def add(self, key: Key, fields: Mapping[str, Any]) -> None:
        """Appends a result to the output."""
        line = self._keep(key, fields)
        with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) == self._size and record_path(self.path).exists():
                self._size += file.write(line)
                return
        say(f"{self.path} was moved or changed; writing it again with every result.")
        self.rewrite()

    def rewrite(self) -> None:
        """Replaces the output, in one step, by all the results in the order of the input."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(self.path) as output:
            for key in sorted(self._offsets):
                self._journal.seek(self._offsets[key])
                output.write(self._journal.readline())
            self._size = output.tell()
            self._set_aside_if_edited()
            with files.replacing(record_path(self.path)) as record:
                record.write(json.dumps(self._record, indent=1).encode() + b"\n")

    def _keep(self, key: Key, fields: Mapping[str, Any]) -> bytes:
        """Puts a result and its item's extra columns in the journal, and returns its line."""
        item = self._items[key[0]]
        identifiers = {"id": item.id, "sample": key[1]}
        result = {**identifiers, **fields} | identifiers
        for name, value in output_columns(item.extras).items():
            if name not in result or value not in (None, ""):  # The user may have filled a blank.
                result[name] = value
        line = files.json_line(result)
        self._offsets[key] = self._journal.seek(0, os.SEEK_END)
        self._journal.write(line)
        self._known_lines.add(hash(line.decode().strip()))
        return line

    def _fields(self, key: Key) -> dict[str, Any]:
        self._journal.seek(self._offsets[key])
        return json.loads(self._journal.readline())

    def _set_aside_if_edited(self) -> None:
        """Gives the output another name if it holds anything that the journal does not."""
        if any(hash(line) not in self._known_lines for _, line in _lines(self.path)):
            names = (
                self.path.with_stem(f"{self.path.stem}.edited-{n}") for n in itertools.count(1)
            )
            copy = next(name for name in names if not os.path.lexists(name))
            self.path.rename(copy)
            say(f"{self.path} was edited during the run; that version is now {copy.name}.")


def result_fields(done: Completion) -> dict[str, Any]:
    """What a line of the output has of a completion."""
    names = ["text", "token_ids", "finish_reason"]
    names += ["logprobs", "top_logprobs"] if done.top_logprobs is not None else []
    names += ["acceptance_rate"] if done.drafted else []
    return {name: getattr(done, name) for name in names}


def output_columns(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Extra columns under their names in the output: "text" is taken, and becomes "input_text"."""
    renamed = {}
    for key, value in extras.items():
        name = key
        while name in _FIELDS or (name != key and name in extras):
            name = f"input_{name}"
        renamed[name] = value
    return renamed


@contextlib.contextmanager
def open_results(path: Path, items: Sequence[Item]) -> Iterator[Results]:
    """Opens a run's output, and keeps any other run from writing there meanwhile."""
    if path.exists() and not path.is_file():
        raise ArgumentError(f"the output must be a file, and {path} is not")
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0),
            tempfile.TemporaryFile(dir=path.parent) as journal,
        ):
            yield Results(path, items, journal)
    except filelock.Timeout:
        raise ArgumentError(f"another run is writing {path}") from None
    except OSError as error:
        raise ArgumentError(f"the run to {path} stopped: {error}") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The number and text of each line that is not blank; none if there is no such file.

    Bytes that are not UTF-8 become lone surrogates, since a run may be cut inside a character.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        for number, line in enumerate(io.TextIOWrapper(file, encoding, errors), 1):
            if line := line.strip(" \t\n\ufeff\0"):  # A power cut can leave zeros at the end.
                yield number, line
