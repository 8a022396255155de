"""What `route` computes, written plainly in NumPy."""

from typing import Any

import numpy as np

from moejax_kernels.routing import Routing


def route(logits: Any, routing: Routing, bias: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """logits [T, E], bias [E] -> experts [T, k], weights [T, k]."""
    logits = np.asarray(logits).astype(np.float64)
    if routing.scoring == "softmax":
        scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    else:
        scores = 1 / (1 + np.exp(-logits)) if routing.scoring == "sigmoid" else logits
    merit = scores + (0 if bias is None else np.asarray(bias))
    for row in merit:
        groups = np.split(row, routing.groups)
        worth = [np.sort(group)[-routing.group_rank :].sum() for group in groups]
        for dropped in np.argsort(np.negative(worth), kind="stable")[routing.top_groups :]:
            groups[dropped][:] = -np.inf
    ids = np.argsort(-merit, axis=1, kind="stable")[:, : routing.top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if routing.renormalize:
        weights = weights / weights.sum(1, keepdims=True)
    return ids, (weights * routing.scale).astype(np.float32)
