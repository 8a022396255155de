"""Times dense attention over a paged cache, and latent attention's prefill."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from moejax.bench import Row
from moejax.bench.inputs import noise, random_cache, shuffled_batches
from moejax.bench.mla import LATENT, ROPE
from moejax.bench.timing import time_us
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels import RaggedBatch, paged_attention
from moejax_kernels.errors import ArgumentError, check_choice
from moejax_kernels.ops.mla_heads import latent_heads


class Heads(NamedTuple):
    """A layer's heads. With `latent`, keys and values of `width` are expanded from latents."""

    queries: int
    kv: int
    width: int
    latent: bool = False


SHAPES = {  # The peers are timed on the first three.
    "qwen3-30b": Heads(32, 4, 128),
    "gpt-oss": Heads(64, 8, 64),
    "deepseek-v3": Heads(128, 1, 128, latent=True),
    "olmoe": Heads(16, 16, 128),
    "qwen3.5-35b": Heads(16, 2, 256),
}
PREFILL = (1, 8192, 8192), (8, 1024, 1024), (1, 8192, 32768)
DECODE = (1, 1, 32768), (64, 1, 8192)


class Case(NamedTuple):
    """`batch` sequences of `length` tokens, the last `new` of which are the queries."""

    shape: str
    batch: int
    new: int
    length: int


def cases(
    shapes: Sequence[str], batch: int | None, new: int | None, length: int | None
) -> list[Case]:
    """The step that the last three give, or else the usual ones, for each shape."""
    for shape in shapes:
        check_choice("shape", shape, tuple(SHAPES))
    if (batch, new, length) == (None,) * 3:  # `bench mla` has latent decode.
        usual = {name: PREFILL[:1] if SHAPES[name].latent else PREFILL + DECODE for name in shapes}
        return [Case(name, *step) for name, steps in usual.items() for step in steps]
    length = 8192 if length is None else length
    step = 1 if batch is None else batch, length if new is None else new, length
    check_positive(batch=step[0], new=step[1], length=length)
    if step[1] > length:
        raise ArgumentError(f"new must be at most the length, {length}; got {new}")
    return [Case(shape, *step) for shape in shapes]


def run(chosen: Sequence[Case], kv_cache: str, backend: str) -> Iterator[Row]:
    """A row for each case, with random inputs on shuffled pages."""
    for case in chosen:
        with memory.out_of_memory_named():
            us = time_us(*make_call(case, kv_cache == "fp8", backend))
        heads, pairs = SHAPES[case.shape], case.new * (case.length - (case.new - 1) / 2)
        flops = 2 * case.batch * pairs * heads.queries * (2 * heads.width + ROPE * heads.latent)
        row = {"op": "attention", **case._asdict(), "format": "bfloat16", "kv_cache": kv_cache}
        row |= {"device": memory.device_name()}
        yield row | {"us": round(us, 1), "tflop_s": round(flops / us / 1e6, 2)}


def make_call(
    case: Case, fp8: bool, backend: str
) -> tuple[Callable[..., jax.Array], Any, list[RaggedBatch]]:
    """The function to time, what its calls share, and batches on pages of their own."""
    heads, copies = SHAPES[case.shape], 16 if case.batch * case.new == 1 else 2
    pages, batches = shuffled_batches(copies, case.batch, case.new, case.length)
    queries = [noise(2, (case.batch * case.new, heads.queries, heads.width))]
    attend: Any = paged_attention
    widths = (ROPE, LATENT) if heads.latent else (heads.width,) * 2
    if heads.latent:
        up = noise(4, (heads.queries, 2 * heads.width, LATENT)) * LATENT**-0.5
        queries += [noise(3, (*queries[0].shape[:2], ROPE)), up]
        attend = functools.partial(latent_heads, scale=(heads.width + ROPE) ** -0.5)
    shared = *queries, random_cache(pages, heads.kv, widths, fp8)
    return lambda shared, batch: attend(*shared, batch, backend=backend), shared, batches
