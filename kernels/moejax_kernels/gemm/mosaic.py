"""A grouped GEMM in Pallas Mosaic GPU, for Hopper and many rows.

One block stays on each multiprocessor and walks over output tiles. Its third warpgroup copies
operands into a ring of shared-memory slots; the other two multiply, 64 rows each.

A tile is 128 rows by two panels of 128 outputs: a gate and an up panel, or two neighbours. Two
panels read 48 KB a step for twice the work of one panel's 32 KB, which L2 cannot feed. With FP8,
each step's product has its own scale, so it is summed on the ordinary cores; taking the panels
in turn keeps that within 3 x 64 registers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import backends
from moejax_kernels.gemm import MOSAIC_TILE as TILE
from moejax_kernels.gemm import Matrix, Rows, Tiles
from moejax_kernels.minifloats import FP8_MAX
from moejax_kernels.mosaic_parts import Ref, across, product, swizzled, zeros
from moejax_kernels.rounding import AMAX_FLOOR
from moejax_kernels.swiglu import Swiglu, activate

HALF = TILE // 2
STAGES = 4  # Four slots of 48 KB and the output's staging fill the 227 KB of shared memory.


def grouped_gemm(
    x: Rows,
    weight: Matrix,
    up: Matrix | None,
    tiles: Tiles,
    swiglu: Swiglu = Swiglu(),
    scaling: str | None = None,
) -> Rows:
    """Multiplies each 128 rows of `x` [R, K] by their expert of `weight` [E, N, K] -> [R, N].

    With `up`, the result is SwiGLU of the two products, quantized by `scaling` if `x` is; otherwise
    it is bfloat16. Padding rows give padding rows, whatever they hold.
    """
    rows, n, dtype = len(x.values), weight.values.shape[1], x.values.dtype
    matrices = [weight] if up is None else [weight, up]
    fp8, gated = x.scales is not None, up is not None
    panels = 2 if gated or n % (2 * TILE) == 0 else 1
    depth = 128 // dtype.itemsize  # The widest swizzle, and for FP8 one scale group.
    out = [jax.ShapeDtypeStruct((rows, n), dtype if gated else jnp.bfloat16)]
    if fp8 and gated:
        out.append(jax.ShapeDtypeStruct((n // TILE, rows), jnp.float32))
    inputs, structure = jax.tree.flatten((x, matrices, tiles.expert, tiles.used))

    def body(*refs: Ref, **scratch: Ref) -> None:
        arguments = jax.tree.unflatten(structure, refs[: len(inputs)])
        _Block(*arguments, swiglu=swiglu, scaling=scaling, out=refs[len(inputs) :], **scratch).run()

    values, *scales = plgpu.kernel(
        body,
        out_type=out,
        scratch_types={
            "x_slots": swizzled((STAGES, TILE, depth), dtype),
            "w_slots": swizzled((STAGES, panels, TILE, depth), dtype),
            "staging": swizzled((2, HALF, TILE), out[0].dtype),
            "full": [  # For each panel; the first one's also awaits x.
                plgpu.Barrier(num_arrivals=2 - i, num_barriers=STAGES) for i in range(panels)
            ],
            "empty": plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        },
        grid=(backends.required_gpu().cores,),
        grid_names=("core",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )(*inputs)
    return Rows(values, scales[0] if scales else None)


class _Block:
    """The kernel's body: the references that its phases share, and a method for each phase."""

    def __init__(
        self, x: Rows, matrices: list[Ref], expert: Ref, used: Ref, *, swiglu: Swiglu,
        scaling: str | None, out: tuple[Ref, ...], x_slots: Ref, w_slots: Ref, staging: Ref,
        full: list[Ref], empty: Ref,
    ) -> None:  # fmt: skip
        self.x: Ref = x
        self.swiglu, self.scaling = swiglu, scaling
        self.matrices, self.expert, self.used, self.out = matrices, expert, used, out
        self.x_slots, self.w_slots = x_slots, w_slots
        self.staging, self.full, self.empty = staging, full, empty
        self.gated, self.fp8 = len(matrices) == 2, x.scales is not None
        _, self.panels, _, self.depth = w_slots.shape
        self.steps = x.values.shape[1] // self.depth
        self.warpgroup = lax.axis_index("warpgroup")

    def run(self) -> None:
        @pl.when(self.warpgroup == 2)
        def _producer() -> None:
            plgpu.set_max_registers(24, action="decrease")
            self.each_tile(self.load)
            for slot in range(STAGES):  # A block may not end with an arrival that nobody awaited.
                plgpu.barrier_wait(self.empty.at[slot])

        @pl.when(self.warpgroup < 2)
        def _consumer() -> None:
            plgpu.set_max_registers(240, action="increase")
            for slot in range(STAGES):
                plgpu.barrier_arrive(self.empty.at[slot])
            self.each_tile(self.compute)
            plgpu.wait_smem_to_gmem(0)

    def each_tile(self, phase: Callable[..., None]) -> None:
        """Calls `phase(slot_of_step, expert, row_tile, panels)` for each tile of this block.

        A panel is (matrix, column tile). Columns vary fastest, so the tiles of one expert
        run at the same time and share its weights in L2.
        """
        core, cores = lax.axis_index("core"), backends.required_gpu().cores
        span = 1 if self.gated else self.panels
        columns = self.out[0].shape[1] // (span * TILE)

        @pl.loop(0, lax.div(self.used[0] * columns - core + cores - 1, cores))
        def _(turn: jax.Array) -> None:
            index = turn * cores + core
            row, column = lax.div(index, columns), lax.rem(index, columns) * span
            panels = [(matrix, column + i) for matrix in self.matrices for i in range(span)]
            phase(
                lambda step: lax.rem(turn * self.steps + step, STAGES),
                self.expert[row], row, panels,
            )  # fmt: skip

    def load(self, slot_of: Any, expert: jax.Array, row: jax.Array, panels: list[Any]) -> None:
        rows = pl.ds(row * TILE, TILE)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            slot, depth = slot_of(step), pl.ds(step * self.depth, self.depth)
            plgpu.barrier_wait(self.empty.at[slot])
            x = self.x.values.at[rows, depth]
            plgpu.copy_gmem_to_smem(x, self.x_slots.at[slot], self.full[0].at[slot])
            for i, (matrix, column) in enumerate(panels):
                w = matrix.values.at[expert, pl.ds(column * TILE, TILE), depth]
                plgpu.copy_gmem_to_smem(w, self.w_slots.at[slot, i], self.full[i].at[slot])

    def compute(self, slot_of: Any, expert: jax.Array, row: jax.Array, panels: list[Any]) -> None:
        rows = pl.ds(row * TILE + self.warpgroup * HALF, HALF)
        totals = self.sum_fp8(slot_of, expert, rows, panels) if self.fp8 else self.sum_bf16(slot_of)
        for i, (matrix, column) in enumerate(panels):
            if matrix.bias is not None:
                bias = matrix.bias.at[expert, pl.ds(column * TILE, TILE)]
                bias = plgpu.load(bias, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
                totals[i] += lax.broadcast_in_dim(bias, (HALF, TILE), (1,))
        if self.gated:
            total = activate(totals[0], totals[1], self.swiglu)
            if self.fp8:
                amax = jnp.maximum(jnp.abs(total).max(1), AMAX_FLOOR)
                scale = amax * (1 / FP8_MAX)
                if self.scaling == "power":  # Rounded up in the bits: 448 is 1.75 * 2 ** 8.
                    bits = lax.bitcast_convert_type(amax, jnp.int32) + (0x1FFFFF - (8 << 23))
                    scale = lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
                self.out[1][panels[0][1], rows] = scale
                total *= across(1 / scale, TILE)
            totals = [total]
        for total, (_, column) in zip(totals, panels, strict=False):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self.staging[self.warpgroup] = total.astype(self.staging.dtype)
            plgpu.commit_smem()
            target = self.out[0].at[rows, pl.ds(column * TILE, TILE)]
            plgpu.copy_smem_to_gmem(self.staging.at[self.warpgroup], target)

    def operands(self, slot: jax.Array, panel: int) -> tuple[Ref, Ref]:
        x = self.x_slots.at[slot, pl.ds(self.warpgroup * HALF, HALF)]
        return x, self.w_slots.at[slot, panel].transpose((1, 0))

    def sum_fp8(
        self, slot_of: Any, expert: jax.Array, rows: Any, panels: list[Any]
    ) -> list[jax.Array]:
        def read_scales(step: Any) -> list[jax.Array]:
            layout = plgpu.Layout.WGMMA.reduce(1)
            x_scale = plgpu.load(self.x.scales.at[step, rows], layout=layout, optimized=False)
            return [x_scale, *(matrix.scales[expert, column, step] for matrix, column in panels)]

        def add_step(step: jax.Array, state: Any) -> Any:
            slot, (totals, (x_scale, *w_scales)) = slot_of(step), state
            # A step ahead, to hide the trip to L2.
            next_scales = read_scales(jnp.minimum(step + 1, self.steps - 1))
            sums = []
            for i, (total, w_scale) in enumerate(zip(totals, w_scales, strict=True)):
                # This wait and the barrier below also keep the compiler from starting one panel
                # before the other is summed, which spills.
                plgpu.barrier_wait(self.full[i].at[slot])
                partial = product(*self.operands(slot, i))
                if i == self.panels - 1:
                    plgpu.barrier_arrive(self.empty.at[slot])
                total += partial * across(x_scale * w_scale, TILE)
                sums.append(lax.optimization_barrier(total))
            return sums, next_scales

        start = [zeros(HALF, TILE) for _ in panels], read_scales(0)
        return lax.fori_loop(0, self.steps, add_step, start)[0]

    def sum_bf16(self, slot_of: Any) -> list[jax.Array]:
        def sum_steps(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, self.steps)
            def _(step: jax.Array) -> None:
                slot = slot_of(step)
                for i, accumulator in enumerate(accumulators):
                    plgpu.barrier_wait(self.full[i].at[slot])
                    plgpu.wgmma(accumulator, *self.operands(slot, i))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(self.empty.at[slot])

            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(sum_steps, *[plgpu.ACC((HALF, TILE), jnp.float32)] * self.panels)
