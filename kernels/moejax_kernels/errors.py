"""The root of moejax's errors. It sits in the lowest layer so that every layer can raise it."""

import math
import numbers


class MoejaxError(Exception):
    """A problem that the caller can mend. The message is one line that names the cause."""


class ArgumentError(MoejaxError, ValueError):
    """An argument has a value, type or shape that the call cannot take."""


class BackendError(MoejaxError):
    """The backend that the caller named cannot run this operation here."""


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raises unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_integer(name: str, value: object, low: int, high: int | None = None) -> None:
    """Raises unless `value` is an integer from `low` to `high`, both included."""
    top = math.inf if high is None else high
    if isinstance(value, numbers.Integral) and type(value) is not bool and low <= int(value) <= top:
        return
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise ArgumentError(f"{name} must be an integer {bounds}; got {value!r}")
