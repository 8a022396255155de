"""Kernels for Mixture-of-Experts models: arrays in, arrays out. See docs/kernels.md."""

from moejax_kernels.attention import paged_attention
from moejax_kernels.dense import linear
from moejax_kernels.gemm.tuning import TuningTable
from moejax_kernels.latent import latent_attention
from moejax_kernels.moe import experts
from moejax_kernels.paging import KVCache, RaggedBatch, write_pages
from moejax_kernels.quantized import QuantizedArray, dequantize
from moejax_kernels.rounding import quantize
from moejax_kernels.routing import Routing, route
from moejax_kernels.selection import Selection, block_scores, select_blocks, top_blocks
from moejax_kernels.sparse import sparse_attention
from moejax_kernels.swiglu import Swiglu

__all__ = [
    "KVCache",
    "QuantizedArray",
    "RaggedBatch",
    "Routing",
    "Selection",
    "Swiglu",
    "TuningTable",
    "block_scores",
    "dequantize",
    "experts",
    "latent_attention",
    "linear",
    "paged_attention",
    "quantize",
    "route",
    "select_blocks",
    "sparse_attention",
    "top_blocks",
    "write_pages",
]
