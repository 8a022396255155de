"""The causal convolutions in one Triton launch, in which each part has its programs.

A program takes some channels of a tile of one sequence's tokens. A tile has at least `width - 1`
tokens, so only a sequence's first tile reads the recent inputs, and it can replace them in place.
"""

import itertools

import jax
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.ops.attention.triton_parts import batch_sizes, find_tile
from moejax_kernels.ops.causal_conv import MAX_PARTS, Arrays
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.paging import DECODE_ROWS, RaggedBatch, max_tiles, query_len
from moejax_kernels.triton_states import find_span


@triton.jit
def _input_at(
    row: tl.tensor, live: tl.tensor, x_ptr: tl.tensor, recent_ptr: tl.tensor, begin: tl.tensor,
    resumes: tl.tensor, PITCH: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's inputs at some rows. Before its first row come its recent inputs."""
    is_new = row >= begin
    new = tl.load(x_ptr + row.to(tl.int64) * PITCH, live & is_new, 0.0)
    earlier = tl.load(recent_ptr + (row - begin + WIDTH - 1) * SIZE, live & ~is_new & resumes, 0.0)
    return tl.where(is_new, new, earlier)


@triton.jit
def _convolve_block(
    block: tl.tensor, sequence: tl.tensor, first: tl.tensor, count: tl.tensor, x_ptr: tl.tensor,
    weight_ptr: tl.tensor, starts_ptr: tl.tensor, lengths_ptr: tl.tensor, recent_ptr: tl.tensor,
    out_ptr: tl.tensor, T: tl.constexpr, B: tl.constexpr, TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, KEPT_PADDED: tl.constexpr, PITCH: tl.constexpr,
    START: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    first_row, begin, end, resumes = find_span(sequence, starts_ptr, lengths_ptr, T, B)
    channel = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    x_ptr += START + channel
    recent_ptr += sequence.to(tl.int64) * (WIDTH - 1) * SIZE + channel
    row, inside = first + tl.arange(0, TOKENS)[:, None], channel < SIZE
    mine = (row < first + count) & inside
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(WIDTH):
        source, live = row + (tap + 1 - WIDTH), mine & (row >= begin)
        x = _input_at(source, live, x_ptr, recent_ptr, begin, resumes, PITCH, SIZE, WIDTH)
        weight = tl.load(weight_ptr + channel * WIDTH + tap, inside, 0.0)
        total += x.to(tl.float32) * weight.to(tl.float32)
    tl.store(out_ptr + row.to(tl.int64) * SIZE + channel, total / (1 + tl.exp(-total)), mine)

    if (first == first_row) & (begin < end):
        place = tl.arange(0, KEPT_PADDED)[:, None]
        last_rows, kept = end + place + (1 - WIDTH), (place < WIDTH - 1) & inside
        last = _input_at(last_rows, kept, x_ptr, recent_ptr, begin, resumes, PITCH, SIZE, WIDTH)
        tl.debug_barrier()  # Every thread has read the old inputs before any is replaced.
        tl.store(recent_ptr + place * SIZE, last, kept)


@triton.jit
def convolve_tiles(
    x_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    recent_ptrs: tl.tuple,
    out_ptr: tl.tensor,
    second_out_ptr: tl.tensor,
    third_out_ptr: tl.tensor,
    T: tl.constexpr,
    B: tl.constexpr,
    B_PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEPT_PADDED: tl.constexpr,
    PITCH: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Part n has the channel blocks from BLOCKS[n] up to the next, and entry n of each tuple."""
    block, out_ptrs = tl.program_id(1), (out_ptr, second_out_ptr, third_out_ptr)
    sequence, first, count, _ = find_tile(
        tl.program_id(0), starts_ptr, lengths_ptr, T, B, B_PADDED, TOKENS
    )
    for n in tl.static_range(len(x_ptrs)):
        if (count > 0) & (block >= BLOCKS[n]) & (block < BLOCKS[n + 1]):
            _convolve_block(
                block - BLOCKS[n], sequence, first, count, x_ptrs[n], weight_ptrs[n], starts_ptr,
                lengths_ptr, recent_ptrs[n], out_ptrs[n], T, B, TOKENS, CHANNELS, WIDTH,
                KEPT_PADDED, PITCH[n], START[n], SIZE[n],
            )  # fmt: skip


@jax.jit
def convolve(
    inputs: tuple[ColumnSlice, ...], weights: Arrays, recent: Arrays, batch: RaggedBatch
) -> tuple[Arrays, Arrays]:
    tokens, dtype, width = len(inputs[0].array), inputs[0].array.dtype, weights[0].shape[1]
    kept = triton.next_power_of_2(width - 1)
    # A tile of 32 x 256 sums takes 32 registers of each thread in 8 warps.
    tile, warps = (kept, 4) if query_len(batch, tokens) <= DECODE_ROWS else (max(kept, 32), 8)
    blocks = [triton.cdiv(x.size, 256) for x in inputs]
    shapes = [*((tokens, x.size) for x in inputs), *[(1,)] * MAX_PARTS][:MAX_PARTS]
    outputs, recent = triton_launch.call(
        convolve_tiles,
        (max_tiles(batch, tokens, tile), sum(blocks)),
        tuple(x.array for x in inputs),
        weights,
        batch.starts,
        batch.lengths,
        in_place=recent,
        out=tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes),
        **batch_sizes(batch, tokens),
        TOKENS=tile,
        CHANNELS=256,
        WIDTH=width,
        KEPT_PADDED=kept,
        PITCH=tuple(x.array.shape[1] for x in inputs),
        START=tuple(x.start for x in inputs),
        SIZE=tuple(x.size for x in inputs),
        BLOCKS=tuple(itertools.accumulate(blocks, initial=0)),
        num_warps=warps,
    )
    return tuple(outputs[: len(inputs)]), recent
