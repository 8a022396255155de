"""The expert operation in plain JAX: a loop over the experts that were chosen.

`lax.ragged_dot` is no use here, since it multiplies every row by every expert.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels.gemm.xla import as_input, matmul, widen
from moejax_kernels.quantized import Weight


@functools.partial(jax.jit, static_argnames="fp8")
def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    fp8: bool,
) -> jax.Array:
    """x [T, H], ids and weights [T, k], gate and up [E, I, H], down [E, H, I] -> [T, H]."""
    (tokens, top_k), count, dtype = ids.shape, gate.shape[0], x.dtype
    chosen = (ids >= 0) & (ids < count)
    flat = jnp.where(chosen, ids, count).ravel()
    order = jnp.argsort(flat)
    sizes = jnp.bincount(flat, length=count)
    starts = jnp.cumsum(sizes) - sizes
    active = jnp.argsort(sizes == 0)
    tile = _pick_tile(tokens, ids.size / count)
    # float32, because XLA on the CPU converts a whole bfloat16 array to slice or update it.
    inputs = as_input(x, dtype, fp8).astype(jnp.float32)
    token_of_row = jnp.pad(order // top_k, (0, tile))

    def run_expert(index: jax.Array, out: jax.Array) -> jax.Array:
        # Tied to the loop's index, the weights are widened an expert at a time, not all up front.
        stacks, expert = lax.optimization_barrier(((gate, up, down), active[index]))
        matrices = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, expert, 0, False), stacks)
        w_gate, w_up, w_down = map(widen, matrices)

        def run_tile(step: jax.Array, out: jax.Array) -> jax.Array:
            start = starts[expert] + step * tile
            rows = inputs[lax.dynamic_slice_in_dim(token_of_row, start, tile)]
            hidden = jax.nn.silu(matmul(rows, w_gate)) * matmul(rows, w_up)
            # A last tile runs over into later experts' rows, which they then overwrite.
            result = matmul(as_input(hidden, dtype, fp8), w_down)
            return lax.dynamic_update_slice_in_dim(out, result, start, 0)

        return lax.fori_loop(0, -(-sizes[expert] // tile), run_tile, out)

    empty = jnp.zeros((ids.size + tile, x.shape[1]), jnp.float32)
    out = lax.fori_loop(0, jnp.count_nonzero(sizes), run_expert, empty)
    terms = out[jnp.argsort(order).reshape(ids.shape)] * weights[..., None]
    return jnp.where(chosen[..., None], terms, 0).sum(1).astype(dtype)


def _pick_tile(tokens: int, rows_an_expert: float) -> int:
    """On a CPU, padding costs as much as real rows; elsewhere, each pass of the loop does."""
    if jax.default_backend() != "cpu":
        return min(tokens, 256)
    return min(tokens, 32 if rows_an_expert >= 64 else 16 if rows_an_expert >= 8 else 4)
