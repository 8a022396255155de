"""A GEMM's plan, which is a kernel and its tiles: the possible plans, and the default ones."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from moejax_kernels import devices
from moejax_kernels.gemm import Numerics, numerics_for_weight
from moejax_kernels.powers import next_power_of_2
from moejax_kernels.quantization.formats import GROUP, Weight

BACKEND_OF = {"vector": "triton", "tile": "triton", "mosaic": "mosaic", "xla": "xla"}
# For a program's loads, by compute capability; on other GPUs, `_MIN_SHARED_BYTES`.
_SHARED_BYTES = {80: 156_000, 90: 220_000, 100: 220_000}
_MIN_SHARED_BYTES = 96_000


class GemmProblem(NamedTuple):
    """The shape, numerics and number of tokens that a plan is chosen for.

    Attributes:
        shape: [N, K] of the linear weights in a launch, or the experts' gate's [E, I, H].
        top_k: the experts that a token chooses; 1 for a linear weight.
    """

    shape: tuple[int, ...]
    top_k: int
    numerics: Numerics
    tokens: int

    @classmethod
    def of(
        cls, weights: Sequence[Weight], fp8: Sequence[bool], tokens: int, top_k: int
    ) -> "GemmProblem":
        shape = tuple(weights[0].shape)
        if len(shape) == 2:
            shape = sum(weight.shape[0] for weight in weights), shape[1]
        return cls(shape, top_k, numerics_for_weight(weights[0], fp8[0]), tokens)

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2

    @property
    def rows(self) -> float:
        """The rows that a matrix multiplies, on average."""
        return self.tokens if self.is_linear else self.tokens * self.top_k / self.shape[0]


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """One Triton launch: a tile's N and K, its warps, its pipeline's stages, and its split-K."""

    columns: int
    depth: int
    warps: int
    stages: int = 1
    splits: int = 1


@dataclasses.dataclass(frozen=True)
class GemmPlan:
    """A kernel and, for Triton's, the rows of a tile and a config for each of its GEMMs."""

    kernel: str
    rows: int = 1
    configs: tuple[TileConfig, ...] = ()

    @property
    def backend(self) -> str:
        return BACKEND_OF[self.kernel]


def kernels(problem: GemmProblem) -> tuple[str, ...]:
    """The Triton kernels that can take `problem`."""
    return ("vector", "tile") if problem.tokens <= 8 else ("tile",)


def row_choices(kernel: str) -> tuple[int, ...]:
    return (8, 16, 32, 64, 128) if kernel == "tile" else (1,)


def config_choices(problem: GemmProblem, kernel: str) -> dict[str, tuple[int, ...]]:
    """The values of each `TileConfig` field that give a right result; some may not fit the GPU."""
    if kernel == "vector":
        sizes = {"columns": (1, 2, 4, 8, 16, 32), "depth": (256, 512, 1024, 2048, 4096, 8192)}
        return sizes | {"warps": (1, 2, 4, 8), "stages": (1, 2, 3, 4), "splits": (1,)}
    by_step = problem.numerics.scaled_per_step
    return {
        "columns": (32, 64, 128) if problem.numerics.scaled_blocks else (32, 64, 128, 256),
        "depth": (GROUP, 2 * GROUP, 4 * GROUP) if by_step else (64, 128, 256, 512),
        "warps": (2, 4, 8, 16),
        "stages": (2, 3, 4, 5, 6, 8),
        "splits": (1, 2, 3, 4, 5, 6, 8) if problem.is_linear else (1,),
    }


def default_plan(problem: GemmProblem, backend: str) -> GemmPlan:
    """A backend's plan for a problem that no tuning table has."""
    if backend != "triton":
        return GemmPlan(backend)
    # The vector kernel reads a matrix again for each row, which only L2 makes up for.
    size = problem.tokens * math.prod(problem.shape)
    rereads = problem.tokens > 1 and (size > 2**24 if problem.is_linear else problem.rows > 1 / 4)
    vector = "vector" in kernels(problem) and problem.top_k <= 16 and not rereads
    return default_vector_plan(problem) if vector else default_tile_plan(problem)


def default_vector_plan(problem: GemmProblem) -> GemmPlan:
    # Upcasting costs so many instructions that a program should reuse its quantized input more.
    wide = problem.numerics.upcast and min(problem.shape[-2:]) >= 2048
    first = TileConfig(16 if wide else 8, 1024, 4, 3)
    if problem.is_linear:
        return GemmPlan("vector", 1, (first,))
    direct = problem.numerics.bits == 8 and not problem.numerics.upcast
    return GemmPlan("vector", 1, (first, TileConfig(8, 2048, 4, 3) if direct else first))


def default_tile_plan(problem: GemmProblem, rows: int | None = None) -> GemmPlan:
    """A plan for the tile kernel. By default, it has the smallest tile that holds the rows."""
    numerics = problem.numerics
    # Half as much again as the mean, so that few experts need a second tile and a second read.
    expected = math.ceil(problem.rows * (1 if problem.is_linear else 1.5))
    # Above 64 rows, a sum that is scaled at each step spills.
    least, most = 8 if numerics.upcast else 16, 64 if numerics.scaled_per_step else 128
    rows = rows or min(max(next_power_of_2(expected), least), most)
    if rows > 32:
        gated, last = TileConfig(128, 128, 8, 3), TileConfig(128, 128, 4, 3)
        if rows > 64:
            last = TileConfig(128 if numerics.scaled_blocks else 256, 128, 8, 3)
    elif numerics.upcast:
        depth = 256 if rows <= 16 else 128
        gated, last = TileConfig(64, depth, 4, 3), TileConfig(128, depth, 4, 3)
    else:  # Memory is fastest when it is asked for 256 bytes of a row at a time.
        depth = 2048 // numerics.bits
        gated, last = TileConfig(128, depth, 4 if rows <= 16 else 8, 3), TileConfig(64, depth, 4, 3)
    if problem.is_linear:
        return GemmPlan("tile", rows, (_fitted(_spread(last, problem, rows), numerics, rows, 1),))
    return GemmPlan(
        "tile", rows, (_fitted(gated, numerics, rows, 2), _fitted(last, numerics, rows, 1))
    )


def _spread(config: TileConfig, problem: GemmProblem, rows: int) -> TileConfig:
    """Gives a linear GEMM enough programs, and enough loads in flight, to keep memory busy."""
    (n, k), numerics, programs = problem.shape, problem.numerics, devices.required_gpu().cores
    if problem.tokens <= 64 and numerics.upcast:  # One program cannot upcast fast enough.
        config, programs = TileConfig(64, 128, 4, 4 if rows <= 32 else 3), 3 * programs
    elif problem.tokens <= 64:
        config = TileConfig(64, 2048 // numerics.bits, 4, 6)
    room = programs / (math.ceil(problem.tokens / rows) * math.ceil(n / config.columns))
    allowed = config_choices(problem, "tile")["splits"]
    splits = max(s for s in allowed if s == 1 or s <= min(room, k / (4 * config.depth)))
    return dataclasses.replace(config, splits=splits)


def _fitted(config: TileConfig, numerics: Numerics, rows: int, matrices: int) -> TileConfig:
    """Takes shorter steps, and then fewer at a time, until the loads fit in shared memory."""
    limit = _SHARED_BYTES.get(devices.required_gpu().capability, _MIN_SHARED_BYTES)
    inputs = rows * (2 if numerics.upcast else numerics.bits // 8)
    inputs *= matrices if numerics.scaling == "fixed" else 1
    bits = numerics.bits + (numerics.format == "int4")  # Its scales may be float32.
    step = matrices * config.columns * bits // 8 + inputs
    while config.stages > 2 and config.stages * config.depth * step > limit:
        if config.depth > (GROUP if numerics.scaled_per_step else 64):
            config = dataclasses.replace(config, depth=config.depth // 2)
        else:
            config = dataclasses.replace(config, stages=config.stages - 1)
    return config
