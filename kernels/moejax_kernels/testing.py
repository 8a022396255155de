"""Random inputs for checking the kernels, and the measure of a result's error."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from moejax_kernels.paging import KVCache, RaggedBatch
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_kernels.quantization.rounding import quantize

# The rows and columns that share a magnitude in a random weight; (128, 128) for other formats.
_BLOCKS = {"fp8-channel": (1, 128), "mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}


def error(got: Any, want: Any) -> float:
    """The relative L2 error. It is NaN, and so fails every comparison, if either holds a NaN."""
    got, want = (np.asarray(a).astype(np.float64) for a in (got, want))
    if got.shape != want.shape:
        raise ValueError(f"the result has shape {got.shape}, and the reference {want.shape}")
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def normal(rng: Generator, shape: Sequence[int], dtype: jax.typing.DTypeLike) -> np.ndarray:
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def _uneven(rng: Generator, shape: Sequence[int], rows: int, columns: int) -> np.ndarray:
    """Normal values whose magnitude varies from block to block, so that a misplaced scale shows."""
    *lead, n, k = shape
    sizes = 2 ** rng.uniform(-2, 1, (*lead, -(-n // rows), -(-k // columns))).astype(np.float32)
    sizes = sizes.repeat(rows, -2).repeat(columns, -1)[..., :n, :k]
    return rng.standard_normal(shape, np.float32) * sizes


def tokens(rng: Generator, count: int, width: int, format: str) -> jax.Array:
    """Activations [count, width] for a weight of `format`."""
    dtype = jnp.float32 if format == "float32" else jnp.bfloat16
    return jnp.asarray(_uneven(rng, (count, width), 1, 128).astype(dtype))


def weight(rng: Generator, shape: Sequence[int], format: str) -> Weight:
    """A matrix [..., N, K] in `format`, which is a dtype or a quantized format."""
    if format == "int4":
        return int4_weight(rng, shape)
    block = _BLOCKS.get(format, (128, 128))
    values = jnp.asarray(_uneven(rng, shape, *block) * shape[-1] ** -0.5)
    if format == "fp8-channel":  # Each row is quantized as a matrix of its own.
        rows = quantize(values[..., None, :], "fp8-tensor")
        return QuantizedArray(rows.values[..., 0, :], rows.scales[..., 0], format)
    return quantize(values, format) if "fp" in format else values.astype(format)


def int4_weight(
    rng: Generator, shape: Sequence[int], group: int = 32, dtype: str = "bfloat16"
) -> QuantizedArray:
    """A matrix [..., N, K] in int4, with a scale of `dtype` for each `group` inputs."""
    *lead, k = shape
    codes = np.clip(np.rint(3 * rng.standard_normal(shape, np.float32)) + 8, 0, 15).astype(np.uint8)
    scales = 2 ** rng.uniform(-2, 1, (*lead, -(-k // group))) * k**-0.5 / 3
    packed = jnp.asarray(codes[..., ::2] | codes[..., 1::2] << 4)
    return QuantizedArray(packed, jnp.asarray(scales, dtype), "int4", (1, group))


def ragged_batch(
    rng: Generator, counts: Sequence[int], lengths: Sequence[int], page_size: int
) -> RaggedBatch:
    """Sequences of `lengths` tokens, the last `counts` of which are new, on shuffled pages.

    No sequence owns page 0, and the unused entries of the page table point at it.
    """
    needs = [-(-length // page_size) for length in lengths]
    pages = iter(1 + rng.permutation(sum(needs)))
    table = [[next(pages) if i < need else 0 for i in range(max(needs) + 1)] for need in needs]
    starts = np.cumsum([0, *counts])
    return RaggedBatch(jnp.int32(starts), jnp.int32(lengths), jnp.int32(table))


def paged(sequences: Sequence[np.ndarray], batch: RaggedBatch, page_size: int) -> jax.Array:
    """Lays each sequence's [L, heads, D] out on its pages, with NaN in every unused slot."""
    table = np.asarray(batch.page_table)
    _, heads, width = sequences[0].shape
    pages = np.full((table.max() + 1, heads, page_size, width), np.nan, sequences[0].dtype)
    for row, sequence in zip(table, sequences, strict=True):
        position = np.arange(len(sequence))
        pages[row[position // page_size], :, position % page_size] = sequence
    return jnp.asarray(pages)


def random_cache(
    rng: Generator, batch: RaggedBatch, shape: tuple[int, int, int], dtype: str = "bfloat16",
    fp8: bool = False,
) -> tuple[KVCache, list[np.ndarray], list[np.ndarray]]:  # fmt: skip
    """A cache whose pages have `shape`, [KV heads, page size, D].

    Also returns the keys and the values that it holds, as float32 [L, KV heads, D] a sequence.
    """
    kv_heads, page_size, width = shape
    dtype, scales = ("float8_e4m3fn", (0.7, 3.0)) if fp8 else (dtype, (1.0, 1.0))
    keys, values = (
        [normal(rng, (length, kv_heads, width), dtype) for length in batch.lengths.tolist()]
        for _ in range(2)
    )
    pages = paged(keys, batch, page_size), paged(values, batch, page_size)
    return (
        KVCache(*pages, jnp.array(scales) if fp8 else None),
        [each.astype(np.float32) * scales[0] for each in keys],
        [each.astype(np.float32) * scales[1] for each in values],
    )


def rows(counts: Sequence[int], lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each new token's row, sequence and position."""
    places = [
        (sequence, position)
        for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True))
        for position in range(length - count, length)
    ]
    return [(row, *place) for row, place in enumerate(places)]
