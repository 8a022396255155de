"""A plain grouped GEMM with a backward pass, from which the experts' derivatives are built."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp

from moejax_kernels.gemm.xla import as_input
from moejax_kernels.gradients import differentiable
from moejax_kernels.quantization.formats import Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Rows that are sorted by expert, with each expert's padded with zeros to whole tiles.

    Attributes:
        first: int32 [E + 1], each expert's first tile, and then the number of tiles in use.
        size: the rows in a tile.
    """

    first: jax.Array
    size: int = dataclasses.field(metadata={"static": True})

    def experts(self, rows: int) -> jax.Array:
        """Each tile's expert [rows / size]. The spare tiles have the last one."""
        return (jnp.arange(rows // self.size)[:, None] >= self.first[1:-1]).sum(1, dtype=jnp.int32)


def grouped_matmul(x: jax.Array, weights: Weight, tiles: Tiles, backend: str) -> jax.Array:
    """Multiplies each tile of x [R, K] by its expert's matrix [E, N, K] -> [R, N].

    The matrices are dequantized or cast to `x`'s dtype, and the spare tiles give zeros.
    `backend` is "xla", or either GPU backend for the Triton kernel, which takes bfloat16.
    """
    backend = "xla" if backend == "xla" else "triton"
    kernels, xla = (importlib.import_module(f"{__name__}.{name}") for name in (backend, "xla"))
    return differentiable(kernels.matmul, xla.autodiff, kernels.backward)(x, weights, tiles)


def rounded_matmul(x: jax.Array, weights: Weight, tiles: Tiles) -> jax.Array:
    """`grouped_matmul` of `x` rounded to FP8, on Mosaic. Only its derivative dequantizes."""
    kernel = importlib.import_module(f"{__name__}.mosaic").rounded_matmul
    return differentiable(kernel, _rounded_matmul_autodiff)(x, weights, tiles)


def _rounded_matmul_autodiff(x: jax.Array, weights: Weight, tiles: Tiles) -> jax.Array:
    rounded = as_input(x, x.dtype, weights, fp8=True).astype(x.dtype)
    return grouped_matmul(rounded, weights, tiles, "triton")
