"""The gated delta rule in Triton. `xla.py` states the chunked form.

The columns of a head's memory never mix, so a program keeps COLUMNS of them in float32 registers
over all of a sequence's new tokens, and reads and writes them once. Decode is that one kernel.

Prefill has two. `solve_chunks` does all that needs no memory, for every chunk at once, and leaves
`scan_chunks` three dependent products for each chunk. Queries and keys enter the tensor cores as
they are given, and their lengths and the decays are applied to the float32 results. Similar
keys make the sums within a chunk cancel, so those are products of float16, which has three more
bits than bfloat16. Values beyond its range of 65,504 give NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.ops.attention.triton_parts import batch_sizes, find_tile
from moejax_kernels.ops.delta_rule import operands
from moejax_kernels.ops.delta_rule.operands import Tokens
from moejax_kernels.paging import RaggedBatch, max_tiles
from moejax_kernels.triton_states import find_span

CHUNK, LEVELS = tl.constexpr(operands.CHUNK), tl.constexpr(operands.LEVELS)
NORM_EPS = tl.constexpr(operands.NORM_EPS)
# With 32 heads of 128, one sequence gives 128 programs for 132 cores, and rows of 128 bytes.
COLUMNS = tl.constexpr(32)
# This much decay leaves 2e-9 of the memory. More would only cost a chunk's sums their precision.
MIN_LOG_DECAY = tl.constexpr(-20.0)


@triton.jit
def _inverse_length(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), axis) + NORM_EPS)


@triton.jit
def _own_columns(
    memory_ptr: tl.tensor, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, head and columns, and the addresses [K, COLUMNS] of its memory."""
    sequence, head = tl.program_id(1), tl.program_id(0) // (V // COLUMNS)
    column = tl.program_id(0) % (V // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    memory_ptr += (sequence.to(tl.int64) * HEADS + head) * K * V
    return sequence, head, column, memory_ptr + tl.arange(0, K)[:, None] * V + column[None, :]


@triton.jit
def _zero_rows(out_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, PITCH: tl.constexpr) -> None:
    """Zeroes the columns at `out_ptr` [COLUMNS] in the rows from `first` up to `end`."""
    for start in range(first, end, CHUNK):
        row = (start + tl.arange(0, CHUNK)[:, None]).to(tl.int64)
        tl.store(out_ptr[None, :] + row * PITCH, tl.zeros((CHUNK, COLUMNS), tl.float32), row < end)


@triton.jit
def step_tokens(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    memory_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """A program takes some columns of one head through one sequence, token by token."""
    sequence, head, column, memory_ptr = _own_columns(memory_ptrs[0], HEADS, K, V)
    first, begin, end, resumes = find_span(sequence, starts_ptr, lengths_ptr, T, B)
    _zero_rows(out_ptr + head * V + column, first, begin, HEADS * V)
    if begin == end:
        return
    memory = tl.load(memory_ptr, resumes, 0.0)
    for row in range(begin, end):
        at = head.to(tl.int64) + row * HEADS
        q = tl.load(q_ptr + at // GROUP * K + tl.arange(0, K)).to(tl.float32)
        k = tl.load(k_ptr + at // GROUP * K + tl.arange(0, K)).to(tl.float32)
        v = tl.load(v_ptr + at * V + column).to(tl.float32)
        q, k = (q * (SCALE * _inverse_length(q, 0)))[:, None], (k * _inverse_length(k, 0))[:, None]
        memory *= tl.exp(tl.load(log_decay_ptr + at))
        update = tl.load(beta_ptr + at) * (v - tl.sum(memory * k, 0))
        memory += k * update[None, :]
        tl.store(out_ptr + at * V + column, tl.sum(memory * q, 0))
    tl.store(memory_ptr, memory)


@triton.jit
def _invert(matrix: tl.tensor) -> tl.tensor:
    """The inverse of the identity plus `matrix` [CHUNK, CHUNK], which is zero from its diagonal up.

    Each level joins the inverses of pairs of diagonal blocks. With unit keys no entry exceeds 1,
    so float16 is as precise as TF32 here, at twice the speed.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -matrix, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, matrix, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@triton.jit
def solve_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    solution_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """A program takes one head of one chunk.

    It writes the chunk's rows of two matrices [T, heads, CHUNK]: the solution turns the tokens'
    errors into their updates, and the scores turn the updates into outputs. The factors
    [heads, 4, T] scale what a query reads, what a key reads, what a key writes, and the memory.
    """
    head = tl.program_id(0) % HEADS
    _, first, count, start = find_tile(
        tl.program_id(0) // HEADS, starts_ptr, lengths_ptr, T, B, B_PADDED, CHUNK
    )
    if start + count <= 0:
        return
    token = tl.arange(0, CHUNK)
    i, j, real = token[:, None], token[None, :], (token < count) & (start + token >= 0)
    at = (first + token).to(tl.int64) * HEADS + head
    key_at = (at // GROUP * K)[:, None] + tl.arange(0, K)[None, :]
    q, k = tl.load(q_ptr + key_at, real[:, None], 0.0), tl.load(k_ptr + key_at, real[:, None], 0.0)
    q_unit, k_unit = SCALE * _inverse_length(q, 1), _inverse_length(k, 1)
    beta, log_decay = tl.load(beta_ptr + at, real, 0.0), tl.load(log_decay_ptr + at, real, 0.0)
    log_decay = tl.where(log_decay < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decay)
    so_far, total = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)

    factors_ptr += head.to(tl.int64) * 4 * T + first + token
    tl.store(factors_ptr, q_unit * tl.exp(so_far), real)
    tl.store(factors_ptr + T, k_unit * tl.exp(so_far), real)
    tl.store(factors_ptr + 2 * T, k_unit * tl.exp(total - so_far), real)
    tl.store(factors_ptr + 3 * T, tl.exp(so_far), real)

    between = tl.exp(tl.where(i >= j, so_far[:, None] - so_far[None, :], -float("inf")))
    between *= k_unit[None, :]
    scores = tl.dot(q, tl.trans(k)) * between * q_unit[:, None]
    tl.store(scores_ptr + at[:, None] * CHUNK + j, scores, real[:, None])
    overlaps = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * (beta * k_unit)[:, None], 0.0)
    solution = _invert(overlaps) * beta[None, :]
    tl.store(solution_ptr + at[:, None] * CHUNK + j, solution, real[:, None])


@triton.jit
def scan_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    solution_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    memory_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """A program takes some columns of one head through one sequence, chunk by chunk."""
    sequence, head, column, memory_ptr = _own_columns(memory_ptrs[0], HEADS, K, V)
    first, begin, end, resumes = find_span(sequence, starts_ptr, lengths_ptr, T, B)
    if begin == end:
        _zero_rows(out_ptr + head * V + column, first, end, HEADS * V)
        return
    memory, token = tl.load(memory_ptr, resumes, 0.0), tl.arange(0, CHUNK)
    factors_ptr += head.to(tl.int64) * 4 * T
    for start in range(first, end, CHUNK):
        row, last = start + token[:, None], tl.minimum(end, start + CHUNK) - 1
        real, at = (row >= begin) & (row < end), row.to(tl.int64) * HEADS + head
        key_row = row.to(tl.int64) * (HEADS // GROUP) + head // GROUP
        key_at = key_row * K + tl.arange(0, K)[None, :]
        q, k = tl.load(q_ptr + key_at, real, 0.0), tl.load(k_ptr + key_at, real, 0.0)
        v = tl.load(v_ptr + at * V + column[None, :], real, 0.0)
        solution = tl.load(solution_ptr + at * CHUNK + token[None, :], real, 0.0)
        scores = tl.load(scores_ptr + at * CHUNK + token[None, :], real, 0.0)
        query_reads = tl.load(factors_ptr + row, real, 0.0)
        key_reads = tl.load(factors_ptr + T + row, real, 0.0)
        key_writes = tl.load(factors_ptr + 2 * T + row, real, 0.0)
        decay = tl.load(factors_ptr + 3 * T + last, last >= begin, 1.0)

        rounded = memory.to(k.dtype)
        errors = v.to(tl.float32) - key_reads * tl.dot(k, rounded)
        updates = tl.dot(solution, errors.to(tl.float16))
        out = tl.dot(scores, updates.to(tl.float16), query_reads * tl.dot(q, rounded))
        tl.store(out_ptr + at * V + column[None, :], out, row < end)
        memory = tl.dot(tl.trans(k), (updates * key_writes).to(k.dtype), memory * decay)
    tl.store(memory_ptr, memory)


@functools.partial(jax.jit, static_argnames="scale")
def recurrent(
    tokens: Tokens, memory: jax.Array, batch: RaggedBatch, scale: float
) -> tuple[jax.Array, jax.Array]:
    grid, launch = _over_sequences(tokens, memory, batch)
    inputs = *tokens, batch.starts, batch.lengths
    out, (memory,) = triton_launch.call(step_tokens, grid, *inputs, **launch, SCALE=scale)
    return out, memory


@functools.partial(jax.jit, static_argnames="scale")
def chunked(
    tokens: Tokens, memory: jax.Array, batch: RaggedBatch, scale: float
) -> tuple[jax.Array, jax.Array]:
    q, k, v, log_decay, beta = tokens
    rows, heads, _ = v.shape
    matrices = jax.ShapeDtypeStruct((rows, heads, operands.CHUNK), jnp.float16)
    solved = triton_launch.call(
        solve_chunks,
        (max_tiles(batch, rows, operands.CHUNK) * heads,),
        *(q, k, log_decay, beta, batch.starts, batch.lengths),
        out=(matrices, matrices, jax.ShapeDtypeStruct((heads, 4, rows), jnp.float32)),
        **batch_sizes(batch, rows),
        HEADS=heads,
        GROUP=heads // q.shape[1],
        K=q.shape[2],
        SCALE=scale,
        num_warps=4,
    )
    # A stage holds 52 KB of one chunk's operands, and compute capability 8.9 has 99 KB in all.
    stages = 3 if devices.required_gpu().capability in (90, 100) else 2
    grid, launch = _over_sequences(tokens, memory, batch)
    inputs = q, k, v, *solved, batch.starts, batch.lengths
    out, (memory,) = triton_launch.call(scan_chunks, grid, *inputs, **launch, num_stages=stages)
    return out, memory


def _over_sequences(
    tokens: Tokens, memory: jax.Array, batch: RaggedBatch
) -> tuple[tuple[int, int], dict[str, Any]]:
    """A grid over the blocks of columns, heads and sequences, padding included; and its options."""
    (rows, key_heads, _), (_, heads, key_size, value_size) = tokens.q.shape, memory.shape
    return (heads * value_size // COLUMNS.value, len(batch.lengths) + 1), {
        "in_place": (memory,),
        "out": jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype),
        "T": rows,
        "B": len(batch.lengths),
        "HEADS": heads,
        "GROUP": heads // key_heads,
        "K": key_size,
        "V": value_size,
        "num_warps": 4,
    }
