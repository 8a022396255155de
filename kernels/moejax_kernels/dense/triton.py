"""The linear operation on the Triton GEMMs."""

import functools

import jax

from moejax_kernels.gemm import Rows, fixed_scale, numerics_of, operands, triton_tile, triton_vector
from moejax_kernels.gemm.plans import Plan
from moejax_kernels.gemm.triton_rows import to_rows
from moejax_kernels.quantized import Weight


@functools.partial(jax.jit, static_argnames=("fp8", "plan"))
def linear(x: jax.Array, weight: Weight, fp8: bool, plan: Plan) -> jax.Array:
    """x [T, K], weight [N, K] -> [T, N]."""
    matrix, numerics, (config,) = operands(weight), numerics_of(weight, fp8), plan.configs
    fixed = fixed_scale(weight, numerics)
    if plan.kernel == "vector":
        return triton_vector.multiply(x, matrix, numerics, config, [fixed], dtype=x.dtype)
    rows = Rows(x, None)
    if numerics.scaling or numerics.planes:
        rows = to_rows(x, None, len(x), numerics, fixed=fixed)
    return triton_tile.grouped_gemm(rows, matrix, numerics, plan.rows, config).values
