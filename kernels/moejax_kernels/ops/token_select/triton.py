"""Token selection in Triton.

Scoring is a GEMM of keys by (token, head) columns. A thread of a tensor core's result holds a
quarter of a row, so the weighted sum over heads stays almost wholly within its registers.

Top-k cannot hold a row of scores in registers, and a bisection that read it again at every step
would take longer than the scoring. So it first narrows the row to a few candidates, in three reads.
"""

import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.ops.attention.triton_parts import AttentionTile, batch_sizes, find_tile
from moejax_kernels.paging import RaggedBatch, busy_tiles, max_tiles, query_len

_INFINITY = tl.constexpr(0x7F800000)  # The rank of infinity, which is its bits.
_NEVER = tl.constexpr(-0x7F800000)  # The rank of minus infinity, and of a token out of sight.


@triton.jit
def score_tokens(
    q_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    P: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens, each of GROUP heads with padding, and a split of the keys."""
    sequence, first, count, start = find_tile(
        tl.program_id(0), starts_ptr, lengths_ptr, T, B, B_PADDED, TOKENS
    )
    if count == 0:
        return
    column, channel = tl.arange(0, TOKENS * GROUP), tl.arange(0, D)[None, :]
    row = (first + column // GROUP).to(tl.int64) * HEADS + column % GROUP
    real = (column // GROUP < count) & (column % GROUP < HEADS)
    q = tl.load(q_ptr + row[:, None] * D + channel, real[:, None], 0.0)
    weights = tl.load(weights_ptr + row, real, 0.0)

    token, slot = tl.arange(0, TOKENS)[None, :], tl.arange(0, KEYS)[:, None]
    out_ptr += (first + token).to(tl.int64) * (P * PAGE) + slot
    steps = (tl.maximum(start + count, 0) + KEYS - 1) // KEYS
    split, splits = tl.program_id(1), tl.num_programs(1)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        page = tl.load(table_ptr + sequence * P + step * KEYS // PAGE).to(tl.int64)
        k = tl.load(keys_ptr + (page * PAGE + step * KEYS % PAGE) * D + (slot * D + channel))
        terms = tl.maximum(tl.dot(k, tl.trans(q)), 0.0) * weights[None, :]
        scores = tl.sum(tl.reshape(terms, (KEYS, TOKENS, GROUP)), 2)
        tl.store(out_ptr + step * KEYS, scores, token < count)


@triton.jit
def load_ranks(scores_ptr: tl.tensor, key: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """The scores at `key` as integers in the same order. Both zeros are 0, and NaN is infinity."""
    bits = tl.load(scores_ptr + key, visible, -float("inf")).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > _INFINITY, _INFINITY, tl.where(bits < 0, -size, size))


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded down, of two integers whose sum may overflow."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def find_threshold(ranks: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """A rank that exactly TOP of `ranks` reach, or else the highest that more of them do.

    It is above _NEVER, even if that leaves fewer.
    """
    low, high = tl.full((), _NEVER + 1, tl.int32), tl.max(ranks, 0) + 1
    reach = tl.sum((ranks >= low).to(tl.int32), 0)
    while (reach > TOP) & (low + 1 < high):
        middle = midpoint(low, high)
        count = tl.sum((ranks >= middle).to(tl.int32), 0)
        low, reach = tl.where(count >= TOP, middle, low), tl.where(count >= TOP, count, reach)
        high = tl.where(count >= TOP, high, middle)
    return low


@triton.jit
def count_row(
    scores_ptr: tl.tensor, seen: tl.tensor, threshold: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many of a row's first `seen` scores rank above the threshold, and how many at it."""
    above, tied = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, seen, WIDTH):
        key = first + tl.arange(0, WIDTH)
        ranks = load_ranks(scores_ptr, key, key < seen)
        above += (ranks > threshold).to(tl.int32)
        tied += (ranks == threshold).to(tl.int32)
    return tl.sum(above, 0), tl.sum(tied, 0)


@triton.jit
def append_best(
    out_ptr: tl.tensor, key: tl.tensor, ranks: tl.tensor, threshold: tl.tensor, ties: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Stores, in order, the keys that rank above the threshold and the first `ties` of those at it.

    Returns how many it stored, and how many more ties there is room for.
    """
    is_above, is_tied = ranks > threshold, ranks == threshold
    flags = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)  # One scan counts both.
    counts, totals = tl.cumsum(flags, 0), tl.sum(flags, 0)
    place = (counts & 0xFFFF) + tl.minimum(counts >> 16, ties) - 1
    tl.store(out_ptr + place, key, is_above | (is_tied & (counts >> 16 <= ties)))
    taken = tl.minimum(totals >> 16, ties)
    return (totals & 0xFFFF) + taken, ties - taken


@triton.jit
def keep_best_tokens(
    scores_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    K: tl.constexpr,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one query. Its registers hold WIDTH scores, at least twice TOP."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    seen = tl.minimum(tl.load(positions_ptr + row) + 1, K)
    scores_ptr += row * K
    out_ptr += row * TOP
    candidates_ptr += row * WIDTH

    # A rank that TOP of the lanes' maxima reach is one that at least TOP scores reach. If the
    # scores are in no particular order, fewer than 1.4 TOP do on average, however long the row is.
    maxima = tl.full((WIDTH,), _NEVER, tl.int32)
    for first in range(0, seen, WIDTH):
        maxima = tl.maximum(maxima, load_ranks(scores_ptr, first + lane, first + lane < seen))
    low, high = find_threshold(maxima, TOP), tl.max(maxima, 0) + 1

    # Otherwise, bisect over the whole row until the scores above the threshold fit.
    above, _ = count_row(scores_ptr, seen, low, WIDTH)
    while above > WIDTH:
        middle = midpoint(low, high)
        count, tied = count_row(scores_ptr, seen, middle, WIDTH)
        is_enough = count + tied >= TOP
        low, above = tl.where(is_enough, middle, low), tl.where(is_enough, count, above)
        high = tl.where(is_enough, high, middle)

    found, ties = tl.zeros((), tl.int32), WIDTH - above
    for first in range(0, seen, WIDTH):
        ranks = load_ranks(scores_ptr, first + lane, first + lane < seen)
        stored, ties = append_best(candidates_ptr + found, first + lane, ranks, low, ties)
        found += stored
    tl.debug_barrier()  # Threads now read the candidates that other threads stored.

    key = tl.load(candidates_ptr + lane, lane < found, 0)
    ranks = load_ranks(scores_ptr, key, lane < found)
    low = find_threshold(ranks, TOP)
    kept, _ = append_best(out_ptr, key, ranks, low, TOP - tl.sum((ranks > low).to(tl.int32), 0))
    tl.store(out_ptr + lane, -1, (lane >= kept) & (lane < TOP))


def pick_config(tokens: int, group: int) -> tuple[AttentionTile, int]:
    """The tile for a sequence's `tokens` tokens of `group` heads, and the programs for each SM."""
    if tokens * group <= 128:  # Decode streams the keys, and is bound by the memory.
        return AttentionTile(triton.next_power_of_2(tokens) * group, 64, 4, 5), 4
    # With 256 columns, a byte of keys from L2 feeds 256 operations. Two such programs fit an SM of
    # 9.0, so that one sums its heads while the other multiplies.
    return AttentionTile(256 if devices.required_gpu().capability == 90 else 128, 64, 4, 3), 8


@jax.jit
def token_scores(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch
) -> jax.Array:
    """q [T, heads, D], weights [T, heads] -> [T, K], uninitialized after a query's position."""
    (tokens, heads, width), pages, page_size = q.shape, batch.page_table.shape[1], keys.shape[2]
    group = max(triton.next_power_of_2(heads), 16)  # A tensor core takes no fewer columns.
    config, load = pick_config(query_len(batch, tokens), group)
    tile = config.rows // group
    splits = load * devices.required_gpu().cores // busy_tiles(batch, tokens, tile)
    return triton_launch.call(
        score_tokens,
        (max_tiles(batch, tokens, tile), min(max(1, splits), pages)),
        q,
        weights,
        keys,
        *batch.arrays,
        out=jax.ShapeDtypeStruct((tokens, pages * page_size), jnp.float32),
        **batch_sizes(batch, tokens),
        P=pages,
        PAGE=page_size,
        HEADS=heads,
        GROUP=group,
        D=width,
        TOKENS=tile,
        KEYS=math.gcd(config.keys, page_size),
        **config.launch,
    )


@functools.partial(jax.jit, static_argnames="top_k")
def top_tokens(scores: jax.Array, positions: jax.Array, top_k: int) -> jax.Array:
    """scores [T, K], each query's position [T] -> [T, top_k]."""
    width = max(2 * triton.next_power_of_2(top_k), 32)
    chosen, _ = triton_launch.call(
        keep_best_tokens,
        (len(scores),),
        scores,
        positions,
        out=tuple(jax.ShapeDtypeStruct((len(scores), n), jnp.int32) for n in (top_k, width)),
        K=scores.shape[1],
        TOP=top_k,
        WIDTH=width,
        num_warps=max(1, width // 512),  # With 16 scores, a thread needs 128 registers.
    )
    return chosen
