"""Reads users' files of records: JSONL, a JSON array, CSV or TSV, and parquet."""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from moejax.utils import files
from moejax_kernels.errors import ArgumentError, reported_as

Format = Literal["json", "csv", "parquet"]
FileRecord = tuple[str, dict[str, Any]]  # A place, such as "line 3", and the fields there.
Row = tuple[str, list[str]]  # A place and the cells there.

_FORMATS: dict[str, Format] = {
    ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv",
    ".parquet": "parquet",
}  # fmt: skip
_PACKED = (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zst", ".zip", ".arrow")
_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS, _SAMPLE_ROWS = 2**20, 50  # How much of a file decides its separator.
_MAX_TITLE_ROWS = 10

# The csv module's own limit of 131,072 characters in a cell is less than a long prompt.
_MAX_CELL_CHARACTERS = 2**31 - 1


class _Dialect(NamedTuple):
    separator: str
    padded: bool  # Whether a space follows every separator, as in "question, answer".


def format_of(path: Path) -> Format | None:
    """The format that the file's name gives, looking past a `.txt` that an editor added."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".txt")).suffix)


def read_records(
    path: Path,
    names: Collection[str],
    *,
    required: Collection[str] | None = None,
    headerless: Sequence[str] | None = None,
    file_format: Format | None = None,
) -> Iterator[FileRecord]:
    """Yields each record of a file with its place. Errors name the file and the place.

    Args:
        path: the file.
        names: the keys that the caller knows. A key that differs from one of them only in letter
            case, spaces, hyphens or underscores is spelled as in `names`; other keys are kept.
            A CSV's header is the row near its top that has the most of them.
        required: if given, only these names count in finding the header.
        headerless: the columns of a CSV in which no header is found. Without this, such a file
            is refused.
        file_format: by default `format_of(path)`, or else JSON.

    The values of a CSV are strings, and an empty cell is "".
    """
    if path.suffix.lower() in _PACKED:
        raise ArgumentError(
            f"{path}: {path.suffix} files are not read; save or unpack it as JSONL, CSV or parquet"
        )
    file_format = file_format or format_of(path) or "json"
    spellings = {_fold(name): name for name in names}
    if file_format == "csv":
        yield from _csv_records(path, spellings, required or names, headerless)
        return
    for place, fields in _parquet(path) if file_format == "parquet" else files.read_records(path):
        if not isinstance(fields, dict):
            raise ArgumentError(f"{path}, {place}: it must be an object; got {fields!r:.60}")
        keys = _respell(fields, spellings, f"{path}, {place}")
        yield place, dict(zip(keys, fields.values(), strict=True))


def read_rows(path: Path) -> list[Row]:
    """The rows of a CSV or TSV that are not empty, with any title and header among them."""
    text = files.read_text(path)
    return _parse(path, text, _dialect_by_shape(text))


def has_header(text: str, names: Collection[str]) -> bool:
    """Whether `text` starts like a CSV or TSV whose header has one of `names`."""
    return _find_header(text, {_fold(name) for name in names}) is not None


def import_parquet() -> Any:
    """The module `pyarrow.parquet`, which is an optional dependency."""
    try:
        from pyarrow import parquet
    except ImportError:
        raise ArgumentError(
            "parquet files need pyarrow: install it, or moejax's eval extra"
        ) from None
    return parquet


@functools.lru_cache(maxsize=1024)
def _fold(key: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", key).casefold()


def _respell(keys: Iterable[str], spellings: dict[str, str], where: str) -> list[str]:
    """Spells the known keys as the caller does. Raises if two keys mean the same."""
    written: dict[str, str] = {}
    for key in keys:
        name = spellings.get(_fold(key), key)
        if name in written:
            raise ArgumentError(
                f"{where}: {written[name]!r:.60} and {key!r:.60} name the same column; rename one"
            )
        written[name] = key
    return list(written)


def _parquet(path: Path) -> Iterator[FileRecord]:
    parquet = import_parquet()
    from pyarrow import ArrowException

    with reported_as(ArgumentError, f"cannot read {path}", OSError, ValueError, ArrowException):
        rows = parquet.ParquetFile(path).read().to_pylist()
    for number, row in enumerate(rows, 1):
        if any(value is not None for value in row.values()):
            yield f"row {number}", {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives all of a column's objects the same keys, and fills those they lacked with null.

    A chat template would write those keys into the prompt, so they are dropped again.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _csv_records(
    path: Path,
    spellings: dict[str, str],
    required: Collection[str],
    headerless: Sequence[str] | None,
) -> Iterator[FileRecord]:
    text = files.read_text(path)
    header: list[str] = []
    if found := _find_header(text, {_fold(name) for name in required}):
        dialect, titles = found
        (place, header), *rows = _parse(path, text, dialect)[titles:]
        header = _trim(header, 0)
        # pandas writes its index first, under an empty name.
        titled = [cell.strip() or f"column {n}" for n, cell in enumerate(header, 1)]
        columns: Sequence[str] = _respell(titled, spellings, f"{path}, {place}")
    else:
        rows = _parse(path, text, _dialect_by_shape(text))
        if rows and headerless is None:
            place, cells = rows[0]
            raise ArgumentError(
                f"{path} has no header with any of {', '.join(required):.100}; "
                f"its {place} is {cells!r:.100}"
            )
        columns = headerless or ()
    for place, cells in rows:
        cells = _trim(cells, len(columns))
        if len(cells) != len(columns):
            raise ArgumentError(
                f"{path}, {place}: it has {len(cells)} fields, not {len(columns)} "
                f"({', '.join(columns):.100}); text with a separator or line break needs quotes"
            )
        if len(columns) == 1 or cells != header:  # Files that were joined repeat their header.
            yield place, dict(zip(columns, cells, strict=True))


def _trim(cells: list[str], width: int) -> list[str]:
    """Drops the empty cells past `width`, which spreadsheets add to rows."""
    end = len(cells)
    while end > width and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _find_header(text: str, known: Collection[str]) -> tuple[_Dialect, int] | None:
    """The dialect and row that give the most `known` names; None if no row has one.

    The row is given as the number of title rows above it.
    """
    best, found = (0, 0), None
    for separator in _SEPARATORS:
        rows = _sample(text, _Dialect(separator, padded=True))
        for index, cells in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
            score = sum(len(cell) < 100 and _fold(cell) in known for cell in cells), _filled(cells)
            if score[0] and score > best and all(_is_title(row, cells) for row in rows[:index]):
                best, found = score, (separator, index)
    if found is None:
        return None
    separator, index = found
    rows = _sample(text, _Dialect(separator, padded=False))[index:]
    if len(rows[0]) == 1:
        # One column has no separator, so a comma in a cell is text whether it is quoted or not.
        return _Dialect("\0", padded=False), index
    return _Dialect(separator, _is_padded(rows[:1])), index


def _is_title(row: list[str], header: list[str]) -> bool:
    return _filled(row) < max(_filled(header), 2) or row[0].startswith("#")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_padded(rows: list[list[str]]) -> bool:
    return all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell)


def _dialect_by_shape(text: str) -> _Dialect:
    """The dialect under which the most rows have the same number of cells, and more than one."""

    def agreement(separator: str) -> tuple[int, int]:
        rows = _sample(text, _Dialect(separator, padded=True))
        widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(_SEPARATORS, key=agreement)
    return _Dialect(separator, _is_padded(_sample(text, _Dialect(separator, padded=False))))


def _reader(text: str, dialect: _Dialect, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    separator, padded = dialect
    return csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=strict
    )


def _sample(text: str, dialect: _Dialect) -> list[list[str]]:
    """The first rows that are not empty, read leniently since the dialect may be wrong."""
    rows = filter(_filled, _reader(text[:_SAMPLE_CHARACTERS], dialect, strict=False))
    return list(itertools.islice(rows, _SAMPLE_ROWS))


def _parse(path: Path, text: str, dialect: _Dialect) -> list[Row]:
    """Every row that is not empty, with the line where it starts."""
    reader, rows, line = _reader(text, dialect, strict=True), [], 1
    try:
        for cells in reader:
            if _filled(cells):
                rows.append((f"line {line}", cells))
            line = reader.line_num + 1
    except csv.Error:
        raise ArgumentError(
            f"{path}, line {line}: a quote is not closed where its field ends; a field that starts "
            'with " must end with one, and a quote inside it is written twice'
        ) from None
    return rows
