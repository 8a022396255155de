"""Splits a ragged batch into the tiles of queries that the Mosaic attention kernel takes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.paging import RaggedBatch

ALIGN = 8  # The tensor cores' shared memory is filled eight rows at a time, from a multiple of 8.


class Tiles(NamedTuple):
    """Runs of tokens, each within one sequence. Every field is int32 [tiles], or one tile's scalar.

    Attributes:
        first: the first row of the queries that are read. It is a multiple of `ALIGN`.
        begin, end: the rows that belong to the tile. Those of other tiles are not written.
        start: the position that row `first` would have in this sequence.
        low, high: the steps of keys to attend to. There is at least one.
        length: the tokens in the sequence, or 0 if the tile sees no key.
        table: where the sequence's first page is in the flattened page table.
    """

    first: jax.Array
    begin: jax.Array
    end: jax.Array
    start: jax.Array
    low: jax.Array
    high: jax.Array
    length: jax.Array
    table: jax.Array


class Keys(NamedTuple):
    """The keys that a launch reads of each sequence: int32 [B] or scalars.

    Attributes:
        table: where the sequence's first page is in the flattened page table.
        low, high: the range of positions, as multiples of the page size.
    """

    table: jax.Array
    low: jax.Array | int = 0
    high: jax.Array | int = 2**30


def split(
    batch: RaggedBatch,
    keys: Keys,
    rows: int,
    tile: int,
    step: int,
    window: int | None,
    limit: int | None,
) -> tuple[jax.Array, jax.Array]:
    """Tiles of `tile` tokens that cover `rows` rows, with `step` keys in a step.

    Returns the fields of `Tiles`, int32 [most tiles, 8], and the number in use [1]. The padding is
    one more sequence, which sees no key. With a `limit`, only positions below it are covered.
    """
    count = len(batch.lengths)
    begins, ends = batch.starts, jnp.append(batch.starts[1:], rows)
    bases, lengths = begins // ALIGN * ALIGN, jnp.append(batch.lengths, 0)
    shift = lengths - ends  # From a row to its position.
    if limit is not None:
        ends = jnp.where(lengths > 0, jnp.minimum(ends, limit - shift), 0)
    counts = jnp.where(ends > begins, -((bases - ends) // tile), 0)
    # A masked sum and not a scan or a gather, so that XLA makes few kernels of all this.
    earlier = (counts * jnp.tri(count + 1, k=-1, dtype=jnp.int32)).sum(1)
    most = (rows + min(rows, count + 1) * (tile + ALIGN - 2)) // tile
    local = jnp.arange(most)[:, None] - earlier
    mine = (local >= 0) & (local < counts)

    def padded(values: jax.Array | int) -> jax.Array:
        return jnp.pad(jnp.broadcast_to(values, count), (0, 1))

    first = bases + local * tile
    begin, end = jnp.maximum(first, begins), jnp.minimum(first + tile, ends)
    first = jnp.minimum(first, rows - tile)
    oldest = jnp.maximum(padded(keys.low), begin + shift + 1 - window if window else 0)
    low, high = oldest // step, -(-jnp.minimum(end + shift, padded(keys.high)) // step)
    sees = (high > jnp.maximum(low, 0)) & (lengths > 0)
    low = jnp.maximum(low, 0) * sees
    start, high = jnp.where(sees, first + shift, -tile), jnp.where(sees, high, 1)
    tiles = Tiles(first, begin, end, start, low, high, lengths * sees, padded(keys.table) * sees)
    table = jnp.where(mine[..., None], jnp.stack(tiles, -1), 0).sum(1, dtype=jnp.int32)
    return table, counts.sum(dtype=jnp.int32)[None]
