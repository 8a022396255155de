"""What `linear` computes, written plainly in NumPy and float32."""

from typing import Any

import numpy as np

from moejax_kernels.quantized import BLOCKS, FP8, QuantizedArray


def matrix(weight: Any) -> np.ndarray:
    """A weight [N, K], quantized or not, in float32."""
    if not isinstance(weight, QuantizedArray):
        return np.asarray(weight).astype(np.float32)
    (n, k), (rows, columns) = weight.shape, BLOCKS[weight.format]
    scales = np.asarray(weight.scales).repeat(rows, 0).repeat(columns, 1)[:n, :k]
    if weight.format == "mxfp8":
        scales = np.exp2(scales.astype(np.float32) - 127)
    return np.asarray(weight.values).astype(np.float32) * scales


def through_fp8(x: np.ndarray, format: str = "fp8-block") -> np.ndarray:
    """x [T, K] after rounding each row's groups of channels to scaled FP8."""
    out, size = np.empty_like(x), BLOCKS[format][1]
    for start in range(0, x.shape[1], size):
        group = x[:, start : start + size]
        amax = np.maximum(np.abs(group).max(1, keepdims=True), 1e-10)
        scale = amax * np.float32(1 / 448)
        if format == "mxfp8":
            scale = np.exp2(np.ceil(np.log2(amax.astype(np.float64) / 448)))
        rounded = np.clip(group / scale, -448, 448).astype(FP8).astype(np.float32)
        out[:, start : start + size] = rounded * scale
    return out


def linear(x: Any, weight: Any, fp8: bool) -> np.ndarray:
    """x [T, K], weight [N, K] -> float32 [T, N]."""
    x = np.asarray(x).astype(np.float32)
    return (through_fp8(x, weight.format) if fp8 else x) @ matrix(weight).T
