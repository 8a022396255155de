"""Kernels for Mixture-of-Experts models: arrays in, arrays out. See docs/kernels.md."""

from moejax_kernels.gemm.tuning import TuningTable
from moejax_kernels.ops.attention import paged_attention
from moejax_kernels.ops.block_select import Selection, block_scores, select_blocks, top_blocks
from moejax_kernels.ops.causal_conv import causal_conv
from moejax_kernels.ops.delta_rule import gated_delta_rule
from moejax_kernels.ops.experts import experts
from moejax_kernels.ops.linear import linear
from moejax_kernels.ops.mla import latent_attention
from moejax_kernels.ops.routing import Routing, route
from moejax_kernels.ops.sparse_attention import sparse_attention
from moejax_kernels.ops.sparse_mla import sparse_latent_attention
from moejax_kernels.ops.token_select import select_tokens, token_scores, top_tokens
from moejax_kernels.paging import KVCache, RaggedBatch, write_pages
from moejax_kernels.quantization.formats import QuantizedArray, dequantize
from moejax_kernels.quantization.rounding import quantize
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
    "causal_conv",
    "dequantize",
    "experts",
    "gated_delta_rule",
    "latent_attention",
    "linear",
    "paged_attention",
    "quantize",
    "route",
    "select_blocks",
    "select_tokens",
    "sparse_attention",
    "sparse_latent_attention",
    "token_scores",
    "top_blocks",
    "top_tokens",
    "write_pages",
]
