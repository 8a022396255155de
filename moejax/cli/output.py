"""Writes results to stdout."""

import json
import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from moejax.bench import Row
from moejax.utils import progress
from moejax.utils.display import printable


def write(text: str) -> None:
    """Writes text at once: exactly to a file or pipe, and made harmless to a terminal."""
    text, encoding = (
        printable(text) if sys.stdout.isatty() else text,
        sys.stdout.encoding or "utf-8",
    )
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def write_rows(rows: Iterable[Row], total: int | None, as_json: bool) -> None:
    """Writes a benchmark's rows: as JSON lines while they come, or as a table in the end."""
    done = []
    with progress.bar("Timing", total, "case") as bar:
        for row in rows:
            done.append(row)
            if as_json:
                bar.clear()
                write(json.dumps(row) + "\n")
            bar.update()
    if not as_json:
        keys = list(
            dict.fromkeys(key for row in done for key in row if key not in ("op", "device"))
        )
        table = Table(*keys, title=done[0]["device"], box=box.SIMPLE_HEAD)
        for row in done:
            table.add_row(*(str(row.get(key, "")) for key in keys))
        Console(markup=False, width=160).print(table)
