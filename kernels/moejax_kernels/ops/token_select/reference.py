"""What token selection computes, written plainly in NumPy, for one query with no pages."""

import numpy as np


def token_scores(q: np.ndarray, weights: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """One query [heads, D], its weights [heads] and the keys up to its own [L, D] -> [L]."""
    return weights @ np.maximum(q.astype(np.float32) @ keys.astype(np.float32).T, 0)


def top_tokens(scores: np.ndarray, top_k: int) -> np.ndarray:
    """One query's scores [L] -> [top_k]: the positions chosen, in ascending order, then -1."""
    best = np.argsort(-np.where(np.isnan(scores), np.inf, scores), kind="stable")[:top_k]
    best = np.sort(best[scores[best] != -np.inf])
    return np.pad(best, (0, top_k - len(best)), constant_values=-1)
