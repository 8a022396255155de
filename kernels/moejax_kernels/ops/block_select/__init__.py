"""Block selection for sparse attention: score each block of keys, then keep the best."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch, paging
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.gemm.xla import contract
from moejax_kernels.ops import attention
from moejax_kernels.ops.attention import autodiff
from moejax_kernels.paging import RaggedBatch, check_batch, locate, query_len

_MAX_BLOCKS = 16384  # A row of scores must fit one program's registers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """A selection rule. The defaults are MiniMax-M3's.

    Attributes:
        block_size: the number of tokens in a block. Blocks start at the sequence's first token.
        top_k: the number of blocks per query, the forced ones included.
        first_blocks: how many blocks at the start are forced.
        local_blocks: how many are forced at the end, the query's own included.
    """

    block_size: int = 128
    top_k: int = 16
    first_blocks: int = 0
    local_blocks: int = 1

    def __post_init__(self) -> None:
        check_integer("block_size", self.block_size, 1)
        check_integer("first_blocks", self.first_blocks, 0)
        check_integer("local_blocks", self.local_blocks, 0)
        check_integer("top_k", self.top_k, max(1, self.first_blocks + self.local_blocks))


def block_scores(
    q: jax.Array,
    keys: jax.Array,
    batch: RaggedBatch,
    *,
    block_size: int = 128,
    backend: str = "auto",
) -> jax.Array:
    """Each block's largest `q . key`, over the keys up to and including the query's own.

    Args:
        q: the index queries, bfloat16 or float32 [T, heads, D].
        keys: the index keys that all heads share, [pages, 1, page size, D], the new ones included.
        batch: which rows of `q` and which pages belong to each sequence.
        block_size: the number of tokens in a block.
        backend: "auto", "mosaic", "triton" or "xla".

    Returns:
        float32 [T, heads, blocks], for as many blocks as the page table covers. Blocks after the
        query's own, and padding rows, hold minus infinity.
    """
    check_integer("block_size", block_size, 1)
    scores = _scorer(q, keys, batch, block_size, backend)(q, keys, batch, block_size)
    own = locate(batch, len(q))[1] // block_size
    return jnp.where(jnp.arange(scores.shape[2]) <= own[:, None, None], scores, -jnp.inf)


def top_blocks(
    scores: jax.Array, batch: RaggedBatch, selection: Selection, *,
    prefer: jax.Array | None = None, backend: str = "auto",
) -> jax.Array:  # fmt: skip
    """Keeps the forced blocks and the best of the others; the lower block wins a tie.

    Args:
        scores: float32 [T, heads, blocks]. Those after a query's own block are not read.
        batch: gives each row's position.
        selection: the rule.
        prefer: integers [B, blocks], which overrule a sequence's scores. A positive block beats all
            that are neither positive nor forced. A negative one is never kept but by the queries
            in it, and may leave a -1 in its place.
        backend: "auto", "triton" or "xla".

    Returns:
        int32 [T, heads, top_k]: the blocks in ascending order, then -1.
    """
    check_batch(batch)
    if scores.ndim != 3 or scores.dtype != jnp.float32 or not scores.size:
        raise ArgumentError(
            f"scores must be float32 [T, heads, blocks]; got {scores.dtype} {scores.shape}"
        )
    count = scores.shape[2]
    if prefer is not None:
        if prefer.shape != (shape := (len(batch.lengths), count)):
            raise ArgumentError(f"prefer must have shape {shape}; got {prefer.shape}")
        wish = prefer[locate(batch, len(scores))[0]][:, None]
        scores = jnp.where(wish == 0, scores, jnp.where(wish > 0, jnp.inf, -jnp.inf))
        blocks = top_blocks(scores, batch, selection, backend=backend)
        return drop_banned(blocks, batch, prefer, selection.block_size)
    obstacle = f"{count} blocks are more than {_MAX_BLOCKS}" if count > _MAX_BLOCKS else None
    choice = dispatch.choose("top blocks", backend, {"triton": obstacle})
    result = jax.ShapeDtypeStruct((*scores.shape[:2], selection.top_k), jnp.int32)
    return dispatch.kernel(choice, __name__, "top_blocks", result)(scores, batch, selection)


def select_blocks(
    q: jax.Array,
    keys: jax.Array,
    batch: RaggedBatch,
    selection: Selection,
    *,
    prefer: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`block_scores` and then `top_blocks`, in memory that is linear in the context."""
    score = _scorer(q, keys, batch, selection.block_size, backend)
    q, keys = jax.lax.stop_gradient((q, keys))  # These scores only choose.

    def select(part: RaggedBatch, q: jax.Array) -> jax.Array:
        scores = score(q, keys, part, selection.block_size)
        return top_blocks(scores, part, selection, prefer=prefer, backend=backend)

    return paging.in_chunks(select, batch, q)


def drop_banned(blocks: jax.Array, batch: RaggedBatch, prefer: jax.Array, size: int) -> jax.Array:
    """`blocks` [T, heads, k] with -1 for those that `prefer` bans, but for a query's own."""
    sequence, position = (a[:, None, None] for a in locate(batch, len(blocks)))
    return jnp.where((prefer[sequence, blocks] < 0) & (blocks != position // size), -1, blocks)


def _scorer(
    q: jax.Array, keys: jax.Array, batch: RaggedBatch, block_size: int, backend: str
) -> Callable[..., jax.Array]:
    check_batch(batch)
    paging.check_index_keys(q, keys)
    heads, page_size = q.shape[1], keys.shape[2]
    triton = mosaic = attention.block_obstacle(q, heads, page_size, block_size)
    if (q.shape[2], block_size) != (128, 128):
        mosaic = "it takes index heads of size 128, and blocks of 128"
    elif len(q) * heads * batch.page_table.shape[1] >= 2**31:
        mosaic = "it writes fewer than 2 ** 31 scores"
    obstacles = {"triton": triton, "mosaic": mosaic}
    choice = dispatch.choose("block scoring", backend, obstacles, size=query_len(batch, len(q)))
    blocks = -(-batch.page_table.shape[1] * page_size // block_size)
    result = jax.ShapeDtypeStruct((min(len(q), paging.CHUNK), heads, blocks), jnp.float32)
    return dispatch.kernel(choice, __name__, "block_scores", result, _scores_autodiff)


def _scores_autodiff(
    q: jax.Array, keys: jax.Array, batch: RaggedBatch, block_size: int
) -> jax.Array:
    """The scores for JAX to differentiate, as a loss on the indexer does."""

    def score_tile(q: jax.Array, sequence: jax.Array, position: jax.Array) -> jax.Array:
        visible = autodiff.visible_keys(keys, batch, position)
        own = autodiff.read_sequence(keys, batch, sequence, visible)[0]
        logits = jnp.where(visible[:, None], contract("thd,kd->thk", q, own), -jnp.inf)
        spare = (0, 0), (0, 0), (0, -len(own) % block_size)
        logits = jnp.pad(logits, spare, constant_values=-jnp.inf)
        return logits.reshape(*q.shape[:2], -1, block_size).max(3)

    return autodiff.map_tiles(score_tile, q, batch)
