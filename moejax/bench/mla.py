"""Times a decode step of latent attention, at DeepSeek's and Mistral's sizes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from moejax.bench import Row
from moejax.bench.inputs import noise, random_cache, shuffled_batches
from moejax.bench.timing import copy_bandwidth, time_us
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels import RaggedBatch, latent_attention

LATENT, ROPE = 512, 64


def run(
    heads: Sequence[int], batches: Sequence[int], length: int, kv_cache: str, backend: str
) -> Iterator[Row]:
    """A row for each number of heads and batch size, with random inputs on shuffled pages."""
    check_positive(heads=heads, batch=batches, length=length)

    def attend(shared: Any, batch: RaggedBatch) -> jax.Array:
        q_latent, q_rope, cache = shared
        return latent_attention(q_latent, q_rope, cache, batch, scale=192**-0.5, backend=backend)

    for count, batch in itertools.product(heads, batches):
        with memory.out_of_memory_named():
            shared, rotation = make_inputs(count, batch, length, kv_cache == "fp8")
            us = time_us(attend, shared, rotation)
        read = batch * length * (LATENT + ROPE) * shared[2].dtype.itemsize
        yield {
            "op": "mla-decode",
            "heads": count,
            "batch": batch,
            "length": length,
            "format": "bfloat16",
            "kv_cache": kv_cache,
            "device": memory.device_name(),
            "us": round(us, 1),
            "gb_s": round(read / us / 1e3, 1),
            "bandwidth_share": round(read / us * 1e6 / copy_bandwidth(), 3),
            "tflop_s": round(2 * batch * length * count * (2 * LATENT + ROPE) / us / 1e6, 2),
        }


def make_inputs(heads: int, batch: int, length: int, fp8: bool) -> tuple[Any, list[RaggedBatch]]:
    """The two parts of the queries and a cache; and batches on pages of their own in it."""
    pages, batches = shuffled_batches(32 if batch < 8 else 2, batch, 1, length)
    cache = random_cache(pages, 1, (ROPE, LATENT), fp8)
    return (noise(2, (batch, heads, LATENT)), noise(3, (batch, heads, ROPE)), cache), batches
