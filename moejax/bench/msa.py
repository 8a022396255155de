"""Times MiniMax-M3's sparse attention: choosing the blocks, and attending to them."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from moejax.bench import Row
from moejax.bench.inputs import noise, random_cache, shuffled_batches
from moejax.bench.timing import time_us
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels import RaggedBatch, Selection, select_blocks, sparse_attention
from moejax_kernels.errors import check_choice
from moejax_models.cache import PAGE_SIZE

HEADS, KV_HEADS, WIDTH = 64, 4, 128
PREFILL = (8192, 32768, 131072)
DECODE = (32768, 131072)
BATCHES = (1, 32)

Case = tuple[int | None, int]  # The batch, which is None in prefill, and the length.


def cases(phase: str, lengths: Sequence[int], batches: Sequence[int]) -> list[Case]:
    check_choice("phase", phase, ("both", "prefill", "decode"))
    check_positive(length=lengths, batch=batches)
    prefill: list[Case] = [(None, length) for length in lengths or PREFILL]
    decode: list[Case] = [(batch, length) for batch in batches for length in lengths or DECODE]
    return (prefill if phase != "decode" else []) + (decode if phase != "prefill" else [])


def run(chosen: Sequence[Case], kv_cache: str, backend: str) -> Iterator[Row]:
    """A row for each case, with random inputs on shuffled pages."""
    for batch, length in chosen:
        case: Row = {"op": "msa-decode", "batch": batch} if batch else {"op": "msa-prefill"}
        case |= {"length": length, "format": "bfloat16", "kv_cache": kv_cache}
        with memory.out_of_memory_named():
            yield case | _measure(batch, length, kv_cache == "fp8", backend)


def make_inputs(batch: int | None, length: int, fp8: bool) -> tuple[Any, ...]:
    """Index queries and keys, queries, a cache, and batches on pages of their own in it."""
    sequences, new = (batch, 1) if batch else (1, length)
    copies = 1 if batch is None else 16 if batch < 8 else 2
    pages, batches = shuffled_batches(copies, sequences, new, length)
    cache = random_cache(pages, KV_HEADS, (WIDTH, WIDTH), fp8)
    index = noise(2, (sequences * new, KV_HEADS, WIDTH)), noise(3, (pages, 1, PAGE_SIZE, WIDTH))
    return index, (noise(4, (sequences * new, HEADS, WIDTH)), cache), batches


def _measure(batch: int | None, length: int, fp8: bool, backend: str) -> Row:
    def select(index: Any, batch: RaggedBatch) -> jax.Array:
        q, keys = index
        return select_blocks(q, keys, batch, Selection(), backend=backend)

    def attend(main: Any, choice: Any) -> jax.Array:
        return sparse_attention(*main, *choice, backend=backend)

    index, main, batches = make_inputs(batch, length, fp8)
    select_us = time_us(select, index, batches)
    attend_us = time_us(attend, main, [(one, jax.jit(select)(index, one)) for one in batches])
    times = {"us": select_us + attend_us, "select_us": select_us, "attend_us": attend_us}
    return {"device": memory.device_name()} | {name: round(us, 1) for name, us in times.items()}
