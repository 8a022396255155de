"""The gated delta rule in plain JAX, in float32.

Within a chunk that starts from the memory S, let `D[i, j]` be the decay after token j up to token
i, and `d[i]` that from the chunk's start. Token i adds `k[i] u[i]^T` to the memory, where

    u[i] = beta[i] * (v[i] - d[i] S^T k[i] - sum over j < i of D[i, j] (k[i] . k[j]) u[j])

That is a triangular system for the updates `u`, and all the rest is matrix products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.gemm.xla import contract
from moejax_kernels.ops.delta_rule.operands import CHUNK, LEVELS, NORM_EPS, Tokens
from moejax_kernels.paging import RaggedBatch, split_into_tiles
from moejax_kernels.states import Spans

Result = tuple[jax.Array, jax.Array]  # The outputs [T, heads, V], and the memory.


@functools.partial(jax.jit, static_argnames="scale")
def recurrent(tokens: Tokens, memory: jax.Array, batch: RaggedBatch, scale: float) -> Result:
    """Takes one token of every sequence at a time."""
    spans, count = Spans.of(batch), len(batch.lengths)

    def step(number: jax.Array, carry: Result) -> Result:
        (out, memory), is_active = carry, spans.begin + number < spans.end
        rows = jnp.where(is_active, spans.begin + number, len(out))
        q, k, v, log_decay, beta = _gather(tokens, rows, scale)
        own = jnp.where((spans.resumes | (number > 0))[:, None, None, None], memory[:count], 0)
        own *= jnp.exp(log_decay)[..., None, None]
        update = beta[..., None] * (v - (own * k[..., None]).sum(2))
        own += k[..., None] * update[:, :, None]
        out = out.at[rows].set((own * q[..., None]).sum(2).astype(out.dtype), mode="drop")
        own = jnp.where(is_active[:, None, None, None], own, memory[:count])
        return out, memory.at[:count].set(own)

    steps = (spans.end - spans.begin).max()
    return lax.fori_loop(0, steps, step, (jnp.zeros_like(tokens.v), memory))


@functools.partial(jax.jit, static_argnames="scale")
def chunked(tokens: Tokens, memory: jax.Array, batch: RaggedBatch, scale: float) -> Result:
    """Takes one chunk of one sequence at a time."""
    tiles, used = split_into_tiles(batch, len(tokens.v), CHUNK)

    def step(number: jax.Array, carry: Result) -> Result:
        (out, memory), tile = carry, tiles[:, number]
        rows = _rows(tile, len(out))
        memory, own = _advance(memory, (tile, _gather(tokens, rows, scale)))
        return out.at[rows].set(own.astype(out.dtype), mode="drop"), memory

    return lax.fori_loop(0, used, step, (jnp.zeros_like(tokens.v), memory))


def autodiff(tokens: Tokens, memory: jax.Array, batch: RaggedBatch, scale: float) -> Result:
    """`chunked` over the most chunks that a batch can have, so that JAX can differentiate it."""
    tiles = split_into_tiles(batch, len(tokens.v), CHUNK)[0].T
    rows = jax.vmap(_rows, (0, None))(tiles, len(tokens.v))
    memory, out = lax.scan(_advance, memory, (tiles, _gather(tokens, rows, scale)))
    return jnp.zeros_like(tokens.v).at[rows].set(out.astype(tokens.v.dtype), mode="drop"), memory


def _rows(tile: jax.Array, total: int) -> jax.Array:
    """A chunk's rows [CHUNK], with `total` in place of those that hold no token."""
    (_, first, start, seen), offsets = tile, jnp.arange(CHUNK)
    return jnp.where((start + offsets >= 0) & (start + offsets < seen), first + offsets, total)


def _gather(tokens: Tokens, rows: jax.Array, scale: float) -> Tokens:
    """Some rows in float32, with a scaled q and k for each head. Other rows change no memory."""
    q, k, v, *gates = (a.at[rows].get(mode="fill", fill_value=0).astype("float32") for a in tokens)
    q, k = (x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + NORM_EPS) for x in (q, k))
    q, k = (x.repeat(v.shape[-2] // x.shape[-2], -2) for x in (q * scale, k))
    return Tokens(q, k, v, *gates)


def _advance(memory: jax.Array, chunk: tuple[jax.Array, Tokens]) -> tuple[jax.Array, jax.Array]:
    """Runs a chunk on its sequence's slot. Returns the memory, and outputs [CHUNK, heads, V]."""
    (sequence, _, start, seen), tokens = chunk
    out, own = _chunk(tokens, jnp.where(start > 0, memory[sequence], 0))
    return memory.at[sequence].set(jnp.where(seen > 0, own, memory[sequence])), out


@jax.checkpoint  # So that a backward pass keeps only the memory at the start of each chunk.
def _chunk(tokens: Tokens, memory: jax.Array) -> Result:
    """One chunk's outputs [CHUNK, heads, V], and the memory [heads, K, V] after it."""
    q, k, v, log_decay, beta = (array.swapaxes(0, 1) for array in tokens)
    i, j = jnp.arange(CHUNK)[:, None], jnp.arange(CHUNK)
    from_start = jnp.exp(log_decay.cumsum(1))[..., None]
    # Each sum is made anew, since a difference of two long sums would lose a small decay.
    between = jnp.where(i >= j, jnp.exp(jnp.where(i > j, log_decay[..., None], 0).cumsum(1)), 0)
    overlaps = beta[..., None] * between * contract("hik,hjk->hij", k, k)
    errors = v - from_start * contract("hik,hkv->hiv", k, memory)
    updates = contract("hij,hjv->hiv", _invert(overlaps), beta[..., None] * errors)
    scores = between * contract("hik,hjk->hij", q, k)
    out = from_start * contract("hik,hkv->hiv", q, memory)
    out += contract("hij,hjv->hiv", scores, updates)
    written = contract("hjk,hjv->hkv", k * between[:, -1, :, None], updates)
    return out.swapaxes(0, 1), from_start[:, -1:] * memory + written


def _invert(matrices: jax.Array) -> jax.Array:
    """The inverses of the identity plus what lies below the diagonal of [heads, CHUNK, CHUNK].

    Each level joins the inverses of pairs of diagonal blocks. A power series would need as many
    products, but its terms grow without bound when keys repeat.
    """
    i, j = jnp.arange(CHUNK)[:, None], jnp.arange(CHUNK)

    def join(level: Any, inverse: jax.Array) -> jax.Array:
        corners = jnp.where((i > j) & ((i ^ j) >> level == 1), matrices, 0)
        left = contract("hij,hjk->hik", inverse, corners)
        return inverse - contract("hij,hjk->hik", left, inverse)

    identity = jnp.broadcast_to(jnp.eye(CHUNK, dtype=jnp.float32), matrices.shape)
    return lax.fori_loop(0, LEVELS, join, identity)
