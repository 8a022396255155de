"""Random inputs for the kernel tests, and the error that they are judged by."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from moejax_kernels import KVCache, QuantizedArray, RaggedBatch, quantize

# (weights, activations): the bound on the relative L2 error of one product. Rounding the output to
# bfloat16 costs 0.0017; an FP8 input adds ties that round the other way.
FORMATS = {
    ("float32", "unquantized"): 1e-5,
    ("bfloat16", "unquantized"): 4e-3,
    ("fp8-block", "unquantized"): 4e-3,
    ("fp8-block", "fp8"): 1e-2,
}
_BLOCKS = {
    "fp8-tensor": (128, 128),
    "fp8-channel": (1, 128),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
}
OTHER_FORMATS = tuple(_BLOCKS)  # Held to block FP8's bounds.


def error(got, want):
    """Relative L2 error; NaN fails every comparison."""
    got, want = (np.asarray(a).astype(np.float64) for a in (got, want))
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def _uneven(rng, shape, rows, columns):
    """Normal values whose size varies from block to block, so that a misplaced scale shows."""
    *lead, n, k = shape
    sizes = 2 ** rng.uniform(-2, 1, (*lead, -(-n // rows), -(-k // columns))).astype(np.float32)
    sizes = sizes.repeat(rows, -2).repeat(columns, -1)[..., :n, :k]
    return rng.standard_normal(shape, np.float32) * sizes


def tokens(rng, count, width, format):
    dtype = jnp.float32 if format == "float32" else jnp.bfloat16
    return jnp.asarray(_uneven(rng, (count, width), 1, 128).astype(dtype))


def weight(rng, shape, format):
    block = _BLOCKS.get(format, (128, 128))
    values = jnp.asarray(_uneven(rng, shape, *block) * shape[-1] ** -0.5)
    if format == "fp8-channel":  # Each row as a matrix of its own.
        rows = quantize(values[..., None, :], "fp8-tensor")
        return QuantizedArray(rows.values[..., 0, :], rows.scales[..., 0], format)
    return quantize(values, format) if "fp" in format else values.astype(format)


def with_input_scale(rng, weight):
    """A fixed scale for each matrix's inputs, some so small that the inputs saturate."""
    scales = 2 ** rng.uniform(-10, -4, (*weight.shape[:-2], 1, 1))
    return dataclasses.replace(weight, input_scale=jnp.asarray(scales, jnp.float32))


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def ragged_batch(rng, counts, lengths, page_size):
    """A batch on shuffled pages. Page 0 is nobody's, and unused table entries point at it."""
    needs = [-(-length // page_size) for length in lengths]
    pages = iter(1 + rng.permutation(sum(needs)))
    table = [[next(pages) if i < need else 0 for i in range(max(needs) + 1)] for need in needs]
    return RaggedBatch(
        *(jnp.array(a, jnp.int32) for a in (np.cumsum([0, *counts]), lengths, table))
    )


def paged(sequences, batch, page_size):
    """Lays each sequence's [L, heads, D] out on its pages, with NaN in every unused slot."""
    table = np.asarray(batch.page_table)
    _, heads, width = sequences[0].shape
    pages = np.full((table.max() + 1, heads, page_size, width), np.nan, sequences[0].dtype)
    for row, sequence in zip(table, sequences, strict=True):
        position = np.arange(len(sequence))
        pages[row[position // page_size], :, position % page_size] = sequence
    return jnp.asarray(pages)


def paged_cache(keys, values, batch, page_size):
    return KVCache(paged(keys, batch, page_size), paged(values, batch, page_size))


def random_cache(rng, batch, shape, dtype="bfloat16", fp8=False):
    """A cache of pages [KV heads, page size, D], and the keys and values that it stands for."""
    kv_heads, page_size, width = shape
    stored = [
        [
            normal(rng, (n, kv_heads, width), "float8_e4m3fn" if fp8 else dtype)
            for n in batch.lengths.tolist()
        ]
        for _ in range(2)
    ]
    scales = (0.7, 3.0) if fp8 else (1, 1)
    cache = KVCache(
        *(paged(a, batch, page_size) for a in stored), jnp.array(scales) if fp8 else None
    )
    return cache, *(
        [a.astype(np.float32) * s for a in part] for part, s in zip(stored, scales, strict=True)
    )


def rows(counts, lengths):
    """Each new token's (row, sequence, position)."""
    places = [
        (b, p)
        for b, (n, end) in enumerate(zip(counts, lengths, strict=True))
        for p in range(end - n, end)
    ]
    return [(row, *place) for row, place in enumerate(places)]
