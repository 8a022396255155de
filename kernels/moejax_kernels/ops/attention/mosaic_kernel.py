"""The Mosaic kernel for prefill attention, after FlashAttention-3.

A job is a tile of tokens and a few query heads of one KV head, with 64 (head, token) rows for each
consumer warpgroup. A producer warpgroup copies the keys and values. The exponentials take about
half as long as the matmuls, so a consumer works on one step's logits while the tensor cores
multiply the previous step's terms. Making the consumers take turns as well gains nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import mosaic_scatter
from moejax_kernels.mosaic_parts import (
    Ref,
    across,
    iota,
    pick,
    row_numbers,
    swizzled,
    zeros,
)
from moejax_kernels.mosaic_queue import Queue
from moejax_kernels.ops.attention.mosaic_pages import Ring
from moejax_kernels.ops.attention.mosaic_softmax import Softmax
from moejax_kernels.ops.attention.mosaic_tiles import ALIGN, Tiles
from moejax_kernels.ops.attention.triton_parts import LOG2_E

ROWS = 64  # Of one consumer.


class Operands(NamedTuple):
    """The arrays of a launch.

    Attributes:
        queries: [T, heads, width] for each part of a head.
        pages: what `Problem.read` reads the keys and values from.
        table: int32 [any], the page tables of the sequences.
        scales: None, or what the stored keys and values are multiplied by [2].
        sinks: None, or float32 [heads].
        chosen: None, or int32 [T, KV heads], in which bit n lets a query see the keys of step n.
    """

    queries: list[Any]
    pages: Any
    table: Any
    scales: Any = None
    sinks: Any = None
    chosen: Any = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """The constants of a launch.

    Attributes:
        read: `read(pages, page, slots, kv_head)` gives references to the parts of those keys and to
            the values, each [slots, width] of `dtype`.
        group: the query heads for each KV head.
        limit: if given, only the queries at positions below it are computed.
        log_sums: whether the result comes with the log2 of each softmax's sum.
    """

    read: Callable[[Any, jax.Array, Any, jax.Array], tuple[list[Ref], Ref]]
    dtype: Any
    group: int
    value_width: int
    page_size: int
    scale: float
    window: int | None = None
    limit: int | None = None
    log_sums: bool = False

    @property
    def consumers(self) -> int:
        """Narrow heads are bound by the exponentials, which a third consumer hides better."""
        return 3 if self.value_width == 64 else 2

    @property
    def keys(self) -> int:
        """The keys in a step, as many as the registers and shared memory allow."""
        return 128 if self.value_width <= 128 else 64

    @property
    def heads(self) -> int:
        """The heads in a job. With more of them, a short sequence wastes fewer rows."""
        return math.gcd(self.group, ROWS // ALIGN)

    @property
    def tokens(self) -> int:
        return self.consumers * ROWS // self.heads


class Shared(NamedTuple):
    """A block's shared memory."""

    queries: list[Ref]
    queries_full: Ref
    queries_empty: Ref
    keys: Ring
    values: Ring

    @classmethod
    def types(cls, problem: Problem, widths: list[int]) -> "Shared":
        """For queries and keys in parts of `widths`. The rings have a third slot if it fits."""
        has_room = sum(widths) + problem.value_width <= 256 and problem.dtype == jnp.bfloat16
        ring = functools.partial(
            Ring.types,
            problem.keys,
            dtype=problem.dtype,
            consumers=problem.consumers,
            stages=3 if has_room else 2,
        )
        return cls(
            [swizzled((problem.consumers * ROWS, width), jnp.bfloat16) for width in widths],
            plgpu.Barrier(num_arrivals=problem.heads * len(widths)),
            plgpu.Barrier(num_arrivals=problem.consumers),
            ring(widths),
            ring([problem.value_width]),
        )


@dataclasses.dataclass
class Block:
    """The kernel's body: the references that its phases share, and a method for each phase."""

    problem: Problem
    heads: int
    out: list[Ref]
    shared: Shared
    operands: Operands
    tiles: Ref
    used: Ref

    def run(self, queue: Queue) -> None:
        shared, consumers = self.shared, self.problem.consumers
        self.warpgroup = lax.axis_index("warpgroup")
        jobs = self.used[0] * (self.heads // self.problem.heads)
        few, many = (32, 160) if consumers == 3 else (56, 224)

        @pl.when(self.warpgroup == consumers)
        def _producer() -> None:
            plgpu.set_max_registers(few, action="decrease")
            queue.each_job(jobs, self.load, jnp.int32(0), draws=True)
            plgpu.barrier_wait(shared.queries_empty)
            shared.keys.close()
            shared.values.close()

        @pl.when(self.warpgroup < consumers)
        def _consumer() -> None:
            plgpu.set_max_registers(many, action="increase")
            plgpu.barrier_arrive(shared.queries_empty)
            shared.keys.open()
            shared.values.open()
            queue.each_job(jobs, self.consume, jnp.int32(0), draws=False)

    def find(self, job: jax.Array) -> tuple[Tiles, jax.Array]:
        """A job's tile and first head.

        A band of heads goes through all the tiles, so that its keys stay in L2. Late tiles see the
        most keys, so they start first.
        """
        heads, used = self.problem.heads, self.used[0]
        band = math.gcd(self.heads, max(self.problem.group, 4)) // heads
        place = lax.div(job, band)
        index = used - 1 - lax.rem(place, used)
        tile = Tiles(*(self.tiles[index, field] for field in range(len(Tiles._fields))))
        return tile, (lax.div(place, used) * band + lax.rem(job, band)) * heads

    def load(self, job: jax.Array, done: jax.Array) -> jax.Array:
        problem, shared, (tile, head) = self.problem, self.shared, self.find(job)
        steps_per_page = problem.page_size // problem.keys

        def sources(step: jax.Array) -> tuple[list[Ref], list[Ref]]:
            page = self.operands.table[tile.table + lax.div(step, steps_per_page)]
            slots = pl.ds(lax.rem(step, steps_per_page) * problem.keys, problem.keys)
            page, kv_head = jnp.where(tile.length > 0, page, 0), lax.div(head, problem.group)
            keys, values = problem.read(self.operands.pages, page, slots, kv_head)
            return keys, [values]

        def load_keys(step: jax.Array) -> None:
            shared.keys.fill(done + step - tile.low, sources(step)[0])
            pl.when(step + 1 < tile.high)(lambda: shared.keys.request(sources(step + 1)[0]))

        def load_values(step: jax.Array) -> None:
            used = tile.length - step * problem.keys
            shared.values.fill(done + step - tile.low, sources(step)[1], used)
            pl.when(step + 1 < tile.high)(lambda: shared.values.request(sources(step + 1)[1]))

        shared.keys.request(sources(tile.low)[0])
        shared.values.request(sources(tile.low)[1])
        load_keys(tile.low)
        self.load_queries(tile, head)

        @pl.loop(tile.low, tile.high)
        def _(step: jax.Array) -> None:  # The consumers want keys a step ahead of values.
            pl.when(step + 1 < tile.high)(lambda: load_keys(step + 1))
            load_values(step)

        return done + tile.high - tile.low

    def load_queries(self, tile: Tiles, head: jax.Array) -> None:
        """Lays the queries out head by head."""
        tokens, shared = self.problem.tokens, self.shared
        rows = pl.ds(lax.div(tile.first, ALIGN) * ALIGN, tokens)
        plgpu.barrier_wait(shared.queries_empty)
        for source, target in zip(self.operands.queries, shared.queries, strict=True):
            for n in range(self.problem.heads):
                own = source.at[rows, pl.ds((head + n) * target.shape[1], target.shape[1])]
                place = target.at[pl.ds(n * tokens, tokens)]
                plgpu.copy_gmem_to_smem(own, place, shared.queries_full)

    def consume(self, job: jax.Array, done: jax.Array) -> jax.Array:
        problem, shared, (tile, head) = self.problem, self.shared, self.find(job)
        logits_type = plgpu.ACC((ROWS, problem.keys), jnp.float32)
        out_type = plgpu.ACC((ROWS, problem.value_width), jnp.float32)
        scale, done = problem.scale * LOG2_E, done - tile.low
        chosen = self.chosen_steps(tile, head)
        if self.operands.scales is not None:
            scale *= self.operands.scales[0]

        def start_logits(accumulator: Ref, step: jax.Array) -> None:
            for queries, keys in zip(shared.queries, shared.keys.parts(done + step), strict=True):
                own = queries.at[pl.ds(self.warpgroup * ROWS, ROWS)]
                plgpu.wgmma(accumulator, own, keys.transpose((1, 0)))

        def start_output(out: Ref, step: jax.Array, softmax: Softmax, sums: jax.Array) -> None:
            shared.values.wait(done + step)
            out[...] = sums
            plgpu.wgmma(out, softmax.terms, *shared.values.parts(done + step))

        def add_logits(logits: jax.Array, step: jax.Array, old: Softmax) -> Any:
            shared.keys.release(done + step)
            wanted = None if chosen is None else chosen & (1 << step) != 0
            result = lax.optimization_barrier(old.add(self.mask(logits, tile, step), scale, wanted))
            # This wait also keeps ptxas from moving the one for the output above the exponentials.
            pl.when(step + 1 < tile.high)(lambda: shared.keys.wait(done + step + 1))
            return result

        def first_step(logits: Ref) -> Softmax:
            shared.keys.wait(done + tile.low)
            start_logits(logits, tile.low)
            return add_logits(logits[...], tile.low, Softmax.empty(ROWS))[0].rounded()

        def next_step(step: jax.Array, state: Any, logits: Ref, out: Ref) -> Any:
            start_logits(logits, step)
            start_output(out, step - 1, *state)
            new, decay = add_logits(plgpu.wgmma_accumulator_load(logits, wait_n=1), step, state[0])
            sums = out[...]
            shared.values.release(done + step - 1)
            return new.rounded(), sums * across(decay, problem.value_width)

        def last_step(softmax: Softmax, sums: jax.Array, out: Ref) -> jax.Array:
            start_output(out, tile.high - 1, softmax, sums)
            return out[...]

        def run_step(step: jax.Array, state: Any) -> Any:
            return pl.run_scoped(functools.partial(next_step, step, state), logits_type, out_type)

        plgpu.barrier_wait(shared.queries_full)
        state = pl.run_scoped(first_step, logits_type), zeros(ROWS, problem.value_width)
        softmax, sums = lax.fori_loop(tile.low + 1, tile.high, run_step, state)
        plgpu.barrier_arrive(shared.queries_empty)
        sums = pl.run_scoped(functools.partial(last_step, softmax, sums), out_type)
        shared.values.release(done + tile.high - 1)
        self.finish(softmax, sums, tile, head)
        return done + tile.high

    def places(self) -> tuple[jax.Array, jax.Array]:
        """The head and the token [ROWS] of each of this consumer's rows, within the job."""
        row = row_numbers(ROWS) + self.warpgroup * ROWS
        return lax.div(row, self.problem.tokens), lax.rem(row, self.problem.tokens)

    def chosen_steps(self, tile: Tiles, head: jax.Array) -> jax.Array | None:
        """The bits of `Operands.chosen` for each row [ROWS], if there are any."""
        if (chosen := self.operands.chosen) is None:
            return None
        kv_head, last = lax.div(head, self.problem.group), chosen.shape[0] - 1
        rows = (jnp.minimum(tile.first + n, last) for n in range(self.problem.tokens))
        return pick(self.places()[1], [chosen[row, kv_head] for row in rows])

    def mask(self, logits: jax.Array, tile: Tiles, step: jax.Array) -> jax.Array:
        """Hides the keys that are ahead of a row or behind its window, if the step has any."""
        window, ahead = self.problem.window, tile.start - step * self.problem.keys

        def masked() -> jax.Array:
            age = across(self.places()[1] + ahead, logits.shape[1]) - iota(logits.shape, 1)
            return jnp.where((age >= 0) & (age < window) if window else age >= 0, logits, -jnp.inf)

        needed = ahead < self.problem.keys - 1
        if window:
            needed |= ahead + self.problem.tokens > window
        return lax.cond(needed, masked, lambda: logits)

    def finish(self, softmax: Softmax, sums: jax.Array, tile: Tiles, head: jax.Array) -> None:
        """Adds the sinks, divides by each row's sum, and writes the tile's own rows."""
        (heads, tokens), (top, total, _), operands = self.places(), softmax, self.operands
        if operands.sinks is not None:
            sinks = pick(heads, [operands.sinks[head + n] for n in range(self.problem.heads)])
            total += jnp.exp2(sinks * LOG2_E - top)
        total = jnp.where(total == 0, 1, total)
        factor = (1 if operands.scales is None else operands.scales[1]) / total
        tokens += tile.first
        is_own = (tokens >= tile.begin) & (tokens < tile.end)
        rows = jnp.where(is_own, tokens * self.heads + head + heads, -1)
        out = (sums * across(factor, sums.shape[1])).astype(jnp.bfloat16)
        mosaic_scatter.scatter_rows(self.out[0], rows, out)
        if self.problem.log_sums:
            mosaic_scatter.scatter_rows(self.out[1], rows, top + jnp.log2(total))
