"""The paged cache, and the description of a ragged batch that addresses it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels import devices
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.quantization.minifloats import FP8, to_fp8

CHUNK = 8192  # Rows that an operation with large scratch takes at once.
DECODE_ROWS = 8  # Without `max_query_len`, up to this many rows a slot count as a decode step.

# XLA on the CPU converts a whole bfloat16 or FP8 array to update or gather a few rows, so there a
# cache holds the same bits as integers.
_BITS = {jnp.dtype(jnp.bfloat16): jnp.dtype(jnp.uint16), jnp.dtype(FP8): jnp.dtype(jnp.uint8)}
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
        max_query_len: the most new tokens that one sequence may have: 1 in decode, a few in the
            verification of a draft, and T in prefill. It selects kernels and tiles, and a wrong
            value costs only speed. By default, a batch with at most 8 rows for each of its B slots
            runs as a decode step, and any other as a prefill.
    """

    starts: jax.Array
    lengths: jax.Array
    page_table: jax.Array
    max_query_len: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def arrays(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.starts, self.lengths, self.page_table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, each [pages, KV heads, page size, D], as the kernels read them.

    Slots that hold no token may hold anything, NaN included. An FP8 cache has `scales`, float32
    [2]: what its stored keys and its stored values are multiplied by.
    """

    keys: jax.Array
    values: jax.Array
    scales: jax.Array | None = None

    @classmethod
    def zeros(cls, shape: tuple[int, int, int, int], dtype: jax.typing.DTypeLike) -> "KVCache":
        """An empty cache of `shape`, [pages, KV heads, page size, D]; in FP8, with scales of 1."""
        scales = jnp.ones(2, jnp.float32) if jnp.dtype(dtype) == FP8 else None
        return cls(empty_pages(shape, dtype), empty_pages(shape, dtype), scales)

    @property
    def dtype(self) -> jnp.dtype:
        return value_dtype(self.keys)

    @property
    def arrays(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        return self.keys, self.values, self.scales

    def write(self, keys: jax.Array, values: jax.Array, batch: RaggedBatch) -> "KVCache":
        """Stores the batch's new keys and values [T, KV heads, D]; in place, if donated."""
        if self.scales is not None:
            keys, values = to_fp8(keys / self.scales[0]), to_fp8(values / self.scales[1])
        keys, values = write_pages(self.keys, keys, batch), write_pages(self.values, values, batch)
        return KVCache(keys, values, self.scales)


def cache_scales(cache: KVCache) -> jax.Array:
    """What the stored keys and the stored values are multiplied by [2]."""
    return jnp.ones(2, jnp.float32) if cache.scales is None else cache.scales


def check_batch(batch: RaggedBatch) -> None:
    """Raises unless the batch's arrays have matching shapes."""
    arrays, count = batch.arrays, batch.lengths.size
    shapes = (batch.starts.shape, batch.lengths.shape, batch.page_table.shape[:-1])
    if shapes != ((count + 1,), (count,), (count,)) or any(a.dtype != jnp.int32 for a in arrays):
        raise ArgumentError(
            "a batch has int32 starts [B + 1], lengths [B] and page_table [B, P]; got "
            + ", ".join(f"{a.dtype} {a.shape}" for a in arrays)
        )
    if batch.max_query_len is not None:
        check_integer("max_query_len", batch.max_query_len, 1)


def check_index_keys(q: jax.Array, keys: jax.Array) -> None:
    """Raises unless an indexer's queries fit the keys that all its heads share."""
    if q.ndim != 3 or keys.ndim != 4 or keys.shape[1::2] != (1, q.shape[2]) or not q.size:
        raise ArgumentError(
            "scoring takes q [T, heads, D] and keys [pages, 1, page size, D]; "
            f"got {q.shape} and {keys.shape}"
        )
    if value_dtype(keys) != q.dtype:
        raise ArgumentError(f"the keys are {value_dtype(keys)}, but the queries are {q.dtype}")


def query_len(batch: RaggedBatch, rows: int) -> int:
    """The new tokens of one sequence that kernels are chosen for, in a step of `rows` rows.

    This is not the mean over the slots, since most slots may be idle: one sequence can fill a whole
    prefill chunk while the others wait to decode.
    """
    if batch.max_query_len is not None:
        return min(batch.max_query_len, rows)
    rows_per_slot = -(-rows // len(batch.lengths))
    return rows_per_slot if rows_per_slot <= DECODE_ROWS else rows


@functools.partial(jax.jit, static_argnames="rows", inline=True)  # So that it is traced once.
def locate(batch: RaggedBatch, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's sequence [T] and position in it [T]; padding has a negative position."""
    row = jnp.arange(rows, dtype=jnp.int32)
    sequence = (row[:, None] >= batch.starts[1:-1]).sum(1, dtype=jnp.int32)
    position = batch.lengths[sequence] - (batch.starts[sequence + 1] - row)
    return sequence, jnp.where(row < batch.starts[-1], position, -1)


def max_tiles(batch: RaggedBatch, rows: int, tile: int) -> int:
    """The most tiles of `tile` rows that any batch of this size needs, if none spans sequences.

    The padding counts as one more sequence.
    """
    return _tiles(rows, len(batch.lengths), tile)


def busy_tiles(batch: RaggedBatch, rows: int, tile: int) -> int:
    """`max_tiles` for the fewest sequences that can fill the rows.

    A kernel that splits its keys to fill the GPU counts these, since idle slots bring no work.
    """
    return _tiles(rows, min(-(-rows // query_len(batch, rows)), len(batch.lengths)), tile)


def _tiles(rows: int, sequences: int, tile: int) -> int:
    return (rows + min(rows, sequences + 1) * (tile - 1)) // tile


def split_into_tiles(batch: RaggedBatch, rows: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Splits the sequences into tiles of `tile` rows.

    Returns int32 [4, most tiles]: each tile's sequence, first row, first position, and how many
    keys its last row sees, which is 0 in spare tiles. Also returns the number in use.
    """
    counts = -(-jnp.diff(batch.starts) // tile)
    first_tile = jnp.pad(jnp.cumsum(counts), (1, 0))
    index = jnp.arange(max_tiles(batch, rows, tile))
    sequence, used = (index[:, None] >= first_tile[1:-1]).sum(1), index < first_tile[-1]
    first = (batch.starts[sequence] + (index - first_tile[sequence]) * tile) * used
    start = batch.lengths[sequence] - (batch.starts[sequence + 1] - first)
    seen = jnp.clip(start + tile, 0, batch.lengths[sequence]) * used
    return jnp.stack([sequence, first, start, seen]).astype(jnp.int32), first_tile[-1]


def in_chunks(
    function: Callable[..., jax.Array], batch: RaggedBatch, *arrays: jax.Array,
    size: int | None = None,
) -> jax.Array:  # fmt: skip
    """`function(batch, *arrays)` over arrays [T, ...], `size` or CHUNK rows at a time."""
    rows, size = len(arrays[0]), size or CHUNK
    if rows <= size:
        return function(batch, *arrays)

    def run(chunk: tuple[jax.Array, list[jax.Array]]) -> jax.Array:
        first, parts = chunk
        starts = jnp.clip(batch.starts - first, 0, size)
        later = jnp.clip(batch.starts[1:] - first - size, 0, batch.lengths)
        part = RaggedBatch(starts, batch.lengths - later, batch.page_table, query_len(batch, rows))
        return function(part, *parts)

    def split(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -rows % size)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(-1, size, *array.shape[1:])

    out = lax.map(run, (jnp.arange(0, rows, size, dtype=jnp.int32), list(map(split, arrays))))
    return out.reshape(-1, *out.shape[2:])[:rows]


def empty_pages(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
    """Zeroed storage for numbers of `dtype`."""
    dtype, on_cpu = jnp.dtype(dtype), jax.default_backend() == "cpu" and devices.gpu() is None
    return jnp.zeros(shape, _BITS.get(dtype, dtype) if on_cpu else dtype)


def value_dtype(pages: jax.Array) -> jnp.dtype:
    """The dtype of the numbers that `pages` stores."""
    return _FLOATS.get(pages.dtype, pages.dtype)


def _as_bits(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """A bitcast has no gradient, even to the same dtype."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def read_pages(pages: jax.Array, index: jax.Array) -> jax.Array:
    """The numbers in `pages[index]`; an index out of range reads some other page."""
    return _as_bits(pages.at[index].get(mode="clip"), value_dtype(pages))


def read_tokens(
    pages: jax.Array, batch: RaggedBatch, sequence: jax.Array, head: jax.Array | int,
    position: jax.Array,
) -> jax.Array:  # fmt: skip
    """One sequence's vectors at `head` and `position`, which broadcast -> float32 [..., D]."""
    _, heads, size, width = pages.shape
    row = (batch.page_table[sequence, position // size] * heads + head) * size + position % size
    return read_pages(pages.reshape(-1, width), row).astype(jnp.float32)


def write_pages(pages: jax.Array, new: jax.Array, batch: RaggedBatch) -> jax.Array:
    """Stores `new` [T, heads, D] in `pages` [pages, heads, page size, D], skipping padding."""
    count, heads, size, width = pages.shape
    sequence, position = locate(batch, len(new))
    page = jnp.where(position >= 0, batch.page_table[sequence, position // size], count)
    row = (page[:, None] * heads + jnp.arange(heads)) * size + position[:, None] % size
    new = _as_bits(new.astype(value_dtype(pages)), pages.dtype)
    # A scatter of whole rows into a matrix is the one form that XLA never transposes.
    flat = pages.reshape(-1, width).at[row.ravel()].set(new.reshape(-1, width), mode="drop")
    return flat.reshape(pages.shape)
