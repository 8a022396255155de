"""A random expert layer, run and compared with the reference."""

import jax.numpy as jnp
import numpy as np

from moejax_kernels import experts, testing
from moejax_kernels.ops.experts import reference
from tests.support import arrays


def layer(rng, format, count=5, hidden=256, width=384):
    shapes = [(count, width, hidden)] * 2 + [(count, hidden, width)]
    return [testing.weight(rng, shape, format) for shape in shapes]


def choices(rng, tokens, count, top_k):
    return rng.random((tokens, count)).argsort(1)[:, :top_k].astype(np.int32)


def check(
    rng, backend, ids, format="fp8-block", activations="fp8", biased=False, change=None,
    options=None, tuning=None, **sizes,
):  # fmt: skip
    matrices, options = layer(rng, format, **sizes), dict(options or {})
    matrices = change(matrices) if change else matrices
    if biased:
        options["biases"] = [
            jnp.asarray(testing.normal(rng, m.shape[:2], "bfloat16")) for m in matrices
        ]
    x = testing.tokens(rng, len(ids), matrices[0].shape[2], format)
    x = jnp.where((ids < 0).all(1, keepdims=True), jnp.nan, x)  # Rows that nothing may read.
    args = (x, jnp.asarray(ids), jnp.asarray(rng.random(ids.shape, np.float32)), *matrices)
    got = experts(*args, **options, activations=activations, backend=backend, tuning=tuning)
    assert got.dtype == x.dtype
    # Two GEMMs in a row: twice the bound of one.
    bound = (
        2 * arrays.FORMATS["fp8-block" if format in arrays.OTHER_FORMATS else format, activations]
    )
    assert testing.error(got, reference.experts(*args, activations == "fp8", **options)) < bound
    return args, got
