"""Tuning tables: the plans that were fastest on one kind of GPU. docs/tuning.md has the format."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Annotated, Any, NamedTuple

import msgspec

from moejax_kernels.errors import ArgumentError, check_choice, reported_as
from moejax_kernels.gemm import SCALINGS, Numerics, plans
from moejax_kernels.gemm.plans import GemmPlan, GemmProblem, TileConfig
from moejax_kernels.powers import next_power_of_2
from moejax_kernels.quantization.formats import FORMATS

VERSION = 1


class Entry(NamedTuple):
    """A plan, and its time in microseconds."""

    plan: GemmPlan
    us: float


def bucket(problem: GemmProblem) -> GemmProblem:
    """An entry serves its power of two of tokens, and the counts down to the one before.

    In int4, it serves groups of every size.
    """
    numerics = problem.numerics._replace(group=None)
    return problem._replace(numerics=numerics, tokens=next_power_of_2(problem.tokens))


class TuningTable:
    """What `moejax tune` found on one kind of GPU. Read one with `TuningTable.from_json`."""

    def __init__(self, device: str, entries: Mapping[GemmProblem, Entry]) -> None:
        self.device, self._entries = device, dict(entries)
        self._hash = hash((device, frozenset(self._entries.items())))

    def __hash__(self) -> int:  # A table is a static argument of compiled programs.
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TuningTable) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TuningTable({self.device!r}, {len(self._entries)} entries)"

    def get(self, problem: GemmProblem) -> Entry | None:
        return self._entries.get(bucket(problem))

    def with_entry(self, problem: GemmProblem, entry: Entry) -> "TuningTable":
        return TuningTable(self.device, self._entries | {bucket(problem): entry})

    def to_json(self) -> str:
        """The table as text, with one entry on each line."""
        lines = ",\n".join(json.dumps(_to_fields(*item)) for item in self._entries.items())
        head = f'"version": {VERSION}, "device": {json.dumps(self.device)}'
        return f'{{{head}, "entries": [\n{lines}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> "TuningTable":
        """Reads a table. It refuses any plan that would not give a correct result."""
        failures = ValueError, RecursionError, msgspec.ValidationError
        with reported_as(ArgumentError, "this is not a valid tuning table", *failures):
            values = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if (version := msgspec.convert(values, _Versioned).version) == VERSION:
                table = msgspec.convert(values, _StoredTable)
                return cls(table.device, dict(entry.parse() for entry in table.entries))
        raise ArgumentError(f"the table has version {version}, and this moejax reads {VERSION}")


def file_name(device: str) -> str:
    return f"tuning-{re.sub('[^a-z0-9]+', '-', device.lower())}.json"


@functools.cache
def shipped(device: str) -> TuningTable | None:
    """The table that moejax comes with for this kind of GPU, if there is one."""
    file = resources.files(__package__) / "tables" / file_name(device)
    return TuningTable.from_json(file.read_bytes()) if file.is_file() else None


def _to_fields(problem: GemmProblem, entry: Entry) -> dict[str, Any]:
    format, scaling, _ = problem.numerics
    key = {"shape": problem.shape, "top_k": problem.top_k, "format": format, "scaling": scaling}
    return key | {"tokens": problem.tokens, **dataclasses.asdict(entry.plan), "us": entry.us}


_Positive = Annotated[int, msgspec.Meta(gt=0)]


class _StoredEntry(msgspec.Struct):
    """An entry of version 1. Making one checks that its kernel can compute with these settings."""

    shape: Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=2, max_length=3)]
    top_k: _Positive
    format: str
    scaling: str | None
    tokens: _Positive
    kernel: str
    rows: int
    configs: tuple[dict[str, int], ...]
    us: float

    def parse(self) -> tuple[GemmProblem, Entry]:
        numerics = Numerics(self.format, self.scaling)
        plan = GemmPlan(self.kernel, self.rows, tuple(TileConfig(**one) for one in self.configs))
        return GemmProblem(self.shape, self.top_k, numerics, self.tokens), Entry(plan, self.us)

    def __post_init__(self) -> None:
        problem, (plan, _) = self.parse()
        check_choice("format", self.format, ("bfloat16", *FORMATS))
        check_choice("scaling", self.scaling, SCALINGS)
        if bucket(problem) != problem:
            raise ValueError(f"tokens must be a power of two; got {self.tokens}")
        check_choice("kernel", self.kernel, (*plans.kernels(problem), "mosaic", "xla"))
        check_choice("rows", self.rows, plans.row_choices(self.kernel))
        gemms = 0 if plan.backend != "triton" else 1 if problem.is_linear else 2
        check_choice("the number of configs", len(self.configs), (gemms,))
        for config in plan.configs:
            for name, values in plans.config_choices(problem, self.kernel).items():
                check_choice(name, getattr(config, name), values)


class _Versioned(msgspec.Struct):
    version: int


class _StoredTable(_Versioned):
    device: str
    entries: list[_StoredEntry]
