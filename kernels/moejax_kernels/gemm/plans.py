"""Which kernel runs a product, and with what tiles: what is possible, and what is usual."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from moejax_kernels.gemm import Numerics, numerics_of
from moejax_kernels.quantized import GROUP, Weight

BACKEND_OF = {"vector": "triton", "tile": "triton", "mosaic": "mosaic", "xla": "xla"}
_VECTOR_TOKENS = 2  # The vector kernel reads a weight again for each token.


class Case(NamedTuple):
    """What a plan is for.

    Attributes:
        shape: a linear weight's [N, K], or the experts' gate's [E, I, H].
        top_k: the experts that a token chooses; 1 for a linear weight.
    """

    shape: tuple[int, ...]
    top_k: int
    numerics: Numerics
    tokens: int

    @classmethod
    def of(cls, weights: Sequence[Weight], fp8: Sequence[bool], tokens: int, top_k: int) -> "Case":
        return cls(tuple(weights[0].shape), top_k, numerics_of(weights[0], fp8[0]), tokens)

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2


@dataclasses.dataclass(frozen=True)
class Config:
    """One Triton launch: outputs a program, inputs a step, warps, loads in flight, parts of K."""

    columns: int
    depth: int
    warps: int
    stages: int = 1
    splits: int = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """A kernel and, for Triton's, the rows of a tile and a config for each product in turn."""

    kernel: str
    rows: int = 1
    configs: tuple[Config, ...] = ()

    @property
    def backend(self) -> str:
        return BACKEND_OF[self.kernel]


def kernels(case: Case) -> tuple[str, ...]:
    """The Triton kernels that can take `case`."""
    vector = case.tokens <= 8 and case.numerics.scaling not in ("row", "fixed")
    return ("vector", "tile") if vector else ("tile",)


def row_choices(kernel: str) -> tuple[int, ...]:
    return (16, 32, 64, 128) if kernel == "tile" else (1,)


def config_choices(case: Case, kernel: str, product: int) -> dict[str, tuple[int, ...]]:
    """The values of each `Config` field that give a right result; some may not fit the GPU."""
    if kernel == "vector":
        sizes = {"columns": (1, 2, 4, 8, 16, 32), "depth": (256, 512, 1024, 2048, 4096, 8192)}
        return sizes | {"warps": (1, 2, 4, 8), "stages": (1,), "splits": (1,)}
    numerics, gated = case.numerics, product == 0 and not case.is_linear
    shares_a_scale = gated and numerics.chained and numerics.scaling is not None
    scaled_by_step = numerics.scaled_rows or numerics.span == GROUP
    return {
        "columns": (GROUP,) if shares_a_scale else (64, 128),
        "depth": (GROUP,) if scaled_by_step else (64, 128, 256),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5, 6, 8),
        "splits": (1, 2, 3, 4, 6, 8) if case.is_linear else (1,),
    }


def usual(case: Case, backend: str) -> Plan:
    """`backend`'s plan where no table has one."""
    if backend != "triton":
        return Plan(backend)
    vector = case.tokens <= _VECTOR_TOKENS and "vector" in kernels(case)
    return usual_vector(case) if vector else usual_tile(case)


def usual_vector(case: Case) -> Plan:
    outputs = case.tokens * case.shape[0 if case.is_linear else 2]
    last = Config(4 if outputs <= 2048 else 8, 2048, 4)
    return Plan("vector", 1, (last,) if case.is_linear else (Config(4, 2048, 4), last))


def usual_tile(case: Case, rows: int | None = None) -> Plan:
    """By default, the smallest tile that holds the rows, up to 64, above which sums spill."""
    # Half as much again as the mean, so that few experts need a second tile and a second read.
    expected = case.tokens * (1 if case.is_linear else 1.5 * case.top_k / case.shape[0])
    rows = rows or (16 if expected <= 16 else 32 if expected <= 32 else 64)
    depth = 64 if case.numerics.bits == 16 else GROUP
    last = Config(128, depth, 4, 3) if rows > 16 else Config(64, depth, 4, 4)
    gated = Config(128, depth, 8 if rows > 16 else 4, 3)
    if case.numerics.planes:  # Widened weights take registers, and their inputs twice the memory.
        gated, last = Config(64, depth, 4, 3), Config(64, depth, 4, 3 if rows > 16 else 4)
    return Plan("tile", rows, (last,) if case.is_linear else (gated, last))
