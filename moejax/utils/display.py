"""Lines and tables, as text for a terminal or as HTML for a notebook. Users' text stays text."""

import html
import math
import re
from collections.abc import Iterable, Sequence

Block = str | Sequence[Sequence[str]]  # A line, or a table whose first row is its head.


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Report:
    """The base of results that print as text in a terminal, and as HTML in a notebook."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        lines = ([block] if isinstance(block, str) else _aligned(block) for block in self._blocks())
        return printable("\n".join(line for block in lines for line in block))

    def _repr_html_(self) -> str:
        return as_html(self._blocks())


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey, except tab and newline."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def as_html(blocks: Iterable[Block], align: str = "right") -> str:
    """`align` is for the tables' columns after the first."""

    def row(cells: Sequence[str], tag: str) -> str:
        styles = [f'style="text-align:{side}"' for side in ("left", *[align] * len(cells))]
        pairs = zip(styles, map(escape, cells), strict=False)
        return "<tr>" + "".join(f"<{tag} {style}>{cell}</{tag}>" for style, cell in pairs) + "</tr>"

    def one(block: Block) -> str:
        if isinstance(block, str):
            return f'<p style="white-space:pre-wrap">{escape(block)}</p>'
        head, *rest = zip(*zip(*block, strict=False), strict=True)
        return f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in rest)}</table>"

    body = "".join(map(one, filter(None, blocks)))
    # These classes keep a notebook from setting what lies between dollar signs as maths.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def escape(text: str) -> str:
    return html.escape(printable(text))


def completion(
    text: str | None, token_ids: Sequence[int], logprobs: Sequence[float], finish_reason: str
) -> str:
    perplexity = math.exp(min(-sum(logprobs) / max(len(logprobs), 1), 700))
    footer = f"[{len(token_ids):,} tokens, perplexity {perplexity:.3g}, ended by {finish_reason}]"
    return as_html([" ".join(map(str, token_ids)) if text is None else text, footer])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Only the columns that every row has. The first is set left, and the others right."""
    first, *others = zip(*rows, strict=False)
    columns = [[cell.ljust(max(map(len, first))) for cell in first]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in others]
    return list(map("  ".join, zip(*columns, strict=True)))
