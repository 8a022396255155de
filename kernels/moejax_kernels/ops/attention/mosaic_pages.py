"""Moves keys and values from a paged cache into shared memory, for the Mosaic attention kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels.mosaic_parts import Ref, iota, swizzled
from moejax_kernels.quantization.minifloats import FP8

_PIECE = 64  # The producer has few registers, so it rewrites this many rows and columns at a time.


class Ring(NamedTuple):
    """Slots of bfloat16 rows, which a producer warpgroup fills and the consumers read.

    Attributes:
        slots: [stages, rows, width] for each part of a row.
        raw: for an FP8 cache, [1, rows, width]: the rows on their way to a slot.
        landed: that a copy which the producer must rewrite has arrived.
    """

    slots: list[Ref]
    raw: Ref | None
    full: Ref
    empty: Ref
    landed: Ref

    @classmethod
    def types(
        cls, rows: int, widths: list[int], dtype: Any, consumers: int, stages: int = 2
    ) -> "Ring":
        """The shared memory for rows in parts of `widths`, which are stored as `dtype`."""
        return cls(
            [swizzled((stages, rows, width), jnp.bfloat16) for width in widths],
            swizzled((1, rows, *widths), FP8, _PIECE) if dtype == FP8 else None,
            plgpu.Barrier(num_arrivals=len(widths), num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
            plgpu.Barrier(num_arrivals=len(widths)),
        )

    @property
    def stages(self) -> int:
        return self.slots[0].shape[0]

    def slot(self, step: jax.Array) -> jax.Array:
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.stages)).astype(jnp.int32)

    def open(self) -> None:
        """Each consumer calls this first."""
        for slot in range(self.stages):
            plgpu.barrier_arrive(self.empty.at[slot])

    def close(self) -> None:
        """The producer calls this last: a block may not end with an arrival that nobody awaited."""
        for slot in range(self.stages):
            plgpu.barrier_wait(self.empty.at[slot])

    def request(self, sources: list[Ref]) -> None:
        """Starts the copy of FP8 rows for the next `fill`. Other rows need no head start."""
        if self.raw is not None:
            plgpu.copy_gmem_to_smem(sources[0], self.raw.at[0], self.landed)

    def fill(self, step: jax.Array, sources: list[Ref], used: jax.Array | None = None) -> None:
        """Puts `sources`, [rows, width] each, in the slot for `step`.

        Rows from `used` on become zeros. They may hold NaN, which no weight of zero removes.
        """
        slot = self.slot(step)
        targets, full = [part.at[slot] for part in self.slots], self.full.at[slot]
        plgpu.barrier_wait(self.empty.at[slot])

        def copy(barrier: Ref) -> None:
            for source, target in zip(sources, targets, strict=True):
                plgpu.copy_gmem_to_smem(source, target, barrier)

        def rewrite() -> None:
            if self.raw is None:
                copy(self.landed)
            plgpu.barrier_wait(self.landed)
            for target in targets:
                _rewrite(target if self.raw is None else self.raw.at[0], target, used)
            plgpu.commit_smem()
            for _ in targets:
                plgpu.barrier_arrive(full)

        if self.raw is not None:
            rewrite()
        elif used is None:
            copy(full)
        else:
            lax.cond(used < sources[0].shape[0], rewrite, lambda: copy(full))

    def wait(self, step: jax.Array) -> None:
        plgpu.barrier_wait(self.full.at[self.slot(step)])

    def parts(self, step: jax.Array) -> list[Ref]:
        return [part.at[self.slot(step)] for part in self.slots]

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.empty.at[self.slot(step)])


def _rewrite(source: Ref, target: Ref, used: jax.Array | None) -> None:
    """Copies [rows, width] as bfloat16, with zeros from row `used` on."""

    @pl.loop(0, source.shape[0] // _PIECE)
    def _(index: jax.Array) -> None:
        rows = pl.ds(index * _PIECE, _PIECE)
        for first in range(0, source.shape[1], _PIECE):
            at = rows, pl.ds(first, _PIECE)
            piece = plgpu.load(source.at[at], layout=plgpu.Layout.WGMMA)
            if piece.dtype == FP8:  # Hopper has no direct conversion.
                piece = piece.astype(jnp.float32).astype(target.dtype)
            if used is not None:
                is_used = iota(piece.shape, 0) < used - index * _PIECE
                piece = jnp.where(is_used, piece, jnp.zeros_like(piece))
            target[at] = piece
