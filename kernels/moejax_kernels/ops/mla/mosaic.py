"""Absorbed latent attention for many heads, in Pallas Mosaic GPU.

A block takes 64 heads of one token, and one split of its keys. Their sums [64, C] fill the
registers of two warpgroups, so each has half of the channels. The first also makes the softmax's
terms, and hands them to the second. A third warpgroup copies the latents, which are read as keys
and again as values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import mosaic_scatter
from moejax_kernels.mosaic_parts import (
    COMPILER_PARAMS,
    Ref,
    across,
    iota,
    row_numbers,
    swizzled,
    zeros,
)
from moejax_kernels.ops.attention.mosaic_pages import Ring
from moejax_kernels.ops.attention.mosaic_softmax import Softmax
from moejax_kernels.ops.attention.triton_parts import LOG2_E, merge, split_results, splits_for
from moejax_kernels.paging import KVCache, RaggedBatch, locate

HEADS, KEYS = 64, 64
_WIDEST_COPY = 256  # Elements along one axis.


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, batch: RaggedBatch, scale: float
) -> jax.Array:
    """q_latent [T, heads, C], q_rope [T, heads, R] -> [T, heads, C]."""
    places = locate(batch, len(q_latent))
    return launch(Block, q_latent, q_rope, cache, scale, batch.page_table, *places)


def launch(
    block: type["Block"], q_latent: jax.Array, q_rope: jax.Array, cache: KVCache, scale: float,
    table: jax.Array, sequences: jax.Array, positions: jax.Array,
) -> jax.Array:  # fmt: skip
    """Runs `block`. Token t attends to keys 0 to `positions[t]` of `table[sequences[t]]`."""
    (tokens, heads, _), widths = q_latent.shape, [q_latent.shape[2], q_rope.shape[2]]
    splits = splits_for(tokens * heads // HEADS, per_core=1, most=64)
    parts, sums = split_results(q_latent, splits)
    shared = _Shared(
        queries=[swizzled((HEADS, width), q_latent.dtype) for width in widths],
        queries_full=plgpu.Barrier(num_arrivals=2),
        cache=Ring.types(KEYS, widths, cache.dtype, consumers=2),
        terms=swizzled((1, HEADS, KEYS), q_latent.dtype),
        factors=plgpu.SMEM((1, HEADS), jnp.float32),
        handed=plgpu.Barrier(),
        taken=plgpu.Barrier(),
    )

    def body(*refs: Ref, shared: _Shared) -> None:
        block(scale * LOG2_E, shared, refs[:2], refs[2:4], *refs[4:]).run()

    parts, log_sums = plgpu.kernel(
        body,
        out_type=(parts, jax.ShapeDtypeStruct((sums.size,), sums.dtype)),
        scratch_types={"shared": shared},
        grid=(tokens * splits * heads // HEADS,),
        grid_names=("job",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(q_latent, q_rope, cache.values, cache.keys, table, sequences, positions)
    return merge((parts, log_sums.reshape(sums.shape)), q_latent)


class _Shared(NamedTuple):
    """A block's shared memory.

    Attributes:
        terms, factors: what the first warpgroup hands to the second: a step's terms, and the factor
            for the sums before it. Last comes the factor that finishes the sums.
    """

    queries: list[Ref]
    queries_full: Ref
    cache: Ring
    terms: Ref
    factors: Ref
    handed: Ref
    taken: Ref


@dataclasses.dataclass
class Block:
    """The kernel's body: the references that its phases share, and a method for each warpgroup."""

    scale: float
    shared: _Shared
    queries: tuple[Ref, ...]
    pages: tuple[Ref, ...]
    table: Ref
    sequences: Ref
    positions: Ref
    parts: Ref
    log_sums: Ref

    def run(self) -> None:
        (_, heads, splits, width), job = self.parts.shape, lax.axis_index("job")
        self.head, job = lax.rem(job, heads // HEADS) * HEADS, lax.div(job, heads // HEADS)
        self.token, self.split, self.half = lax.div(job, splits), lax.rem(job, splits), width // 2
        self.seen = jnp.maximum(self.positions[self.token] + 1, 0)
        steps = lax.div(self.seen + KEYS - 1, KEYS)
        self.low, self.high = (lax.div(steps * (self.split + n), splits) for n in (0, 1))
        for warpgroup, work in enumerate((self.lead, self.follow, self.load)):
            pl.when(lax.axis_index("warpgroup") == warpgroup)(work)

    def load(self) -> None:
        shared, sequence = self.shared, self.sequences[self.token]
        plgpu.set_max_registers(56, action="decrease")
        for source, target in zip(self.queries, shared.queries, strict=True):
            own = source.at[self.token, pl.ds(self.head, HEADS)]
            plgpu.copy_gmem_to_smem(own, target, shared.queries_full)
        self.load_keys(sequence)
        shared.cache.close()

    def load_keys(self, sequence: jax.Array) -> None:
        def sources(step: jax.Array) -> list[Ref]:
            steps_per_page = self.pages[0].shape[2] // KEYS
            page = self.table[sequence, lax.div(step, steps_per_page)]
            slots = pl.ds(lax.rem(step, steps_per_page) * KEYS, KEYS)
            return [part.at[page, 0, slots] for part in self.pages]

        @pl.loop(self.low, self.high)
        def _(step: jax.Array) -> None:
            self.shared.cache.fill(step, sources(step), self.seen - step * KEYS)

            # Shared memory holds too few steps to cover the latency, so L2 holds the next.
            @pl.when(step + 1 < self.high)
            def _prefetch() -> None:
                for source in sources(step + 1):
                    for first in range(0, source.shape[1], _WIDEST_COPY):
                        plgpu.async_prefetch(source.at[:, first : first + _WIDEST_COPY])

    def mask_for(self, step: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The function that masks a step's logits [HEADS, KEYS]. It is made before they are."""
        return lambda logits: jnp.where(
            iota(logits.shape, 1) < self.seen - step * KEYS, logits, -jnp.inf
        )

    def add_values(self, sums: jax.Array, terms: Any, step: jax.Array, side: int) -> jax.Array:
        """Adds terms [HEADS, KEYS] times one half of the step's latents to `sums`."""

        def multiply(accumulator: Ref) -> jax.Array:
            accumulator[...] = sums
            latents = self.shared.cache.parts(step)[0]
            plgpu.wgmma(accumulator, terms, latents.at[:, pl.ds(side * self.half, self.half)])
            return accumulator[...]

        sums = pl.run_scoped(multiply, plgpu.ACC(sums.shape, jnp.float32))
        self.shared.cache.release(step)
        return sums

    def write(self, out: jax.Array, side: int) -> None:
        at = self.token, pl.ds(self.head, HEADS), self.split, pl.ds(side * self.half, self.half)
        self.parts[at] = out.astype(self.parts.dtype)

    def lead(self) -> None:
        shared = self.shared
        plgpu.set_max_registers(224, action="increase")
        shared.cache.open()
        plgpu.barrier_wait(shared.queries_full)

        def hand_over(factors: jax.Array, terms: jax.Array | None = None) -> None:
            plgpu.barrier_wait(shared.taken)
            shared.factors[0] = factors
            if terms is not None:
                shared.terms[0] = terms
                plgpu.commit_smem()
            plgpu.barrier_arrive(shared.handed)

        def add_step(
            step: jax.Array, state: tuple[Softmax, jax.Array]
        ) -> tuple[Softmax, jax.Array]:
            def multiply(accumulator: Ref) -> jax.Array:
                for queries, keys in zip(shared.queries, shared.cache.parts(step), strict=True):
                    plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
                return accumulator[...]

            mask = self.mask_for(step)
            shared.cache.wait(step)
            logits = mask(pl.run_scoped(multiply, plgpu.ACC((HEADS, KEYS), jnp.float32)))
            softmax, decay = state[0].add(logits, self.scale)
            terms = softmax.rounded().terms
            hand_over(decay, terms)
            sums = self.add_values(state[1] * across(decay, self.half), terms, step, 0)
            return softmax._replace(terms=None), sums

        start = Softmax.empty(HEADS), zeros(HEADS, self.half)
        (top, total, _), sums = lax.fori_loop(self.low, self.high, add_step, start)
        total = jnp.where(total == 0, 1, total)
        hand_over(1 / total)
        self.write(sums * across(1 / total, self.half), 0)
        _, heads, splits, _ = self.parts.shape
        rows = (row_numbers(HEADS) + self.token * heads + self.head) * splits + self.split
        mosaic_scatter.scatter_rows(self.log_sums, rows, top + jnp.log2(total))

    def follow(self) -> None:
        shared = self.shared
        plgpu.set_max_registers(224, action="increase")
        shared.cache.open()

        def rescaled(sums: jax.Array) -> jax.Array:
            plgpu.barrier_arrive(shared.taken)
            plgpu.barrier_wait(shared.handed)
            layout = plgpu.Layout.WGMMA.reduce(1)
            factors = plgpu.load(shared.factors.at[0], layout=layout, optimized=False)
            return sums * across(factors, self.half)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            shared.cache.wait(step)
            return self.add_values(rescaled(sums), shared.terms.at[0], step, 1)

        sums = lax.fori_loop(self.low, self.high, add_step, zeros(HEADS, self.half))
        self.write(rescaled(sums), 1)
