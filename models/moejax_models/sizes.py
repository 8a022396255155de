"""Counts a model's parameters and the bytes that a step reads. The model may be abstract."""

import math

import jax
from flax import nnx

from moejax_kernels.quantization.formats import Weight
from moejax_models.cache import PAGE_SIZE, RecurrentState
from moejax_models.decoder import Decoder, LayerStack
from moejax_models.layers.linear import Linear
from moejax_models.layers.moe import Moe
from moejax_models.weights.specs import size_in_bytes


def parameters(model: nnx.Module) -> int:
    """The number of weights, not counting quantization scales."""
    params = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
    return sum(math.prod(param.get_value().shape) for param in params)


def active_parameters(model: Decoder) -> int:
    """The number of weights that one token uses, which leaves out the other experts."""
    idle = sum(parameters(moe.experts) * _idle_fraction(moe, 1) for moe in _moes(model))
    return parameters(model) - round(idle)


def matrices(model: nnx.Module) -> list[Weight]:
    """The linear and expert matrices."""
    linears = (m.weight.get_value() for _, m in nnx.iter_modules(model) if isinstance(m, Linear))
    return [*linears, *(matrix for moe in _moes(model) for matrix in moe.experts.matrices)]


def weight_bytes_read(model: Decoder, tokens: int) -> int:
    """The bytes of weights that a step of `tokens` tokens needs, if they route uniformly."""
    idle = sum(size_in_bytes(moe.experts) * _idle_fraction(moe, tokens) for moe in _moes(model))
    embedding = 0 if model.config.tied_head else size_in_bytes(model.embedding)
    return size_in_bytes(model) - round(idle) - embedding


def active_expert_fraction(experts: int, top_k: int, tokens: int) -> float:
    """The expected fraction of the experts that some token chooses, if they route uniformly."""
    return 1 - (1 - top_k / experts) ** tokens


def cache_bytes_read(model: LayerStack, context: int) -> int:
    """The bytes of pages that a token reads at the end of `context` tokens."""
    total, caches = 0, jax.eval_shape(lambda: model.empty_cache(1))
    for layer, cache in zip(model.config.layers, caches, strict=True):
        if isinstance(cache, RecurrentState):
            continue
        kv, index_keys = cache
        total += layer.attention.tokens_read(context) * size_in_bytes([kv.keys, kv.values])
        total += context * size_in_bytes(index_keys)
    return total // PAGE_SIZE


def state_bytes(model: LayerStack) -> int:
    """The bytes of one sequence's state in the recurrent layers, which each step rewrites."""
    caches = jax.eval_shape(lambda: model.empty_cache(1))
    return size_in_bytes([cache for cache in caches if isinstance(cache, RecurrentState)])


def _moes(model: nnx.Module) -> list[Moe]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Moe)]


def _idle_fraction(moe: Moe, tokens: int) -> float:
    return 1 - active_expert_fraction(moe.config.experts, moe.config.routing.top_k, tokens)
