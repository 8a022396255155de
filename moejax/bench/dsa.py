"""Times a layer's token-level sparse attention, beside dense latent attention over the same cache.

Both go from the queries' heads to the output's, so both include the latents' up-projection. Neither
includes a projection of the hidden state. A prompt is prefilled in chunks, as the engine does it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.bench import Row
from moejax.bench.inputs import noise, random_cache, shuffled_batches
from moejax.bench.msa import Case
from moejax.bench.timing import time_us
from moejax.utils import memory
from moejax_kernels import KVCache, RaggedBatch, select_tokens, sparse_latent_attention
from moejax_kernels.errors import check_choice
from moejax_kernels.ops.mla_heads import latent_heads
from moejax_kernels.ops.mla_heads.absorbed import attend_absorbed
from moejax_kernels.paging import CHUNK
from moejax_models.cache import PAGE_SIZE
from moejax_models.layers.token_sparse import TokenSparseConfig
from moejax_models.presets import PRESETS

SHAPES = {
    name: attention
    for name, model in PRESETS.items()
    if isinstance(attention := model.layers[0].attention, TokenSparseConfig)
}


class Inputs(NamedTuple):
    """The arguments of `select_tokens`, those of `latent_heads`, and the absorbed queries."""

    scoring: tuple[jax.Array, jax.Array, jax.Array]
    q_nope: jax.Array
    q_rope: jax.Array
    up: jax.Array
    cache: KVCache
    q_latent: jax.Array


def run(shapes: Sequence[str], cases: Sequence[Case], kv_cache: str, backend: str) -> Iterator[Row]:
    """A row for each shape and case, with random inputs on shuffled pages."""
    for shape in shapes:
        check_choice("shape", shape, tuple(SHAPES))
    for shape, (batch, length) in itertools.product(shapes, cases):
        case: Row = {"op": "dsa-decode", "batch": batch} if batch else {"op": "dsa-prefill"}
        case |= {"shape": shape, "length": length, "format": "bfloat16", "kv_cache": kv_cache}
        with memory.out_of_memory_named():
            yield case | _measure(SHAPES[shape], batch, length, kv_cache == "fp8", backend)


def make_inputs(
    config: TokenSparseConfig, batch: int | None, length: int, fp8: bool
) -> tuple[Inputs, list[RaggedBatch]]:
    """Also returns the chunks of a prompt, or decode steps that have pages of their own."""
    if batch is None:
        rows = min(length, CHUNK)
        pages, (whole,) = shuffled_batches(1, 1, rows, length)
        ends = range(length, 0, -rows)  # The rows before a prompt's start are padding.
        batches = [dataclasses.replace(whole, lengths=jnp.full(1, n, jnp.int32)) for n in ends]
    else:
        rows = batch
        pages, batches = shuffled_batches(16 if batch < 8 else 2, batch, 1, length)
    index = (
        noise(2, (rows, config.index_heads, config.index_dim)),
        noise(3, (rows, config.index_heads), jnp.float32),
        noise(4, (pages, 1, PAGE_SIZE, config.index_dim)),
    )
    q_nope, q_rope, q_latent = (
        noise(5 + n, (rows, config.heads, width))
        for n, width in enumerate((config.nope_dim, config.rope.dim, config.rank))
    )
    up = noise(8, (config.heads, config.nope_dim + config.value_dim, config.rank))
    cache = random_cache(pages, 1, (config.rope.dim, config.rank), fp8)
    return Inputs(index, q_nope, q_rope, up * config.rank**-0.5, cache, q_latent), batches


def _measure(
    config: TokenSparseConfig, batch: int | None, length: int, fp8: bool, backend: str
) -> Row:
    top_k, scale = config.selection.top_k, config.scale

    def select(x: Inputs, batch: RaggedBatch) -> jax.Array:
        return select_tokens(*x.scoring, batch, top_k, backend=backend)

    def attend(x: Inputs, choice: tuple[RaggedBatch, jax.Array]) -> jax.Array:
        queries = x.q_latent, x.q_rope
        return sparse_latent_attention(*queries, x.cache, *choice, scale=scale, backend=backend)

    def sparse(x: Inputs, batch: RaggedBatch) -> jax.Array:
        over = functools.partial(sparse_latent_attention, tokens=select(x, batch), backend=backend)
        return attend_absorbed(over, x.q_nope, x.q_rope, x.up, x.cache, batch, scale)

    def dense(x: Inputs, batch: RaggedBatch) -> jax.Array:
        return latent_heads(x.q_nope, x.q_rope, x.up, x.cache, batch, scale=scale)

    inputs, batches = make_inputs(config, batch, length, fp8)
    choices = [(one, jax.jit(select)(inputs, one)) for one in batches]
    calls = 1 if batch else len(batches)
    times = {
        "us": calls * time_us(sparse, inputs, batches),
        "dense_us": calls * time_us(dense, inputs, batches),
        "select_us": calls * time_us(select, inputs, batches),
        "attend_us": calls * time_us(attend, inputs, choices),
    }
    seen = np.full(batch, length) if batch else np.arange(1, length + 1)
    flops = 2 * config.heads * (2 * config.rank + config.rope.dim) * np.minimum(seen, top_k).sum()
    return {
        "device": memory.device_name(),
        **{name: round(us, 1) for name, us in times.items()},
        "speedup": round(times["dense_us"] / times["us"], 2),
        "attend_tflop_s": round(float(flops) / times["attend_us"] / 1e6, 2),
    }
