"""Writes each table into the docs, between `<!-- figures: NAME -->` and `<!-- end -->`."""

import re

from benchmarks.figures import store
from benchmarks.figures.markdown import device
from benchmarks.figures.summary import summary
from benchmarks.figures.tables import TABLES

PAGES = [store.ROOT / "README.md", *sorted(store.ROOT.glob("docs/*.md"))]
MARKED = re.compile(r"<!-- figures: (\S+) -->\n.*?<!-- end -->", re.DOTALL)


def block(name):
    """A table, with its hardware and its command."""
    if name == "summary":
        return summary()
    command, rows = f"`python -m benchmarks.figures take {name}`", store.read(name)
    if not rows:
        return f"This has not been measured. The command is {command}."
    hardware = " and ".join(dict.fromkeys(map(device, rows)))
    return f"{TABLES[name](rows)}\n\nHardware: {hardware}. Command: {command}."


def filled(text):
    return MARKED.sub(lambda at: f"<!-- figures: {at[1]} -->\n{block(at[1])}\n<!-- end -->", text)


def write():
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
