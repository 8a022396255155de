"""Token selection for sparse attention: score every earlier token, then keep the best."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch, paging
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_kernels.ops import attention
from moejax_kernels.ops.token_select.xla import token_scores_autodiff
from moejax_kernels.paging import RaggedBatch, check_batch, locate

SCORED_ROWS = 1024  # The queries whose scores `select_tokens` holds at once.
_MAX_HEADS = 128  # All the heads of a token must fit one tile.
_MAX_TOP_K = 4096  # Twice as many candidates must fit one program's registers.


def token_scores(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch, *, backend: str = "auto"
) -> jax.Array:
    """`score[t, s] = sum_h weights[t, h] * relu(q[t, h] . keys[s])`, within each sequence.

    Args:
        q: the index queries, bfloat16 or float32 [T, heads, D].
        weights: float32 [T, heads].
        keys: the index keys that all heads share, [pages, 1, page size, D], the new ones included.
        batch: which rows of `q` and which pages belong to each sequence.
        backend: "auto", "triton" or "xla".

    Returns:
        float32 [T, K], for the K positions that the page table covers. Positions after the query's
        own, and padding rows, hold minus infinity.
    """
    scores = _scorer(q, weights, keys, batch, backend, len(q))(q, weights, keys, batch)
    position = locate(batch, len(q))[1]
    return jnp.where(jnp.arange(scores.shape[1]) <= position[:, None], scores, -jnp.inf)


def top_tokens(
    scores: jax.Array, batch: RaggedBatch, top_k: int, *, prefer: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:  # fmt: skip
    """Keeps each query's best tokens, which need not include itself. The earlier one wins a tie.

    Args:
        scores: float32 [T, K]. Those after a query's own position are not read. A token whose score
            is minus infinity is never kept, and NaN counts as infinity.
        batch: gives each row's position.
        top_k: the number of tokens to keep.
        prefer: integers [B, K], which overrule a sequence's scores. A positive token beats all that
            are not positive. A negative one is never kept by a later query.
        backend: "auto", "triton" or "xla".

    Returns:
        int32 [T, top_k]: the positions in ascending order, then -1.
    """
    check_batch(batch)
    check_integer("top_k", top_k, 1)
    if scores.ndim != 2 or scores.dtype != jnp.float32 or not scores.size:
        raise ArgumentError(f"scores must be float32 [T, K]; got {scores.dtype} {scores.shape}")
    sequence, position = locate(batch, len(scores))
    if prefer is not None:
        if prefer.shape != (shape := (len(batch.lengths), scores.shape[1])):
            raise ArgumentError(f"prefer must have shape {shape}; got {prefer.shape}")
        wish, is_earlier = prefer[sequence], jnp.arange(shape[1]) < position[:, None]
        scores = jnp.where(wish > 0, jnp.inf, jnp.where((wish < 0) & is_earlier, -jnp.inf, scores))
    obstacle = f"it keeps at most {_MAX_TOP_K} tokens, not {top_k}" if top_k > _MAX_TOP_K else None
    choice = dispatch.choose("top tokens", backend, {"triton": obstacle})
    result = jax.ShapeDtypeStruct((len(scores), top_k), jnp.int32)
    keep = dispatch.kernel(choice, __name__, "top_tokens", result)
    return keep(jax.lax.stop_gradient(scores), position, int(top_k))


def select_tokens(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch, top_k: int, *,
    prefer: jax.Array | None = None, backend: str = "auto",
) -> jax.Array:  # fmt: skip
    """`token_scores` and then `top_tokens`, in memory that is linear in the context."""
    score = _scorer(q, weights, keys, batch, backend, SCORED_ROWS)
    q, weights, keys = jax.lax.stop_gradient((q, weights, keys))  # These scores only choose.

    def select(part: RaggedBatch, q: jax.Array, weights: jax.Array) -> jax.Array:
        scores = score(q, weights, keys, part)
        return top_tokens(scores, part, top_k, prefer=prefer, backend=backend)

    return paging.in_chunks(select, batch, q, weights, size=SCORED_ROWS)


def _scorer(
    q: jax.Array, weights: jax.Array, keys: jax.Array, batch: RaggedBatch, backend: str, rows: int
) -> Callable[..., jax.Array]:
    """The function that scores up to `rows` of the queries."""
    check_batch(batch)
    paging.check_index_keys(q, keys)
    if (weights.shape, weights.dtype) != (q.shape[:2], jnp.float32):
        raise ArgumentError(
            f"scoring takes float32 weights {q.shape[:2]}; got {weights.dtype} {weights.shape}"
        )
    heads, page_size = q.shape[1], keys.shape[2]
    obstacle = attention.triton_obstacle(q, page_size)
    if heads > _MAX_HEADS:
        obstacle = f"it takes at most {_MAX_HEADS} index heads, not {heads}"
    choice = dispatch.choose("token scoring", backend, {"triton": obstacle})
    shape = min(len(q), rows), batch.page_table.shape[1] * page_size
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return dispatch.kernel(choice, __name__, "token_scores", result, token_scores_autodiff)
