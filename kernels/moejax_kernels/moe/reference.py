"""What `experts` computes, written plainly in NumPy and float32."""

from typing import Any

import jax
import numpy as np

from moejax_kernels.dense.reference import linear
from moejax_kernels.swiglu import Swiglu


def experts(
    x: Any,
    ids: Any,
    weights: Any,
    gate: Any,
    up: Any,
    down: Any,
    fp8: bool,
    swiglu: Swiglu = Swiglu(),
) -> np.ndarray:
    """x [T, H], ids and weights [T, k], gate and up [E, I, H], down [E, H, I] -> [T, H]."""
    x, ids, weights = np.asarray(x), np.asarray(ids), np.asarray(weights)
    out = np.zeros(x.shape, np.float32)
    for expert in np.unique(ids[(ids >= 0) & (ids < gate.shape[0])]):
        w_gate, w_up, w_down = jax.tree.map(lambda a, e=expert: a[e], (gate, up, down))
        token, choice = np.nonzero(ids == expert)
        g, u = linear(x[token], w_gate, fp8), linear(x[token], w_up, fp8)
        g, u = np.minimum(g, swiglu.limit), np.clip(u, -swiglu.limit, swiglu.limit)
        y = linear(g / (1 + np.exp(-swiglu.alpha * g)) * (u + swiglu.offset), w_down, fp8)
        np.add.at(out, token, weights[token, choice, None] * y)
    return out
