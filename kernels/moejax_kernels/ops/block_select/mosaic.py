"""Block scoring in Pallas Mosaic GPU, for prefill.

A block of threads takes 256 (token, head) rows, and streams the sequence's pages past them.
Its third warpgroup copies pages into a ring of slots. Each of the other two has 128 rows, and
multiplies while its neighbour takes maxima.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax_kernels import mosaic_scatter
from moejax_kernels.mosaic_parts import COMPILER_PARAMS, Ref, matmul, row_numbers, swizzled, up_to
from moejax_kernels.paging import RaggedBatch, split_into_tiles

BLOCK = 128
ROWS = 256  # With 128, reading the pages from L2 takes longer than multiplying.
STAGES = 4


def _kernel(
    q: Ref, keys: Ref, table: Ref, tiles: Ref, out: Ref, q_tile: Ref, slots: Ref,
    q_ready: Ref, full: Ref, empty: Ref, *, heads: int,
) -> None:  # fmt: skip
    tile, warpgroup = tiles.shape[1] - 1 - lax.axis_index("tile"), lax.axis_index("warpgroup")
    sequence, first, start, seen = (tiles[i, tile] for i in range(4))
    blocks = lax.div(seen + BLOCK - 1, BLOCK)

    @pl.when(warpgroup == 2)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        plgpu.copy_gmem_to_smem(q.at[tile], q_tile, q_ready)

        @pl.loop(0, blocks)
        def _(block: jax.Array) -> None:
            slot, page = lax.rem(block, STAGES), table[sequence, block]
            plgpu.barrier_wait(empty.at[slot])
            plgpu.copy_gmem_to_smem(keys.at[page, 0], slots.at[slot], full.at[slot])

        for slot in range(STAGES):  # A block may not end with an arrival that nobody awaited.
            plgpu.barrier_wait(empty.at[slot])

    @pl.when(warpgroup < 2)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        mine = pl.ds(warpgroup * (ROWS // 2), ROWS // 2)
        for slot in range(STAGES):
            plgpu.barrier_arrive(empty.at[slot])
        row = row_numbers(ROWS // 2) + warpgroup * (ROWS // 2)
        position = start + lax.div(row, heads)
        places = jnp.where(position < seen, (first * heads + row) * table.shape[1], -table.shape[1])
        plgpu.barrier_wait(q_ready)

        def score(block: jax.Array, masked: bool) -> None:
            slot = lax.rem(block, STAGES)
            plgpu.barrier_wait(full.at[slot])
            logits = matmul(q_tile.at[mine], slots.at[slot].transpose((1, 0)))
            plgpu.barrier_arrive(empty.at[slot])
            if masked:
                logits = up_to(logits, position - block * BLOCK)
            mosaic_scatter.scatter_rows(out, places + block, logits.max(1))

        diagonal = jnp.minimum(lax.div(jnp.maximum(start + 1, 0), BLOCK), blocks)
        pl.loop(0, diagonal)(functools.partial(score, masked=False))
        pl.loop(diagonal, blocks)(functools.partial(score, masked=True))


@functools.partial(jax.jit, static_argnames="block_size")
def block_scores(q: jax.Array, keys: jax.Array, batch: RaggedBatch, block_size: int) -> jax.Array:
    """q [T, heads, 128] -> [T, heads, blocks], uninitialized after each query's own block."""
    (tokens, heads, width), pages = q.shape, batch.page_table.shape[1]
    size = ROWS // heads
    tiles, _ = split_into_tiles(batch, tokens, size)
    q_tiles = q.at[tiles[1, :, None] + jnp.arange(size)].get(mode="clip").reshape(-1, ROWS, width)
    scores = plgpu.kernel(
        functools.partial(_kernel, heads=heads),
        out_type=jax.ShapeDtypeStruct((tokens * heads * pages,), jnp.float32),
        scratch_types=[
            swizzled((ROWS, width), q.dtype),
            swizzled((STAGES, block_size, width), q.dtype),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
        grid=(tiles.shape[1],),
        grid_names=("tile",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(q_tiles, keys, batch.page_table, tiles)
    return scores.reshape(tokens, heads, pages)
