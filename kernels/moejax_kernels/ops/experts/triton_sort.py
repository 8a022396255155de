"""Sorts (token, expert) pairs by expert into tiles of rows, and sums the rows back by token."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.gemm import TileMap

_CHUNK = 1024  # The number of pairs that a program loads at once.
_PARTS = 16  # The most parts that the pairs are split into, each with its own counts.


@triton.jit
def _experts_of(
    ids_ptr: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr, E: tl.constexpr
) -> tl.tensor:
    """Each pair's expert, which is E if the pair is empty or past the end."""
    ids = tl.load(ids_ptr + pair, pair < PAIRS, E)
    return tl.where((ids >= 0) & (ids < E), ids, E)


@triton.jit
def _count_part(
    ids_ptr: tl.tensor, part: tl.tensor, PAIRS: tl.constexpr, E: tl.constexpr, PART: tl.constexpr,
    CHUNK: tl.constexpr, BINS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, PART, CHUNK):
        ids = _experts_of(ids_ptr, part * PART + first + tl.arange(0, CHUNK), PAIRS, E)
        counts += tl.histogram(ids, BINS, ids < E)
    return counts


@triton.jit
def count_pairs(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    PAIRS: tl.constexpr,
    E: tl.constexpr,
    PART: tl.constexpr,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """A program counts every expert's pairs in one part."""
    counts = _count_part(ids_ptr, tl.program_id(0), PAIRS, E, PART, CHUNK, BINS)
    tl.store(counts_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit
def place_pairs(
    ids_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    position_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    first_ptr: tl.tensor,
    end_ptr: tl.tensor,
    used_ptr: tl.tensor,
    PAIRS: tl.constexpr,
    E: tl.constexpr,
    PARTS: tl.constexpr,
    PART: tl.constexpr,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    TILES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Program (e, p) places expert e's pairs in part p. Expert E has empty pairs and spare tiles.

    Without `counts_ptr` there is one part, which every program counts for itself.
    """
    me, part = tl.program_id(0), tl.program_id(1)
    expert, parts = tl.arange(0, BINS), tl.arange(0, PARTS)
    if counts_ptr is None:
        counts, earlier = _count_part(ids_ptr, part, PAIRS, E, PART, CHUNK, BINS), 0
    else:
        counts = tl.sum(tl.load(counts_ptr + parts[:, None] * BINS + expert[None, :]), 0)
        earlier = tl.sum(tl.load(counts_ptr + parts * BINS + me, (parts < part) & (me < E), 0), 0)
    first_tile = tl.sum(tl.where(expert < me, (counts + TILE - 1) // TILE, 0), 0)

    if part == 0:
        count = tl.sum(tl.where(expert == me, counts, 0), 0)
        end = tl.where(me == E, TILES, first_tile + (count + TILE - 1) // TILE)
        tl.store(used_ptr, first_tile, me == E)
        for first in range(first_tile, end, 128):
            tile = first + tl.arange(0, 128)
            rows = tl.maximum(tl.minimum(count - (tile - first_tile) * TILE, TILE), 0)
            tl.store(expert_ptr + tile, tl.minimum(me, E - 1), tile < end)
            tl.store(rows_ptr + tile, rows, tile < end)
            tl.store(first_ptr + tile, first_tile, tile < end)
            tl.store(end_ptr + tile, end, tile < end)

    row = first_tile * TILE + earlier
    for first in range(0, PART, CHUNK):
        pair = part * PART + first + tl.arange(0, CHUNK)
        mine = (_experts_of(ids_ptr, pair, PAIRS, E) == me) & (pair < PAIRS)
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
    INTERLEAVED: tl.constexpr,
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
    if INTERLEAVED:
        total = total.reshape(CHUNK // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(CHUNK)
    tl.store(out_ptr + token * H + channel, total, channel < H)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def sort_pairs(ids: jax.Array, experts: int, tile: int) -> tuple[jax.Array, TileMap]:
    """ids [T, k] -> each pair's row [T, k], or -1 if it is empty, and the tiles they fill."""
    pairs = ids.size
    tiles = (pairs + min(pairs, experts) * (tile - 1)) // tile  # The most that any routing needs.
    chunk = min(max(triton.next_power_of_2(pairs), 128), _CHUNK)
    parts = min(triton.next_power_of_2(triton.cdiv(pairs, chunk)), _PARTS)
    bins = max(triton.next_power_of_2(experts), 32)
    part = triton.cdiv(pairs, parts * chunk) * chunk
    sizes = {"PAIRS": pairs, "E": experts, "PART": part, "CHUNK": chunk, "BINS": bins}
    counts = None
    if parts > 1:
        out = _ints(parts, bins)
        counts = triton_launch.call(count_pairs, (parts,), ids, out=out, num_warps=8, **sizes)
    position, *table = triton_launch.call(
        place_pairs,
        (experts + 1, parts),
        ids,
        counts,
        out=(_ints(*ids.shape), *[_ints(tiles)] * 4, _ints(1)),
        PARTS=parts,
        TILES=tiles,
        TILE=tile,
        **sizes,
    )
    return position, TileMap(*table)


def combine(
    rows: jax.Array, position: jax.Array, weights: jax.Array, interleaved: bool = False
) -> jax.Array:
    """The weighted sum of each token's rows: rows [R, H], position and weights [T, k] -> [T, H].

    The rows' columns may be `interleaved`, as `scatter_rows` writes them.
    """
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
        INTERLEAVED=interleaved,
    )
