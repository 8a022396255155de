"""A grouped GEMM in Pallas Mosaic GPU, for Hopper and many rows.

One block stays on each multiprocessor and takes jobs from a queue. Its third warpgroup copies
operands into a ring of shared-memory slots; the other two multiply, 64 rows each.

A job is 128 rows by two panels of 128 outputs: a gate and an up panel, or two neighbours. Two
panels read 48 KB a step for twice the work of one panel's 32 KB, which L2 cannot feed. With FP8,
each step's partial sum has its own scale, so it is added on the CUDA cores; taking the panels
in turn keeps that within 3 x 64 registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import mosaic_gather, mosaic_scatter
from moejax_kernels.gemm import MOSAIC_TILE as TILE
from moejax_kernels.gemm import GemmInput, GemmWeight, Numerics, TileMap
from moejax_kernels.gemm.mosaic_jobs import Job, find_job
from moejax_kernels.mosaic_parts import Ref, across, matmul, row_numbers, swizzled, zeros
from moejax_kernels.mosaic_queue import Queue, launch
from moejax_kernels.quantization.minifloats import FP8_MAX
from moejax_kernels.quantization.rounding import AMAX_FLOOR
from moejax_kernels.swiglu import Swiglu, activate

HALF = TILE // 2
STAGES = 4  # Slots of 48 KB, in 227 KB of shared memory.
LINE = 128  # Bytes of a row in a slot: the widest swizzle, and for FP8 one scale group.


def columns_of(outputs: int, gated: bool) -> int:
    """The number of jobs that cover the outputs of one tile of rows."""
    return outputs // (TILE if gated or outputs % (2 * TILE) else 2 * TILE)


def grouped_gemm(
    x: GemmInput, weight: GemmWeight, numerics: Numerics, tiles: TileMap, *,
    up: GemmWeight | None = None, swiglu: Swiglu = Swiglu(), splits: int = 1,
    sources: jax.Array | None = None, interleaved: bool = False,
) -> GemmInput:  # fmt: skip
    """Multiplies each 128 rows of `x` [R, K] by their expert of `weight` [E, N, K] -> [R, N].

    The result is as `triton_tile.grouped_gemm`'s. With `splits`, it is the float32 sums over each
    of that many equal parts of K, [splits * R, N]. Padding rows of the result hold anything.

    With `sources` [R], row r is `x.values[sources[r]]`, and only its scales are in row r. A
    bfloat16 result may be `interleaved`, as `scatter_rows` writes it.
    """
    rows = len(x.values if sources is None else sources)
    n, dtype = weight.values.shape[1], x.values.dtype
    matrices, columns = [weight] if up is None else [weight, up], columns_of(n, up is not None)
    panels, depth = len(matrices) * n // (columns * TILE), LINE // dtype.itemsize
    rounded = up is not None and numerics.scaling is not None
    plain = jnp.dtype(jnp.float32 if rounded or splits > 1 else jnp.bfloat16)
    out = [jax.ShapeDtypeStruct((splits * rows, n), plain)]
    if rounded and numerics.chained:
        out = [jax.ShapeDtypeStruct((rows, n), dtype), jax.ShapeDtypeStruct((columns, rows), plain)]
    matrices = [m if m.outer is None else m._replace(outer=m.outer[..., 0]) for m in matrices]
    shared = _Shared(
        x_slots=swizzled((STAGES, TILE, depth), dtype),
        w_slots=swizzled((STAGES, panels, TILE, depth), dtype),
        x_scales=plgpu.SMEM((STAGES, TILE), jnp.float32),
        w_scales=plgpu.SMEM((STAGES, panels), jnp.float32),
        staging=swizzled((2, HALF, LINE // out[0].dtype.itemsize), out[0].dtype),
        full=[
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=STAGES)
            for arrivals in (4 if numerics.scaling else 2, 1)[:panels]
        ],
        empty=plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
    )

    def body(queue: Queue, inputs: tuple[Ref, ...], out: list[Ref], shared: _Shared) -> None:
        x, sources, matrices, tiles = inputs
        block = _Block(x, sources, matrices, out, shared, swiglu, numerics, splits, interleaved)
        block.run(queue, tiles, columns * splits)

    values, *scales = launch(body, (x, sources, matrices, tiles), out, shared, warpgroups=3)
    return GemmInput(values, scales[0] if scales else None)


class _Shared(NamedTuple):
    """A block's shared memory.

    Attributes:
        staging: each warpgroup's outputs, on their way out.
        full: for each panel, a barrier for each slot. The first's awaits x and the scales too.
        empty: for each slot, that both warpgroups are done with it.
    """

    x_slots: Ref
    w_slots: Ref
    x_scales: Ref
    w_scales: Ref
    staging: Ref
    full: list[Ref]
    empty: Ref


class _Block:
    """The kernel's body: the references that its phases share, and a method for each phase."""

    def __init__(
        self, x: Ref, sources: Ref | None, matrices: list[Ref], out: list[Ref], shared: _Shared,
        swiglu: Swiglu, numerics: Numerics, splits: int, interleaved: bool,
    ) -> None:  # fmt: skip
        self.x, self.matrices, self.out, self.shared = x, matrices, out, shared
        self.sources, self.interleaved = sources, interleaved
        self.swiglu, self.numerics, self.splits = swiglu, numerics, splits
        _, self.panels, _, self.depth = shared.w_slots.shape
        self.steps = x.values.shape[1] // (self.depth * splits)
        self.warpgroup = lax.axis_index("warpgroup")

    def run(self, queue: Queue, tiles: Ref, columns: int) -> None:
        def each_job(work: Callable[[Job], None], draws: bool) -> None:
            def take(number: jax.Array, steps: jax.Array) -> jax.Array:
                work(find_job(tiles, columns, number, steps))
                return steps + self.steps

            queue.each_job(tiles.used[0] * columns, take, jnp.int32(0), draws)

        @pl.when(self.warpgroup == 2)
        def _producer() -> None:
            plgpu.set_max_registers(24, action="decrease")
            each_job(self.load, draws=True)
            for slot in range(STAGES):  # A block may not end with an arrival that nobody awaited.
                plgpu.barrier_wait(self.shared.empty.at[slot])

        @pl.when(self.warpgroup < 2)
        def _consumer() -> None:
            plgpu.set_max_registers(240, action="increase")
            for slot in range(STAGES):
                plgpu.barrier_arrive(self.shared.empty.at[slot])
            each_job(self.consume, draws=False)
            plgpu.wait_smem_to_gmem(0)

    def slot(self, job: Job, step: jax.Array) -> jax.Array:
        return (job.steps + step) & (STAGES - 1)

    def panels_of(self, job: Job) -> list[tuple[Ref, jax.Array]]:
        """Each panel's matrix, and its place in that."""
        span, column = self.panels // len(self.matrices), lax.div(job.column, self.splits)
        return [(matrix, column * span + i) for matrix in self.matrices for i in range(span)]

    def load(self, job: Job) -> None:
        shared, panels = self.shared, self.panels_of(job)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            slot, group = self.slot(job, step), lax.rem(job.column, self.splits) * self.steps + step
            full, depth = shared.full[0].at[slot], pl.ds(group * self.depth, self.depth)
            scales = [m.scales[job.expert, at, group] for m, at in panels if self.numerics.span]

            @pl.when(step & 1 == 0)  # Two steps are asked for together: memory likes 256 bytes.
            def _await_two_slots() -> None:
                plgpu.barrier_wait(shared.empty.at[slot])
                following = shared.empty.at[self.slot(job, step + 1)]
                pl.when(step + 1 < self.steps)(lambda: plgpu.barrier_wait(following))

            def copy_rows(count: int) -> None:
                x = self.x.values.at[pl.ds(job.tile * TILE, count), depth]
                plgpu.copy_gmem_to_smem(x, shared.x_slots.at[slot, pl.ds(0, count)], full)

            if self.sources is None:
                lax.cond(job.rows > HALF, lambda: copy_rows(TILE), lambda: copy_rows(HALF))
            else:
                rows, column = self.sources.at[pl.ds(job.tile * TILE, TILE)], group * self.depth
                into = shared.x_slots, shared.full[0], slot
                mosaic_gather.gather_rows(self.x.values, column, rows, job.rows, *into)
            for i, (matrix, at) in enumerate(panels):
                w = matrix.values.at[job.expert, pl.ds(at * TILE, TILE), depth]
                plgpu.copy_gmem_to_smem(w, shared.w_slots.at[slot, i], shared.full[i].at[slot])
            if self.numerics.scaling:
                x_scales = self.x.scales.at[group, pl.ds(job.tile * TILE, TILE)]
                plgpu.commit_smem()  # Orders the copy after the ordinary reads of the last scales.
                plgpu.copy_gmem_to_smem(x_scales, shared.x_scales.at[slot], full)
                for i, scale in enumerate(scales):
                    shared.w_scales[slot, i] = scale
                plgpu.barrier_arrive(full)

    def consume(self, job: Job) -> None:
        def compute() -> None:
            self.finish(self.sum_fp8(job) if self.numerics.scaling else self.sum_bf16(job), job)

        def let_pass() -> None:
            @pl.loop(0, self.steps)
            def _(step: jax.Array) -> None:
                for full in self.shared.full:
                    plgpu.barrier_wait(full.at[self.slot(job, step)])
                plgpu.barrier_arrive(self.shared.empty.at[self.slot(job, step)])

        lax.cond(job.rows > self.warpgroup * HALF, compute, let_pass)

    def operands(self, slot: jax.Array, panel: int) -> tuple[Ref, Ref]:
        x = self.shared.x_slots.at[slot, pl.ds(self.warpgroup * HALF, HALF)]
        return x, self.shared.w_slots.at[slot, panel].transpose((1, 0))

    def sum_fp8(self, job: Job) -> list[jax.Array]:
        shared, rows = self.shared, pl.ds(self.warpgroup * HALF, HALF)

        def add_step(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            slot, sums, layout = self.slot(job, step), [], plgpu.Layout.WGMMA.reduce(1)
            for i, total in enumerate(totals):
                # This wait and the barrier below also keep the compiler from starting one panel
                # before the other is summed, which spills.
                plgpu.barrier_wait(shared.full[i].at[slot])
                scale = plgpu.load(shared.x_scales.at[slot, rows], layout=layout, optimized=False)
                if self.numerics.span:
                    scale *= shared.w_scales[slot, i]
                partial = matmul(*self.operands(slot, i))
                if i == self.panels - 1:
                    plgpu.barrier_arrive(shared.empty.at[slot])
                sums.append(lax.optimization_barrier(total + partial * across(scale, TILE)))
            return sums

        return lax.fori_loop(0, self.steps, add_step, [zeros(HALF, TILE)] * self.panels)

    def sum_bf16(self, job: Job) -> list[jax.Array]:
        def sum_steps(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, self.steps)
            def _(step: jax.Array) -> None:
                slot = self.slot(job, step)
                for i, accumulator in enumerate(accumulators):
                    plgpu.barrier_wait(self.shared.full[i].at[slot])
                    plgpu.wgmma(accumulator, *self.operands(slot, i))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(self.shared.empty.at[slot])

            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(sum_steps, *[plgpu.ACC((HALF, TILE), jnp.float32)] * self.panels)

    def finish(self, totals: list[jax.Array], job: Job) -> None:
        """Applies the outer scales, the biases and the activation, and writes the result."""
        panels, part = self.panels_of(job), self.out[0].shape[0] // self.splits
        first_row = lax.rem(job.column, self.splits) * part + job.tile * TILE
        first_row += self.warpgroup * HALF
        for i, (matrix, at) in enumerate(panels):
            if matrix.outer is not None:
                totals[i] *= _for_each_output(matrix.outer, job.expert, at)
            if matrix.bias is not None:
                totals[i] += _for_each_output(matrix.bias, job.expert, at)
        if len(self.matrices) == 2:
            totals = [activate(totals[0], totals[1], self.swiglu)]
        if len(self.out) == 2:
            scale = _scale_of(totals[0], self.numerics.scaling)
            self.out[1][job.column, pl.ds(first_row, HALF)] = scale
            totals[0] *= across(1 / scale, TILE)
        write = self.write_interleaved if self.interleaved else self.write
        for total, (_, at) in zip(totals, panels, strict=False):
            write(total, job, first_row, at)

    def write(self, total: jax.Array, _: Job, first_row: jax.Array, panel: jax.Array) -> None:
        """Writes a warpgroup's outputs [HALF, TILE] by way of shared memory."""
        staging, width = self.shared.staging, self.shared.staging.shape[2]
        for first in range(0, TILE, width):
            columns = total[:, first : first + width].astype(staging.dtype)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[self.warpgroup] = columns
            plgpu.commit_smem()
            target = self.out[0].at[pl.ds(first_row, HALF), pl.ds(panel * TILE + first, width)]
            plgpu.copy_smem_to_gmem(staging.at[self.warpgroup], target)

    def write_interleaved(
        self, total: jax.Array, job: Job, first_row: jax.Array, panel: jax.Array
    ) -> None:
        """Writes the real rows straight from the registers, so the next job waits for no copy."""
        out, row = self.out[0], row_numbers(HALF)
        places = (first_row + row) * (out.shape[1] // TILE) + panel
        places = jnp.where(row + self.warpgroup * HALF < job.rows, places, -1)
        mosaic_scatter.scatter_rows(out, places, total.astype(out.dtype), interleaved=True)


def _for_each_output(values: Ref, expert: jax.Array, panel: jax.Array) -> jax.Array:
    """A panel of `values` [E, 1 or N], as a scalar or in each of a warpgroup's rows."""
    if values.shape[1] == 1:
        return values[expert, 0]
    values = values.at[expert, pl.ds(panel * TILE, TILE)]
    values = plgpu.load(values, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(values, (HALF, TILE), (1,))


def _scale_of(total: jax.Array, scaling: str | None) -> jax.Array:
    """The scale at which each row of `total` fits in E4M3."""
    amax = jnp.maximum(jnp.abs(total).max(1), AMAX_FLOOR)
    if scaling != "power":
        return amax * (1 / FP8_MAX)
    # Rounded up in the bits: 448 is 1.75 * 2 ** 8.
    bits = lax.bitcast_convert_type(amax, jnp.int32) + (0x1FFFFF - (8 << 23))
    return lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
