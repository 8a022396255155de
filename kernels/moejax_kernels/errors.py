"""The root of moejax's errors. It sits in the lowest layer so that every layer can raise it."""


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
