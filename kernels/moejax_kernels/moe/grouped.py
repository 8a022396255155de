"""The expert layer around a grouped GEMM, which the Triton and Mosaic backends share."""

from collections.abc import Callable

import jax

from moejax_kernels.gemm import Rows, Tiles
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.moe.triton_sort import combine, sort_pairs
from moejax_kernels.quantized import Weight

GroupedGemm = Callable[[Rows, Weight, Weight | None, Tiles], Rows]


def run(
    gemm: GroupedGemm,
    tile: int,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: tuple[Weight, Weight, Weight],
    fp8: bool,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], (gate, up, down) -> [T, H], in tiles of `tile` rows."""
    gate, up, down = matrices
    position, tiles = sort_pairs(ids, gate.shape[0], tile)
    rows = to_rows(x, position, len(tiles.expert) * tile, fp8)
    hidden = gemm(rows, gate, up, tiles)
    return combine(gemm(hidden, down, None, tiles).values, position, weights)
