"""The formats that the kernel tests cover, with their error bounds."""

import dataclasses

import jax.numpy as jnp

from moejax_kernels import KVCache
from moejax_kernels.testing import paged

# (weights, activations): the bound on the relative L2 error of one GEMM. Rounding the output to
# bfloat16 costs 0.0017; an FP8 input adds ties that round the other way.
FORMATS = {
    ("float32", "unquantized"): 1e-5,
    ("bfloat16", "unquantized"): 4e-3,
    ("fp8-block", "unquantized"): 4e-3,
    ("fp8-block", "fp8"): 1e-2,
}
# These have block FP8's bounds.
OTHER_FORMATS = ("fp8-tensor", "fp8-channel", "mxfp8", "mxfp4", "nvfp4", "int4")


def with_input_scale(rng, weight):
    """A fixed scale for each matrix's inputs, some so small that the inputs saturate."""
    scales = 2 ** rng.uniform(-10, -4, (*weight.shape[:-2], 1, 1))
    return dataclasses.replace(weight, input_scale=jnp.asarray(scales, jnp.float32))


def paged_cache(keys, values, batch, page_size):
    return KVCache(paged(keys, batch, page_size), paged(values, batch, page_size))
