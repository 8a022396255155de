"""Which backend runs each of a model's operations."""

from collections.abc import Iterator

import jax.numpy as jnp
from flax import nnx

from moejax_kernels import attention, dense, moe, routing
from moejax_kernels.backends import Choice
from moejax_models.attention import PAGE_SIZE, Attention
from moejax_models.decoder import Decoder
from moejax_models.feed_forward import Moe
from moejax_models.layers import Linear


def choices(model: Decoder, tokens: int) -> Iterator[tuple[str, Choice]]:
    """Each operation, with its shape, and its backend in a step of `tokens` tokens.

    The model may be shapes alone. Raises if a backend that was named cannot run one.
    """
    options, dtype = model.options, jnp.dtype(model.dtype)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            weight = module.weight.get_value()
            choice = dense.choose(tokens, dtype, weight, options.activations, options.linear)
            yield f"linear {_shape(weight.shape)}", choice
        elif isinstance(module, Attention):
            width = module.config.head_dim
            yield "attention", attention.choose(dtype, width, PAGE_SIZE, options.attention)
        elif isinstance(module, Moe):
            pairs, matrices = tokens * module.config.routing.top_k, module.experts.matrices
            choice = moe.choose(pairs, dtype, matrices, options.activations, options.experts)
            yield "routing", routing.choose(options.routing)
            yield f"experts {_shape(matrices[0].shape)}", choice


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
