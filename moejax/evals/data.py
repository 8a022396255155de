"""Finds and reads a data set's files, in a folder or on the Hugging Face Hub."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from moejax import files
from moejax_checkpoints.errors import brief
from moejax_kernels.errors import ArgumentError

Row = tuple[str, dict[str, Any]]  # A place, such as "test.jsonl, line 3", and the fields there.
_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv")


def as_path(data: Any) -> Path:
    """The file or folder that the caller named."""
    if not isinstance(data, str | os.PathLike):
        raise ArgumentError(f"data must be the path of a file or folder; got {data!r:.60}")
    if not os.path.exists(path := Path(data).expanduser()):
        raise ArgumentError(f"there is no file or folder {path}")
    return path


def locate(data: Any, task: str, repository: str, patterns: Sequence[str]) -> Path:
    """`data`, or its folder named for the task; or without `data`, a download from the Hub."""
    if data is not None:
        path = as_path(data)
        return path / task if (path / task).is_dir() else path
    _parquet()
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, repo_type="dataset", allow_patterns=list(patterns)
            )
        )
    except Exception as error:  # The client passes on its HTTP library's errors, too.
        raise ArgumentError(
            f"cannot download {repository}, so give a local copy as data: {brief(error)}"
        ) from error


def find(path: Path, split: str) -> dict[str, list[Path]]:
    """A split's files by the name of their part, which may be "".

    They may lie as `test.jsonl`, `NAME_test.csv`, `test/NAME.csv` or, as on the Hub,
    `NAME/test-00000-of-00001.parquet`. A `path` that is a file is the test split, and the others
    are looked for beside it.
    """
    if path.is_file() and split == "test":
        return {re.sub(r"[_-]?test$", "", path.stem): [path]}
    folder = path.parent if path.is_file() else path
    folder = folder.parent if folder.name == "test" else folder
    parts: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("[!.]*/*")]):
        if file.suffix.lower() not in _SUFFIXES or file.name.startswith("."):
            continue
        above = "" if file.parent == folder else file.parent.name
        if match := re.fullmatch(rf"(?:(.+)[_-])?{split}(-\d+-of-\d+.*)?", file.stem):
            name = match[1] or ("" if above == split else above)
        elif above == split:
            name = file.stem
        else:
            continue
        if name in parts and not (match and match[2] and parts[name][0].suffix == file.suffix):
            raise ArgumentError(f"{parts[name][0]} and {file} both hold the {split} split")
        parts.setdefault(name, []).append(file)
    return parts


def read_rows(paths: Sequence[Path], columns: Sequence[str]) -> Iterator[Row]:
    """The rows of JSONL, JSON, parquet or CSV files. A CSV with no header has `columns`."""
    for path in paths:
        suffix = path.suffix.lower()
        if suffix == ".csv":
            rows = _csv_rows(path, columns)
        else:
            rows = _parquet_rows(path) if suffix == ".parquet" else files.read_records(path)
        for place, fields in rows:
            if not isinstance(fields, dict):
                raise ArgumentError(f"{path}, {place}: it must be an object")
            yield f"{path}, {place}", fields


def text_field(row: Row, key: str) -> str:
    place, fields = row
    if not isinstance(value := fields.get(key), str) or not value.strip():
        raise ArgumentError(f"{place}: {key} must be a string with text in it; got {value!r:.60}")
    return value


def _csv_rows(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    reader, first = csv.reader(io.StringIO(files.read_text(path))), True
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            names = [cell.strip().lower() for cell in cells]
            if first and {"question", "answer"} <= set(names):
                columns = names
            elif len(cells) != len(columns):
                raise csv.Error(f"it has {len(cells)} fields, not {len(columns)}")
            else:
                yield f"line {reader.line_num}", dict(zip(columns, cells, strict=True))
            first = False
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {reader.line_num}: {error}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    parquet = _parquet()
    try:
        rows = parquet.ParquetFile(path).read().to_pylist()
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {path}: {brief(error)}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet() -> Any:
    try:
        from pyarrow import parquet
    except ImportError:
        raise ArgumentError(
            "parquet files, which the Hub serves, need pyarrow: install it, or moejax's eval extra"
        ) from None
    return parquet
