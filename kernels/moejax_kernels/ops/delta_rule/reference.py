"""The gated delta rule on one sequence, token by token in NumPy."""

from typing import Any

import numpy as np


def delta_rule(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, memory: Any, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """From a memory [heads, K, V], the outputs [T, heads, V] and the memory after them."""
    q, k, v, log_decay, beta, memory = (
        np.asarray(array).astype(np.float64) for array in (q, k, v, log_decay, beta, memory)
    )
    q, k = (x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    out = np.empty_like(v)
    for t in range(len(v)):
        memory *= np.exp(log_decay[t])[:, None, None]
        error = v[t] - np.einsum("hkv,hk->hv", memory, k[t])
        memory += np.einsum("hk,hv->hkv", k[t], beta[t][:, None] * error)
        out[t] = scale * np.einsum("hkv,hk->hv", memory, q[t])
    return out, memory
