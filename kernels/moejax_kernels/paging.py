"""The paged cache, and the description of a ragged batch that addresses it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.errors import ArgumentError

# XLA on the CPU converts a whole bfloat16 array to update or gather a few rows, so there a cache
# holds the same bits as integers.
_BITS = {jnp.dtype(jnp.bfloat16): jnp.dtype(jnp.uint16)}
_FLOATS = {bits: number for number, bits in _BITS.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """B sequences, whose new tokens lie end to end in arrays of T rows.

    Attributes:
        starts: int32 [B + 1]. Sequence b has rows `starts[b]` up to `starts[b + 1]`, which may be
            none. `starts[0]` is 0, and rows from `starts[B]` on are padding.
        lengths: int32 [B], each sequence's length with its new tokens, which are its last.
            A length of 0 turns a sequence's rows into padding.
        page_table: int32 [B, P], the pages of each sequence in order. Entries past a sequence's
            length are never used.
    """

    starts: jax.Array
    lengths: jax.Array
    page_table: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, each [pages, KV heads, page size, D], as the kernels read them.

    Slots that hold no token may hold anything, NaN included.
    """

    keys: jax.Array
    values: jax.Array

    @classmethod
    def zeros(cls, shape: tuple[int, int, int, int], dtype: jax.typing.DTypeLike) -> "KVCache":
        """An empty cache of `shape`, [pages, KV heads, page size, D]."""
        return cls(empty_pages(shape, dtype), empty_pages(shape, dtype))

    @property
    def dtype(self) -> jnp.dtype:
        return number_type(self.keys)

    def write(self, keys: jax.Array, values: jax.Array, batch: RaggedBatch) -> "KVCache":
        """Stores the batch's new keys and values [T, KV heads, D]; in place, if donated."""
        return KVCache(write_pages(self.keys, keys, batch), write_pages(self.values, values, batch))


def check_batch(batch: RaggedBatch) -> None:
    """Raises unless the batch's arrays have matching shapes."""
    arrays, count = (batch.starts, batch.lengths, batch.page_table), batch.lengths.size
    shapes = (batch.starts.shape, batch.lengths.shape, batch.page_table.shape[:-1])
    if shapes != ((count + 1,), (count,), (count,)) or any(a.dtype != jnp.int32 for a in arrays):
        raise ArgumentError(
            "a batch has int32 starts [B + 1], lengths [B] and page_table [B, P]; got "
            + ", ".join(f"{a.dtype} {a.shape}" for a in arrays)
        )


def locate(batch: RaggedBatch, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's sequence [T] and position in it [T]; padding has a negative position."""
    row = jnp.arange(rows, dtype=jnp.int32)
    sequence = (row[:, None] >= batch.starts[1:-1]).sum(1, dtype=jnp.int32)
    position = batch.lengths[sequence] - (batch.starts[sequence + 1] - row)
    return sequence, jnp.where(row < batch.starts[-1], position, -1)


def most_tiles(batch: RaggedBatch, rows: int, tile: int) -> int:
    """The most tiles of `tile` rows that any batch of this size needs, if none spans sequences.

    The padding counts as one more sequence.
    """
    return (rows + min(rows, len(batch.starts)) * (tile - 1)) // tile


def empty_pages(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
    """Zeroed storage for numbers of `dtype`."""
    dtype = jnp.dtype(dtype)
    return jnp.zeros(shape, _BITS.get(dtype, dtype) if jax.default_backend() == "cpu" else dtype)


def number_type(pages: jax.Array) -> jnp.dtype:
    """The dtype of the numbers that `pages` stores."""
    return _FLOATS.get(pages.dtype, pages.dtype)


def read_pages(pages: jax.Array, index: jax.Array) -> jax.Array:
    """The numbers in `pages[index]`; an index out of range reads some other page."""
    return lax.bitcast_convert_type(pages.at[index].get(mode="clip"), number_type(pages))


def write_pages(pages: jax.Array, new: jax.Array, batch: RaggedBatch) -> jax.Array:
    """Stores `new` [T, heads, D] in `pages` [pages, heads, page size, D], skipping padding."""
    count, heads, size, width = pages.shape
    sequence, position = locate(batch, len(new))
    page = jnp.where(position >= 0, batch.page_table[sequence, position // size], count)
    row = (page[:, None] * heads + jnp.arange(heads)) * size + position[:, None] % size
    new = lax.bitcast_convert_type(new.astype(number_type(pages)), pages.dtype)
    # A scatter of whole rows into a matrix is the one form that XLA never transposes.
    flat = pages.reshape(-1, width).at[row.ravel()].set(new.reshape(-1, width), mode="drop")
    return flat.reshape(pages.shape)
