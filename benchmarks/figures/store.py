"""The stored rows: a file of JSON lines for each measurement. Every row names its `device`."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = Path(__file__).with_name("rows")


def read(name):
    """The rows of a measurement, of which there are none if it has never been taken."""
    path = FOLDER / f"{name}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def write(name, rows):
    if not rows:  # Tests that were all skipped succeed, and report nothing.
        raise RuntimeError(f"{name} gave no rows on this machine, so its stored rows were kept")
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
