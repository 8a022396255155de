"""Paged, ragged prefill attention in Pallas Mosaic GPU."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from moejax_kernels.mosaic_parts import Ref
from moejax_kernels.mosaic_queue import Queue, launch
from moejax_kernels.ops.attention import mosaic_tiles
from moejax_kernels.ops.attention.mosaic_kernel import Block, Operands, Problem, Shared
from moejax_kernels.ops.attention.mosaic_tiles import ALIGN, Keys
from moejax_kernels.paging import KVCache, RaggedBatch


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def attend(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, sinks: jax.Array | None, scale: float,
    window: int | None,
) -> jax.Array:  # fmt: skip
    """q [T, heads, D], sinks [heads] -> [T, heads, D]."""
    problem, operands, keys = paged_launch(q, cache, batch, scale)
    problem = dataclasses.replace(problem, window=window)
    return attend_pages(problem, operands._replace(sinks=sinks), batch, keys)[0]


def paged_launch(
    q: jax.Array, cache: KVCache, batch: RaggedBatch, scale: float
) -> tuple[Problem, Operands, Keys]:
    """The arguments of `attend_pages` for plain causal attention over a cache."""
    (_, kv_heads, page_size, width), (count, pages) = cache.keys.shape, batch.page_table.shape

    def read(pages: Any, page: jax.Array, slots: Any, head: jax.Array) -> tuple[list[Ref], Ref]:
        return [pages[0].at[page, head, slots]], pages[1].at[page, head, slots]

    problem = Problem(read, cache.dtype, q.shape[1] // kv_heads, width, page_size, scale)
    operands = Operands([q], cache.arrays[:2], batch.page_table.ravel(), cache.scales)
    return problem, operands, Keys(jnp.arange(count) * pages)


def attend_pages(
    problem: Problem, operands: Operands, batch: RaggedBatch, keys: Keys,
    into: jax.Array | None = None,
) -> list[jax.Array]:  # fmt: skip
    """Returns the output [T, heads, value width], and with `log_sums` those [T, heads].

    With a `limit`, the output's other rows are those of `into`.
    """
    tokens, heads, _ = operands.queries[0].shape
    rows = max(pl.cdiv(tokens, ALIGN) * ALIGN, problem.tokens)

    def padded(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(tokens, -1), ((0, rows - tokens), (0, 0)))

    def body(queue: Queue, inputs: tuple[Any, ...], out: list[Ref], shared: Shared) -> None:
        Block(problem, heads, out, shared, *inputs).run(queue)

    out: list[Any] = [jax.ShapeDtypeStruct((rows, heads * problem.value_width), jnp.bfloat16)]
    out += [jax.ShapeDtypeStruct((rows * heads,), jnp.float32)] * problem.log_sums
    shared = Shared.types(problem, [part.shape[2] for part in operands.queries])
    sizes = rows, problem.tokens, problem.keys, problem.window, problem.limit
    operands = operands._replace(queries=list(map(padded, operands.queries)))
    inputs = operands, *mosaic_tiles.split(batch, keys, *sizes)
    out = out if into is None else [padded(into)]
    values, *log_sums = launch(body, inputs, out, shared, warpgroups=problem.consumers + 1)
    results = [values.reshape(rows, heads, -1), *(sums.reshape(rows, heads) for sums in log_sums)]
    return [result[:tokens] for result in results]
