"""The expert layer around a grouped GEMM, which the Triton and Mosaic backends share."""

from collections.abc import Callable, Sequence

import jax

from moejax_kernels.gemm import Matrix, Rows, Tiles
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.moe.triton_sort import combine, sort_pairs

GroupedGemm = Callable[[Rows, Matrix, Matrix | None, Tiles], Rows]


def run(
    gemm: GroupedGemm,
    tile: int,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: Sequence[Matrix],
    scaling: str | None,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], (gate, up, down) -> [T, H], in tiles of `tile` rows."""
    gate, up, down = matrices
    position, tiles = sort_pairs(ids, len(gate.values), tile)
    rows = to_rows(x, position, len(tiles.expert) * tile, scaling)
    hidden = gemm(rows, gate, up, tiles)
    return combine(gemm(hidden, down, None, tiles).values, position, weights)
