"""Kernels for Mixture-of-Experts models: arrays in, arrays out. See docs/kernels.md."""

from moejax_kernels.attention import paged_attention
from moejax_kernels.dense import linear
from moejax_kernels.moe import experts
from moejax_kernels.paging import KVCache, RaggedBatch
from moejax_kernels.quantized import QuantizedArray, dequantize, quantize
from moejax_kernels.routing import Routing, route

__all__ = [
    "KVCache",
    "QuantizedArray",
    "RaggedBatch",
    "Routing",
    "dequantize",
    "experts",
    "linear",
    "paged_attention",
    "quantize",
    "route",
]
