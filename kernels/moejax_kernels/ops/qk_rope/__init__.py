"""The per-head norms, RoPE and the KV cache write that follow attention's projections."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from moejax_kernels import devices, dispatch
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.paging import RaggedBatch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadGroup:
    """One projection's result, and what is done to each `width` columns of it, in this order.

    Attributes:
        norm_weight: the weight [width] of an RMS norm.
        rope: whether RoPE rotates its first channels.
        scale: a float32 scalar that it is divided by, for pages of FP8.
        pages: [pages, heads, page size, width], which it is written to.
    """

    x: ColumnSlice
    width: int = dataclasses.field(metadata={"static": True})
    norm_weight: jax.Array | None = None
    rope: bool = dataclasses.field(default=False, metadata={"static": True})
    scale: jax.Array | None = None
    pages: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RopeAngles:
    """Each token's angles, as float32 [T, pairs]; and whether a pair's channels are neighbours.

    Such pairs come out half-split, which changes no dot product of a query and a key.
    """

    cos: jax.Array
    sin: jax.Array
    interleaved: bool = dataclasses.field(metadata={"static": True})


def qk_rope(
    parts: Sequence[HeadGroup], angles: RopeAngles, batch: RaggedBatch, *, eps: float,
    offset: float, backend: str = "auto",
) -> list[jax.Array]:  # fmt: skip
    """Returns each group's updated pages, or its values [T, heads, width] if it has no pages.

    At most two groups lack pages, and they come first. `eps` and `offset` are as for `add_norm`.
    """

    def result(part: HeadGroup) -> Any:
        shape = len(angles.cos), part.x.size // part.width, part.width
        return jax.ShapeDtypeStruct(shape, part.x.array.dtype) if part.pages is None else part.pages

    fp8 = any(part.scale is not None for part in parts)
    obstacle = devices.fp8_obstacle("an FP8 cache") if fp8 else None
    choice = dispatch.choose("norm", backend, {"triton": obstacle})
    run = dispatch.kernel(choice, __name__, "qk_rope", list(map(result, parts)))
    return run(parts, angles, batch, eps, offset)
