"""Which backend runs each of a model's operations."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import attention, dense, latent, moe, routing, selection, sparse
from moejax_kernels.backends import Choice
from moejax_kernels.quantized import Weight, format_of
from moejax_models.attention import Attention
from moejax_models.cache import PAGE_SIZE, empty_layer
from moejax_models.config import AttentionConfig
from moejax_models.decoder import Decoder
from moejax_models.feed_forward import Moe
from moejax_models.latent import LatentAttention
from moejax_models.layers import Linear


def choices(model: Decoder, tokens: int, context: int) -> Iterator[tuple[str, Choice]]:
    """Each operation, with its shape, and its backend in a step of one sequence's `tokens`.

    The model may be shapes alone. Raises if a backend that was named cannot run one.
    """
    options, dtype = model.options, jnp.dtype(model.dtype)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear) and path[-1] != "kv_up":  # That one is absorbed.
            weight = module.weight.get_value()
            choice = dense.choose(tokens, dtype, weight, options.rounding([weight]), options.linear)
            yield f"linear {_label(weight)}", choice
        elif isinstance(module, Attention | LatentAttention):
            yield from _attention(model, module.config, tokens, context)
        elif isinstance(module, Moe):
            pairs, matrices = tokens * module.config.routing.top_k, module.experts.matrices
            choice = moe.choose(pairs, dtype, matrices, options.rounding(matrices), options.experts)
            yield "routing", routing.choose(options.routing)
            yield f"experts {_label(matrices[0])}", choice


def _attention(
    model: Decoder, config: AttentionConfig, tokens: int, context: int
) -> Iterator[tuple[str, Choice]]:
    options, dtype = model.options, jnp.dtype(model.dtype)
    cache = jax.eval_shape(lambda: empty_layer(config, 1, model.dtype, options.kv_cache == "fp8"))
    if config.latent:
        yield "latent attention", latent.choose(dtype, cache.kv, options.attention)
        return
    if config.indexer is None or config.dense:
        yield "attention", attention.choose(dtype, config.head_dim, PAGE_SIZE, options.attention)
        return
    size = config.indexer.selection.block_size
    index_q = jax.ShapeDtypeStruct((tokens, config.kv_heads, config.indexer.head_dim), dtype)
    yield "block scoring", selection.choose_scoring(index_q, 1, PAGE_SIZE, size, options.selection)
    yield "top blocks", selection.choose_top(-(-context // size), options.selection)
    q = jax.ShapeDtypeStruct((tokens, config.heads, config.head_dim), dtype)
    yield "sparse attention", sparse.choose(q, 1, cache.kv, size, options.sparse_attention)


def _label(weight: Weight) -> str:
    return f"{'x'.join(map(str, weight.shape))} {format_of(weight)}"
