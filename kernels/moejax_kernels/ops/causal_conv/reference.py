"""The causal convolution of one sequence, in NumPy."""

from typing import Any

import numpy as np


def convolve(x: Any, weight: Any, recent: Any) -> tuple[np.ndarray, np.ndarray]:
    """x [T, C], weight [C, W] and recent [W - 1, C] -> the output [T, C] and the new `recent`."""
    x, weight, recent = (np.asarray(a).astype(np.float64) for a in (x, weight, recent))
    every = np.vstack([recent, x])
    total = sum(every[tap : tap + len(x)] * taps for tap, taps in enumerate(weight.T))
    return total / (1 + np.exp(-total)), every[len(x) :]
