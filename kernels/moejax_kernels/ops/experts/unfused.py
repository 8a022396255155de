"""The expert operation as three plain grouped GEMMs, between which JAX sees every step.

This is the autodiff version on every backend, and it is how experts with adapters run. The
backend "mosaic" is for matrices that all take FP8 inputs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels.gemm import MOSAIC_TILE
from moejax_kernels.gemm.xla import as_input
from moejax_kernels.gradients import gemm_dtype
from moejax_kernels.ops.grouped_matmul import Tiles, grouped_matmul, rounded_matmul
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_kernels.swiglu import Swiglu, activate


class Adapter(NamedTuple):
    """A low-rank update `x @ a[e] @ b[e]` of each expert's matrix: [E, K, rank], [E, rank, N]."""

    a: jax.Array
    b: jax.Array


@functools.partial(jax.jit, static_argnames=("fp8", "swiglu", "backend"))
def experts(
    x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...], fp8: tuple[bool, ...], swiglu: Swiglu, backend: str,
    adapters: tuple[Adapter | None, ...] = (None,) * 3,
) -> jax.Array:  # fmt: skip
    """x [T, H], ids and weights [T, k], and the rest for gate, up and down -> [T, H]."""
    count, dtype = matrices[0].shape[0], gemm_dtype(x.dtype) if backend == "xla" else x.dtype
    is_chosen = (ids >= 0) & (ids < count)
    ids = jnp.where(is_chosen, ids, count)
    if backend != "xla" and ids.size < count:  # Triton dequantizes every expert that it is given.
        chosen = jnp.unique(ids, size=ids.size, fill_value=count)
        matrices, biases, adapters = jax.tree.map(
            lambda stack: stack.at[chosen].get(mode="clip"), (matrices, biases, adapters)
        )
        count, ids = ids.size, jnp.where(is_chosen, jnp.searchsorted(chosen, ids), ids.size)
    position, tiles, rows = _sort(ids, count, backend)
    expert_of_tile = tiles.experts(rows)

    def by_row(values: jax.Array) -> jax.Array:
        return values[expert_of_tile].repeat(tiles.size, 0)

    def multiply(inputs: jax.Array, stack: Weight) -> jax.Array:
        return grouped_matmul(inputs.astype(dtype), stack, tiles, backend)

    def project(index: int, inputs: jax.Array) -> jax.Array:
        matrix, bias, adapter = matrices[index], biases[index], adapters[index]
        rule: Any = matrix
        if isinstance(matrix, QuantizedArray) and matrix.input_scale is not None:
            rule = dataclasses.replace(matrix, input_scale=by_row(matrix.input_scale[:, 0]))
        if backend == "mosaic":
            out = rounded_matmul(inputs.astype(dtype), matrix, tiles)
        else:
            out = multiply(as_input(inputs, x.dtype, rule, fp8[index]), matrix)
        out = out.astype(jnp.float32) + (0 if bias is None else by_row(bias))
        if adapter is None:
            return out
        return out + multiply(multiply(inputs, adapter.a.mT), adapter.b.mT)

    # A scatter to distinct rows, so that the gradient is a gather and a sum in a fixed order.
    each = jnp.broadcast_to(x[:, None], (*ids.shape, x.shape[1])).astype(dtype)
    inputs = jnp.zeros((rows, x.shape[1]), dtype)
    inputs = inputs.at[position].set(each, mode="drop", unique_indices=True)
    out = project(2, activate(project(0, inputs), project(1, inputs), swiglu)).astype(dtype)
    out = out.at[position].get(mode="fill", fill_value=0, unique_indices=True)
    return (out * jnp.where(is_chosen, weights, 0)[..., None]).sum(1).astype(x.dtype)


@functools.cache
def autodiff_on(backend: str) -> Callable[..., jax.Array]:
    """`experts` with the arguments of a fused kernel, whose tiles it has no use for."""
    return lambda *args, plan=None, **kwargs: experts(*args, **kwargs, backend=backend)


def _sort(ids: jax.Array, count: int, backend: str) -> tuple[jax.Array, Tiles, int]:
    """Each choice's row [T, k], the tiles, and the number of rows.

    An empty choice has the id `count`, and gets a row of its own past the end.
    """
    flat, mean = ids.ravel(), ids.size // count
    size = MOSAIC_TILE if backend == "mosaic" or mean >= 256 else 64 if mean >= 32 else 16
    rows = (flat.size + count * (size - 1)) // size * size
    sizes = jnp.bincount(flat, length=count)
    first = jnp.pad(jnp.cumsum(-(-sizes // size)), (1, 0)).astype(jnp.int32)
    rank = jnp.argsort(jnp.argsort(flat)) - jnp.pad(jnp.cumsum(sizes), (1, 0))[flat]
    position = jnp.where(flat < count, first[flat] * size, rows) + rank
    return position.reshape(ids.shape), Tiles(first, size), rows
