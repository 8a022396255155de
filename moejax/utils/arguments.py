"""Reads the arguments that may be given in several forms."""

import json
import math
import numbers
from collections.abc import Iterable
from typing import Any

from moejax_kernels.errors import check_integer


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Several values, one value or None, as a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def as_python(value: Any) -> Any:
    """An array as lists, and a NumPy or JAX scalar as Python's own. Any other value is kept."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_json(value: Any) -> Any:
    """A copy in JSON's types, from NumPy's too. A set is sorted, and any other object is text."""

    def convert(other: Any) -> Any:
        if isinstance(other, set | frozenset):
            return sorted(other, key=repr)
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.loads(json.dumps(value, default=convert))


def check_positive(**named: Any) -> None:
    """Raises unless each argument is a positive integer, or several of them."""
    for name, given in named.items():
        for value in as_tuple(given):
            check_integer(name, value, 1)


def as_real(value: Any) -> float:
    """A real number as a float. Anything else becomes NaN, which fails every comparison."""
    return float(value) if isinstance(value, numbers.Real) and type(value) is not bool else math.nan
