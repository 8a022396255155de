"""The flags that several commands share. Most are the fields of `LoadOptions`, with dashes."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moejax.loading.options import LoadOptions
from moejax.utils import files, progress
from moejax_kernels.errors import ArgumentError, brief
from moejax_models.parallel.mesh import Parallel

Command = Callable[..., None]
# The options that decide the weights' shapes and formats on each device.
WEIGHT_OPTIONS = "quantize", "exclude", "fold_scales", "parallel", "revision"
Json = Annotated[bool, Option("--json", help="Print one JSON object on each line.")]
Tools = Annotated[
    Path | None, Option(help="A JSON file with the list of tools that a chat may call.")
]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(metavar="JSON", help='Variables for the chat template: {"enable_thinking": false}.'),
]


def parse_tools(flag: Path | None) -> list[dict[str, Any]] | None:
    """The tools in a file: a JSON array, one per line, or an object with the key "tools"."""
    if flag is None:
        return None
    tools = [tool for _, tool in files.read_records(flag.expanduser())]
    if len(tools) == 1 and isinstance(tools[0], dict) and "tools" in tools[0]:
        tools = tools[0]["tools"]
    if not tools or not isinstance(tools, list) or not all(isinstance(t, dict) for t in tools):
        raise ArgumentError(f"--tools takes a file with a list of JSON objects; {flag} is not one")
    return tools


def parse_chat_template_kwargs(flag: str | None) -> dict[str, Any] | None:
    if flag is None:
        return None
    advice = """--chat-template-kwargs takes a JSON object, such as '{"enable_thinking": false}'"""
    try:
        kwargs = json.loads(flag)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{advice}; got {flag!r:.60} ({brief(error)})") from None
    if not isinstance(kwargs, dict):
        raise ArgumentError(f"{advice}; got {flag!r:.60}")
    return kwargs


def _parse_backend(flag: str) -> str | dict[str, str]:
    """A name as it is, or "operation=name,..." as a dictionary."""
    if "=" not in flag:
        return flag
    pairs = [[part.strip() for part in pair.split("=")] for pair in flag.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError(f"--backend takes a name, or operation=name pairs; got {flag!r}")
    return dict(pairs)


# The options whose flags have another type than in Python, each with that type and its parser.
_CONVERTED: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "exclude": (list[str] | None, lambda flag: flag or ()),
    "top_blocks": (str | None, lambda flag: int(flag) if flag and flag.isdecimal() else flag),
    "backend": (str, _parse_backend),
    "tuning": (str | None, lambda flag: flag),
    "draft": (str | None, lambda flag: flag),
    "draft_layers": (list[int] | None, lambda flag: flag or None),
}
_PARALLEL = {
    "tensor": "The number of devices that each expert is sharded over.",
    "expert": "The number of groups that the experts are divided into.",
}
_NO_PROGRESS = inspect.Parameter(
    "no_progress",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("--no-progress", help="Show no progress on stderr.")],
)


def _flags(field: dataclasses.Field[Any]) -> list[inspect.Parameter]:
    """The flag for one of the options. The option `parallel` has two."""

    def flag(name: str, kind: Any, default: Any, help: str, *more: str) -> inspect.Parameter:
        dashed = name.replace("_", "-")
        spelling = f"--{dashed}/--no-{dashed}" if kind == bool | None else f"--{dashed}"
        annotation = Annotated[kind, Option(spelling, *more, help=help)]
        only = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, only, default=default, annotation=annotation)

    if field.name == "parallel":
        return [flag(name, int, 1, help, f"--{name}-parallel") for name, help in _PARALLEL.items()]
    kind = _CONVERTED[field.name][0] if field.name in _CONVERTED else field.type
    default = None if field.default == () else field.default
    return [flag(field.name, kind, default, field.metadata["help"])]


def with_load_flags(*names: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each named option, or for all, and passes it their `options`."""
    fields = [one for one in dataclasses.fields(LoadOptions) if one.name in names or not names]

    def decorate(command: Command) -> Command:
        added = [*(flag for field in fields for flag in _flags(field)), _NO_PROGRESS]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            values = {flag.name: given.pop(flag.name) for flag in added}
            if values.pop(_NO_PROGRESS.name):
                progress.show_progress(False)
            values |= {key: _CONVERTED[key][1](values[key]) for key in values.keys() & _CONVERTED}
            parallel = Parallel(**{key: values.pop(key) for key in values.keys() & _PARALLEL})
            command(LoadOptions(**values, parallel=parallel), **given)

        _, *own = inspect.signature(command).parameters.values()
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {flag.name: flag.annotation for flag in (*own, *added)}
        return run

    return decorate
