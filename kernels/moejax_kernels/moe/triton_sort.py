"""Sorts (token, expert) pairs by expert into tiles of rows, and sums the rows back by token."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.gemm import Tiles


@triton.jit
def count_pairs(
    ids_ptr: tl.tensor, counts_ptr: tl.tensor, PAIRS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """A program counts one expert's pairs."""
    matches = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, PAIRS, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        matches += (tl.load(ids_ptr + pair, pair < PAIRS, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts_ptr + tl.program_id(0), tl.sum(matches, 0))


@triton.jit
def place_pairs(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    position_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    used_ptr: tl.tensor,
    PAIRS: tl.constexpr,
    E: tl.constexpr,
    TILES: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    E_PADDED: tl.constexpr,
) -> None:
    """Program e places expert e's pairs and tiles; program E marks empty pairs and spare tiles."""
    me = tl.program_id(0)
    expert = tl.arange(0, E_PADDED)
    counts = tl.load(counts_ptr + expert, expert < E, 0)
    first_tile = tl.sum(tl.where(expert < me, (counts + TILE - 1) // TILE, 0), 0)
    count = tl.sum(tl.where(expert == me, counts, 0), 0)
    if me == E:
        tl.store(used_ptr, first_tile)

    tiles = tl.where(me == E, TILES - first_tile, (count + TILE - 1) // TILE)
    for first in range(0, tiles, 128):
        tile = first + tl.arange(0, 128)
        rows = tl.maximum(tl.minimum(count - tile * TILE, TILE), 0)
        tl.store(expert_ptr + first_tile + tile, tl.minimum(me, E - 1), tile < tiles)
        tl.store(rows_ptr + first_tile + tile, rows, tile < tiles)

    row = first_tile * TILE
    for first in range(0, PAIRS, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        ids = tl.load(ids_ptr + pair, pair < PAIRS, 0)
        mine = (tl.where((ids >= 0) & (ids < E), ids, E) == me) & (pair < PAIRS)
        position = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(position_ptr + pair, tl.where(me == E, -1, position), mine)
        row += tl.sum(mine.to(tl.int32), 0)


@triton.jit
def sum_rows(
    rows_ptr: tl.tensor,
    position_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    H: tl.constexpr,
    TOP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program sums CHUNK channels of one token."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for choice in tl.static_range(TOP):
        row = tl.load(position_ptr + token * TOP + choice).to(tl.int64)
        weight = tl.where(row >= 0, tl.load(weights_ptr + token * TOP + choice), 0.0)
        end = tl.multiple_of(tl.where(row >= 0, H, 0), 16)
        total += weight * tl.load(rows_ptr + row * H + channel, channel < end, 0.0)
    tl.store(out_ptr + token * H + channel, total, channel < H)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def sort_pairs(ids: jax.Array, experts: int, tile: int) -> tuple[jax.Array, Tiles]:
    """ids [T, k] -> each pair's row [T, k], or -1 if it is empty, and the tiles they fill."""
    pairs = ids.size
    tiles = (pairs + min(pairs, experts) * (tile - 1)) // tile  # The most that any routing needs.
    chunk = min(max(triton.next_power_of_2(pairs), 128), 4096)
    shared = {"PAIRS": pairs, "CHUNK": chunk, "num_warps": 8 if chunk > 1024 else 4}
    counts = triton_launch.call(count_pairs, (experts,), ids, out=_ints(experts), **shared)
    position, *table = triton_launch.call(
        place_pairs,
        (experts + 1,),
        ids,
        counts,
        out=(_ints(*ids.shape), _ints(tiles), _ints(tiles), _ints(1)),
        E=experts,
        TILES=tiles,
        TILE=tile,
        E_PADDED=triton.next_power_of_2(experts),
        **shared,
    )
    return position, Tiles(*table)


def combine(rows: jax.Array, position: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum of each token's rows: rows [R, H], position and weights [T, k] -> [T, H]."""
    (tokens, top_k), hidden = position.shape, rows.shape[1]
    return triton_launch.call(
        sum_rows,
        (tokens, triton.cdiv(hidden, 1024)),
        rows,
        position,
        weights,
        out=jax.ShapeDtypeStruct((tokens, hidden), rows.dtype),
        H=hidden,
        TOP=top_k,
        CHUNK=1024,
    )
