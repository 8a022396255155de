"""Small pieces for writing Mosaic GPU kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # A Pallas reference to global memory, shared memory, a barrier or an accumulator.


def swizzled(shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Any:
    """Shared memory in the 128-byte swizzled layout that the tensor cores read."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def zeros(rows: int, columns: int) -> jax.Array:
    """A float32 accumulator [rows, columns] in the tensor cores' register layout."""
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), plgpu.Layout.WGMMA)


def across(x: jax.Array, columns: int) -> jax.Array:
    """Repeats a value per row [rows] across `columns`."""
    return lax.broadcast_in_dim(x, (len(x), columns), (0,))
