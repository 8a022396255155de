"""The benchmarks behind `moejax bench`. Each yields rows, which are dictionaries."""

from typing import Any

Row = dict[str, Any]
