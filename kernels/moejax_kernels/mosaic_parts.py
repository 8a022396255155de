"""Small helpers for writing Mosaic GPU kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from moejax_kernels import mosaic_builds

Ref = Any  # A Pallas reference to global memory, shared memory, a barrier or an accumulator.
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)

mosaic_builds.wrap_lowering()


def swizzle(dtype: jax.typing.DTypeLike, line: int = 128) -> tuple[Any, Any]:
    """The layout that the tensor cores read, swizzled in lines of `line` bytes."""
    tiling = plgpu.TilingTransform((8, line // jnp.dtype(dtype).itemsize))
    return tiling, plgpu.SwizzleTransform(line)


def swizzled(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, line: int = 128) -> Any:
    """Shared memory with a `swizzle`."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle(dtype, line))


def inline_ptx(assembly: str, constraints: str, operands: list[Any]) -> None:
    """Emits instructions that have effects but no result, while a kernel is being lowered."""
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, operands, assembly, constraints, has_side_effects=True)


def zeros(rows: int, columns: int) -> jax.Array:
    """A float32 accumulator [rows, columns] in the tensor cores' register layout."""
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), plgpu.Layout.WGMMA)


def per_row(rows: int, value: float) -> jax.Array:
    """A float32 `value` for each row of an accumulator [rows]."""
    return plgpu.layout_cast(jnp.full(rows, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def across(x: jax.Array, columns: int) -> jax.Array:
    """Repeats a value per row [rows] across `columns`."""
    return lax.broadcast_in_dim(x, (len(x), columns), (0,))


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Each element's index on `axis`, in the tensor cores' register layout."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def row_numbers(rows: int) -> jax.Array:
    """0..rows-1, laid out as a value for each row of an accumulator."""
    return plgpu.layout_cast(lax.iota(jnp.int32, rows), plgpu.Layout.WGMMA.reduce(1))


def pick(index: jax.Array, scalars: Sequence[jax.Array]) -> jax.Array:
    """`scalars[index]` for each row's `index` [rows]."""
    picked = jnp.zeros_like(index, scalars[0].dtype)
    for n, scalar in enumerate(scalars):
        picked = jnp.where(index == n, scalar, picked)
    return picked


def up_to(logits: jax.Array, last: jax.Array) -> jax.Array:
    """Masks the columns of `logits` [rows, columns] that come after `last` [rows]."""
    return jnp.where(iota(logits.shape, 1) <= across(last, logits.shape[1]), logits, -jnp.inf)


def matmul(a: Ref, b: Ref) -> jax.Array:
    """a [M, K], in registers or shared memory, times b [K, N] -> float32 [M, N]."""

    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))
