"""Markdown tables of rows, and the numbers in them."""

import re


def table(rows, columns):
    """A line for each row. `columns` maps each heading to a function of the row."""
    columns = _with_device(rows, columns)
    return _lines(columns, [[cell(row) for cell in columns.values()] for row in rows])


def pivot(rows, labels, heading, cell):
    """A line for the rows with equal `labels`, and a column for each `heading(row)`."""
    labels, cells = _with_device(rows, labels), {}
    headings = list(dict.fromkeys(map(heading, rows)))
    for row in rows:
        line = tuple(label(row) for label in labels.values())
        cells.setdefault(line, {})[heading(row)] = cell(row)
    lines = [[*line, *(own.get(name, "") for name in headings)] for line, own in cells.items()]
    return _lines([*labels, *headings], lines)


def number(value):
    """Such as "9.4", "35.9", "897" or "4,662"; and nothing for None."""
    if value is None:
        return ""
    return f"{value:,.1f}" if isinstance(value, float) and value < 100 else f"{value:,.0f}"


def percent(fraction):
    return "" if fraction is None else f"{fraction:.0%}"


def relative(error):
    """Such as "0.0055" or "0.030"."""
    return f"{error:#.2g}"


def device(row):
    """Such as "H100", for "NVIDIA H100 80GB HBM3"."""
    return re.sub(r"^NVIDIA (\S+).*", r"\1", row["device"])


def _with_device(rows, columns):
    return {"Card": device} | columns if len(set(map(device, rows))) > 1 else columns


def _lines(headings, lines):
    headings = list(headings)
    head, *body = ("| " + " | ".join(map(str, line)) + " |" for line in [headings, *lines])
    return "\n".join([head, "|---" * len(headings) + "|", *body])
