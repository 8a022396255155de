"""A run's output file, and the record beside it that lets the run resume. See docs/runs.md."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from moejax.files import flush, json_line, replacing
from moejax_kernels.errors import ArgumentError

VERSION = 1
Key = tuple[str | int, int]  # An id and a sample.


class Results:
    """An output file that is open for a run of `keys`. `done` has the place of each whole line."""

    def __init__(self, path: Path, keys: Sequence[Key]) -> None:
        self.path, self._keys, self.done = path, keys, dict[Key, tuple[int, int]]()
        known, start = set(keys), 0
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line.strip() and (key := self._finished(line, number, known)):
                    self.done[key] = start, len(line)
                start += len(line)

    def _finished(self, line: bytes, number: int, known: set[Key]) -> Key | None:
        """The line's key; or None if it is to be run again, being an error or cut short."""
        try:
            fields = json.loads(line)
            key, failed = (fields["id"], fields["sample"]), fields["finish_reason"] == "error"
            if key in known and key not in self.done:
                return None if failed else key
        except (ValueError, KeyError, TypeError, RecursionError):
            if not line.endswith(b"\n"):
                return None
        raise ArgumentError(
            f"{self.path}, line {number}: this run did not write that; delete the line to resume"
        )

    def add(self, key: Key, fields: Mapping[str, Any]) -> None:
        line = json_line({"id": key[0], "sample": key[1], **fields})
        with self.path.open("ab") as file:
            self.done[key] = file.tell(), len(line)
            file.write(line)

    def tidy(self) -> None:
        """Replaces the file, in one step, by its finished lines in the order of the input."""
        places = {}
        with self.path.open("rb") as old, replacing(self.path) as new:
            for key in filter(self.done.__contains__, self._keys):
                old.seek(self.done[key][0])
                line = old.read(self.done[key][1]).removeprefix(b"\xef\xbb\xbf").strip() + b"\n"
                places[key] = new.tell(), len(line)
                new.write(line)
        self.done = places


@contextlib.contextmanager
def open_results(path: Path, keys: Sequence[Key], run: Mapping[str, Any]) -> Iterator[Results]:
    """Starts or resumes `run`, and keeps any other from writing there meanwhile."""
    path = path.resolve()
    record = path.with_name(f"{path.name}.run.json")
    if path.exists() and not path.is_file():
        raise ArgumentError(f"the output must be a file, and {path} is not")
    if _has_text(path) and not record.exists():
        raise ArgumentError(
            f"{path} exists, with no {record.name} to resume by; name another output"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with record.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            if _has_text(path):
                _check_same(file.read(), run, record, path)
            else:
                file.truncate()
                file.write(json.dumps({"version": VERSION, **run}, indent=1).encode() + b"\n")
                flush(file)
            yield Results(path, keys)
    except BlockingIOError:
        raise ArgumentError(f"another run is writing {path}") from None
    except OSError as error:
        raise ArgumentError(f"the run to {path} stopped: {error}") from error


def _check_same(text: bytes, run: Mapping[str, Any], record: Path, path: Path) -> None:
    try:
        earlier = json.loads(text)
        version = earlier["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ArgumentError(f"{record} is not the record of a run; name another output") from None
    if version != VERSION:
        raise ArgumentError(f"{record} has version {version!r}, and this moejax reads {VERSION}")
    for name, value in json.loads(json.dumps(run)).items():
        if earlier.get(name) != value:
            was, flag = json.dumps(earlier.get(name)), name.replace("_", "-")
            what = f"--{flag} {was}, not {json.dumps(value)}"
            what = f"another {name}" if name in ("model", "input") else what
            raise ArgumentError(f"{path} was begun with {what}; name another output, or delete it")


def _has_text(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
