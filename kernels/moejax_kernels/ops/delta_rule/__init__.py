"""The gated delta rule: linear attention whose memory is one matrix for each head and sequence."""

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.attention import resolve_scale
from moejax_kernels.ops.delta_rule import xla
from moejax_kernels.ops.delta_rule.operands import Tokens
from moejax_kernels.paging import DECODE_ROWS, RaggedBatch, query_len
from moejax_kernels.states import check_slots


def gated_delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    memory: jax.Array,
    batch: RaggedBatch,
    *,
    scale: float | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Runs each head's memory `S` over a sequence's new tokens, with q and k at unit length:

        S *= exp(log_decay);  S += beta * k (v - S^T k)^T;  output = scale * S^T q

    A decode step goes token by token, and a prefill in chunks of 64 tokens. Both take any batch.

    Args:
        q, k: bfloat16 or float32 [T, key heads, K]. Neighbouring heads share a key head.
        v: [T, heads, V], in the same dtype.
        log_decay, beta: float32 [T, heads]. The first is at most 0, and the second from 0 to 1.
        memory: float32 [slots, heads, K, V].
        batch: entry b continues from slot b, or from zeros if it starts at position 0.
        scale: `K ** -0.5` by default.
        backend: "auto", "triton" or "xla".

    Returns:
        The outputs [T, heads, V] in `v`'s dtype, with zeros in padding rows; and the memory after
        these tokens, which is updated in place if it is donated.
    """
    tokens = Tokens(q, k, v, log_decay, beta)
    _check(tokens, memory)
    check_slots(batch, len(memory))
    choice = dispatch.choose("delta rule", backend, {"triton": _triton_obstacle(q, v)})
    form = "recurrent" if query_len(batch, len(q)) <= DECODE_ROWS else "chunked"
    run = dispatch.kernel(choice, __name__, form, (v, memory), xla.autodiff)
    return run(tokens, memory, batch, resolve_scale(q, scale))


def _triton_obstacle(q: jax.Array, v: jax.Array) -> str | None:
    if q.dtype != jnp.bfloat16:
        return f"it takes bfloat16 queries, not {q.dtype}"
    if not {q.shape[2], v.shape[2]} <= {32, 64, 128}:
        return f"keys ({q.shape[2]}) and values ({v.shape[2]}) must each be 32, 64 or 128 wide"
    return None


def _check(tokens: Tokens, memory: jax.Array) -> None:
    q, k, v, log_decay, beta = tokens
    fits = q.ndim == v.ndim == 3 and q.size > 0 and v.size > 0 and not v.shape[1] % q.shape[1]
    fits = fits and k.shape == q.shape and log_decay.shape == beta.shape == (len(q), v.shape[1])
    fits = fits and len(v) == len(q) and memory.shape[1:] == (v.shape[1], q.shape[2], v.shape[2])
    is_wide = all(array.dtype == jnp.float32 for array in (log_decay, beta, memory))
    if not (fits and is_wide and q.dtype == k.dtype == v.dtype):
        raise ArgumentError(
            "the delta rule takes q and k [T, key heads, K] and v [T, heads, V] in one dtype, with "
            "heads a multiple of key heads, and float32 log_decay and beta [T, heads] and memory "
            "[slots, heads, K, V]; got "
            + ", ".join(f"{array.dtype} {array.shape}" for array in (*tokens, memory))
        )
