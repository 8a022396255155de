"""What modules are told: the kernel options when they are built, and the step when they run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from moejax_kernels import RaggedBatch, TuningTable
from moejax_kernels.paging import locate
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_models.parallel.mesh import Parallel
from moejax_models.points import Captured, Points

OPERATIONS = ("linear", "routing", "experts", "attention", "selection", "sparse_attention", "norm")


@dataclasses.dataclass(frozen=True)
class KernelOptions:
    """How activations and the cache are rounded, each operation's backend, and the parallelism."""

    activations: str = "auto"
    kv_cache: str = "auto"
    linear: str = "auto"
    routing: str = "auto"
    experts: str = "auto"
    attention: str = "auto"
    selection: str = "auto"
    sparse_attention: str = "auto"
    norm: str = "auto"
    tuning: TuningTable | None = None
    parallel: Parallel = Parallel()

    def with_backend(self, backend: str | Mapping[str, str]) -> "KernelOptions":
        """Sets one backend for all operations, or one for each of some."""
        named: Any = dict.fromkeys(OPERATIONS, backend) if isinstance(backend, str) else backend
        return dataclasses.replace(self, **named)

    def activations_for(self, weights: Sequence[Weight]) -> str:
        """The `activations` argument of a GEMM on `weights`, which may be left unquantized."""
        quantized = any(isinstance(weight, QuantizedArray) for weight in weights)
        return self.activations if quantized else "unquantized"


class Constraints(NamedTuple):
    """Limits on what one layer's router and block selection may choose. Each may be None.

    Attributes:
        banned_experts: bool [T, experts].
        top_k: int32 [T], how many experts each token takes.
        pinned_experts: int32 [T, k], which replace the router's choice in rows that are not all -1.
        block_preference: int8 [B, blocks], in which 1 forces a block and -1 bans it.
        pinned_blocks: int32 [T, KV heads, k], which replace the selection likewise.
    """

    banned_experts: jax.Array | None = None
    top_k: jax.Array | None = None
    pinned_experts: jax.Array | None = None
    block_preference: jax.Array | None = None
    pinned_blocks: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """The context of one forward pass over T rows, as one layer sees it.

    Attributes:
        sequences: int32 [T], the slot of the batch that each row belongs to.
        positions: int32 [T], each row's position in its sequence. Padding has a negative one.
        point: `step.point(name, value)` records or edits an activation, and returns it.
        previous_selection: int32 [T, 1, k], the tokens that the layer before attended to, if this
            layer reuses them.
    """

    batch: RaggedBatch
    sequences: jax.Array
    positions: jax.Array
    constraints: Constraints = dataclasses.field(default_factory=Constraints)
    point: Points = dataclasses.field(default_factory=Points)
    previous_selection: jax.Array | None = None

    @classmethod
    def of(cls, batch: RaggedBatch, rows: int) -> "Step":
        return cls(batch, *locate(batch, rows))

    def capturing(self, *names: str) -> tuple["Step", dict[str, jax.Array]]:
        """A copy of this step that also records `names`, and the dictionary that it records in."""
        captured, recorded = Captured(), self.point.recorded.union(names)
        point = dataclasses.replace(self.point, recorded=recorded, captured=captured)
        return dataclasses.replace(self, point=point), captured.values
