"""Block-first sparse prefill in Pallas Mosaic GPU.

A job is one slice of the sorted items, in which the items of one page form a run. The producer
warpgroup copies each run's keys and values, and gathers its queries into tiles of 64 rows. Three
consumers take the tiles in turn, so that one multiplies while the others exponentiate or write.

Early in a sequence, a query has chosen at least half of the blocks that it could. Dense attention
that masks the others is then faster, since it has no partial results to write and merge.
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
from moejax_kernels.mosaic_parts import Ref, across, matmul, pick, row_numbers, swizzled, up_to
from moejax_kernels.mosaic_queue import Queue, launch
from moejax_kernels.ops.attention import mosaic as dense
from moejax_kernels.ops.attention.mosaic_pages import Ring
from moejax_kernels.ops.attention.mosaic_tiles import ALIGN
from moejax_kernels.ops.attention.triton_parts import LOG2_E
from moejax_kernels.ops.sparse_attention import block_first
from moejax_kernels.ops.sparse_attention.block_first import EMPTY
from moejax_kernels.paging import KVCache, RaggedBatch, locate

BLOCK, ROWS, CONSUMERS = 128, 64, 3
SLICE = 256  # Sorted items in a job.


@functools.partial(jax.jit, static_argnames=("block_size", "scale"))
def attend(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, blocks: jax.Array, block_size: int,
    scale: float,
) -> jax.Array:  # fmt: skip
    """q [T, heads, 128], blocks [T, KV heads, k] -> [T, heads, 128]."""
    (tokens, heads, width), (_, kv_heads, top_k) = q.shape, blocks.shape
    slots = CONSUMERS * (2 if cache.scales is None else 1)  # FP8 pages need the room.

    def by_block(q: jax.Array, sources: jax.Array, targets: jax.Array) -> list[jax.Array]:
        out = block_first.partial_results(q, len(sources))
        shared = _Shared(
            queries=swizzled((slots, ROWS, width), q.dtype),
            full=plgpu.Barrier(num_arrivals=ROWS // q.shape[1], num_barriers=slots),
            empty=plgpu.Barrier(num_barriers=slots),
            keys=Ring.types(BLOCK, [width], cache.dtype, CONSUMERS),
            values=Ring.types(BLOCK, [width], cache.dtype, CONSUMERS),
        )

        def body(queue: Queue, inputs: tuple[Any, ...], out: list[Ref], shared: _Shared) -> None:
            _Block(top_k, scale * LOG2_E, out, shared, *inputs).run(queue)

        inputs = q, cache, sources, targets, *_runs(sources)
        return launch(body, inputs, out, shared, warpgroups=CONSUMERS + 1)

    # The queries are copied eight rows at a time, so a smaller group is padded.
    groups = q.reshape(tokens, kv_heads, -1, width)
    padded = jnp.pad(groups, ((0, 0), (0, 0), (0, -groups.shape[2] % ALIGN), (0, 0)))
    queries = padded.reshape(tokens, -1, width)
    dense_blocks = min(2 * top_k, 32)  # A query's choices must fit the bits of an int32.
    is_early = locate(batch, tokens)[1] < dense_blocks * BLOCK
    late = jnp.where(is_early[:, None, None], -1, blocks)
    out = block_first.attend(by_block, queries, cache, batch, late, SLICE, interleaved=True)
    chosen = jnp.where((blocks >= 0) & (blocks < dense_blocks), 1 << blocks, 0).sum(2)
    problem, operands, keys = dense.paged_launch(queries, cache, batch, scale)
    problem = dataclasses.replace(problem, limit=dense_blocks * BLOCK)
    (out,) = dense.attend_pages(problem, operands._replace(chosen=chosen), batch, keys, into=out)
    return out.reshape(padded.shape)[:, :, : heads // kv_heads].reshape(q.shape)


def _runs(sources: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The end of each item's run within its slice [N], and the number of items in use [1]."""
    slices = sources.reshape(-1, SLICE)
    is_last = jnp.pad(slices[:, 1:] != slices[:, :-1], ((0, 0), (0, 1)), constant_values=True)
    ends = jnp.where(is_last, jnp.arange(1, len(sources) + 1).reshape(slices.shape), EMPTY)
    return lax.cummin(ends, 1, reverse=True).ravel(), (sources != EMPTY).sum()[None]


class _Shared(NamedTuple):
    """A block's shared memory: a ring of query tiles with its barriers, and the pages."""

    queries: Ref
    full: Ref
    empty: Ref
    keys: Ring
    values: Ring


class _Run(NamedTuple):
    """The items from `first` to `end`. `pages` and `tiles` count those of earlier runs."""

    first: jax.Array
    end: jax.Array
    pages: jax.Array
    tiles: jax.Array


@dataclasses.dataclass
class _Block:
    """The kernel's body: the references that its phases share, and a method for each phase."""

    top_k: int
    scale: float
    out: list[Ref]
    shared: _Shared
    q: Ref
    cache: Any
    sources: Ref
    targets: Ref
    ends: Ref
    used: Ref

    def run(self, queue: Queue) -> None:
        shared, self.warpgroup = self.shared, lax.axis_index("warpgroup")
        self.slots, self.group = shared.queries.shape[0], self.q.shape[1]
        self.items = ROWS // self.group

        @pl.when(self.warpgroup == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(56, action="decrease")
            self.each_run(queue, self.load, draws=True)
            for slot in range(self.slots):
                plgpu.barrier_wait(shared.empty.at[slot])
            shared.keys.close()
            shared.values.close()

        @pl.when(self.warpgroup < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(152, action="increase")
            for first in range(0, self.slots, CONSUMERS):
                plgpu.barrier_arrive(shared.empty.at[first + self.warpgroup])
            shared.keys.open()
            shared.values.open()
            self.each_run(queue, self.consume, draws=False)

    def tiles_in(self, run: _Run) -> jax.Array:
        return lax.div(run.end - run.first + self.items - 1, self.items)

    def each_run(self, queue: Queue, work: Callable[[_Run], None], draws: bool) -> None:
        used = self.used[0]

        def take_run(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            run = _Run(state[0], self.ends[state[0]], *state[1:])
            work(run)
            return run.end, run.pages + 1, run.tiles + self.tiles_in(run)

        def take_slice(job: jax.Array, done: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            end = jnp.minimum((job + 1) * SLICE, used)
            return lax.while_loop(lambda state: state[0] < end, take_run, (job * SLICE, *done))[1:]

        queue.each_job(lax.div(used + SLICE - 1, SLICE), take_slice, (jnp.int32(0),) * 2, draws)

    def targets_of(self, run: _Run, tile: jax.Array) -> list[jax.Array]:
        """The run's last item fills up its last tile, and is then written several times alike."""
        first = run.first + tile * self.items
        return [self.targets[jnp.minimum(first + n, run.end - 1)] for n in range(self.items)]

    def load(self, run: _Run) -> None:
        shared, source, pages = self.shared, self.sources[run.first], self.cache.keys.shape[0]
        at = (
            lax.rem(lax.div(source, BLOCK), pages),
            lax.rem(lax.div(source, BLOCK * pages), self.cache.keys.shape[1]),
        )
        keys, values = [self.cache.keys.at[at]], [self.cache.values.at[at]]
        shared.keys.request(keys)
        shared.values.request(values)
        shared.keys.fill(run.pages, keys)
        shared.values.fill(run.pages, values, lax.rem(source, BLOCK) + 1)

        @pl.loop(0, self.tiles_in(run))
        def _(tile: jax.Array) -> None:
            slot, targets = lax.rem(run.tiles + tile, self.slots), self.targets_of(run, tile)
            plgpu.barrier_wait(shared.empty.at[slot])
            for n, target in enumerate(targets):
                query = self.q.at[lax.div(target, BLOCK * self.top_k)]
                rows = shared.queries.at[slot, pl.ds(n * self.group, self.group)]
                plgpu.copy_gmem_to_smem(query, rows, shared.full.at[slot])

    def consume(self, run: _Run) -> None:
        rings = self.shared.keys, self.shared.values
        first = lax.rem(self.warpgroup + CONSUMERS - lax.rem(run.tiles, CONSUMERS), CONSUMERS)
        for ring in rings:
            ring.wait(run.pages)

        @pl.loop(0, lax.div(self.tiles_in(run) - first + CONSUMERS - 1, CONSUMERS))
        def _(turn: jax.Array) -> None:
            self.attend_tile(run, first + turn * CONSUMERS)

        for ring in rings:
            ring.release(run.pages)

    def attend_tile(self, run: _Run, tile: jax.Array) -> None:
        shared, slot, scales = self.shared, lax.rem(run.tiles + tile, self.slots), self.cache.scales
        (keys,), (values,) = shared.keys.parts(run.pages), shared.values.parts(run.pages)
        targets, row = self.targets_of(run, tile), row_numbers(ROWS)
        plgpu.barrier_wait(shared.full.at[slot])
        logits = matmul(shared.queries.at[slot], keys.transpose((1, 0)))
        plgpu.barrier_arrive(shared.empty.at[slot])
        target = pick(lax.div(row, self.group), targets)
        # Only a query's own block has keys that it does not see.
        sees_all = functools.reduce(jnp.bitwise_and, targets) & (BLOCK - 1) == BLOCK - 1
        logits = lax.cond(sees_all, lambda: logits, lambda: up_to(logits, target & (BLOCK - 1)))
        scale = self.scale * (1 if scales is None else scales[0])
        top = logits.max(1) * scale
        terms = jnp.exp2(logits * scale - across(top, BLOCK))
        total = terms.sum(1)
        out = matmul(terms.astype(values.dtype), values)
        out *= across((1 if scales is None else scales[1]) / total, out.shape[1])
        rows = lax.div(target, BLOCK) * self.group + (row & (self.group - 1))
        mosaic_scatter.scatter_rows(self.out[0], rows, out.astype(values.dtype), interleaved=True)
        mosaic_scatter.scatter_rows(self.out[1], rows, top + jnp.log2(total))
