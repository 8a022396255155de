"""A wrapper around any projection, norm or router takes effect, whichever kernels run."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moejax_kernels import RaggedBatch, testing
from moejax_models import presets
from moejax_models.context import OPERATIONS, KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.layers.linear import Linear
from moejax_models.layers.moe import Router
from moejax_models.layers.norm import RMSNorm
from moejax_models.weights.precision import Precision
from tests.support import simulate, small
from tests.support.errors import refused

GPU_BACKENDS = ("triton", "mosaic")
PROMPT = list(range(12))


class Wrapped(nnx.Module):
    def __init__(self, inner, after):
        self.inner, self.after = inner, after

    def __call__(self, x):
        return self.after(self.inner(x))


def places(model):
    """The parent and the attribute's name of every projection, norm and router."""
    return [
        (parent, name)
        for _, parent in nnx.iter_modules(model)
        for name, child in vars(parent).items()
        if isinstance(child, Linear | RMSNorm | Router)
    ]


def reweigh(x, axis=-1):
    """Multiplies the channels by 1, -2, 0.5, 1, -2 and so on, which is exact in bfloat16."""
    factors = np.resize([1, -2, 0.5], x.shape[axis])
    return (x.swapaxes(axis, -1) * factors.astype(x.dtype)).swapaxes(axis, -1)


def errors_against_edited_weights(make):
    """Wraps every module of one model, and makes the same changes to the weights of another."""
    wrapped, edited = make(), make()
    for parent, name in places(wrapped.model):
        setattr(parent, name, Wrapped(getattr(parent, name), reweigh))
    for parent, name in places(edited.model):
        weight = getattr(parent, name).weight
        weight.set_value(reweigh(weight.get_value(), 0))
    return list(map(testing.error, wrapped.logits(PROMPT), edited.logits(PROMPT)))


def test_wrappers_equal_edited_weights_on_every_backend(backend):
    config = dataclasses.replace(small.kernel_sized(), norm_offset=0.0)
    if jax.default_backend() != "gpu":  # The interpreters take minutes over attention at this size.
        backend = dict.fromkeys(("routing", "experts", "norm"), backend)
        backend |= dict.fromkeys(("linear", "attention", "selection", "sparse_attention"), "xla")
    make = functools.partial(small.make, config, dtype="bfloat16", backend=backend)
    assert np.median(errors_against_edited_weights(make)) < 2e-2


def test_wrappers_equal_edited_weights_with_norms_across_heads(backend):
    kernels = dict.fromkeys(OPERATIONS, "xla") | {"norm": backend}
    make = functools.partial(small.make, "minimax-m2", dtype="bfloat16", backend=kernels)
    assert np.median(errors_against_edited_weights(make)) < 2e-2


def test_wrappers_equal_edited_weights_in_latent_attention():
    assert max(errors_against_edited_weights(lambda: small.make("deepseek-v3"))) < 1e-4


@pytest.mark.parametrize("kernels", ["xla", "triton", "mosaic"])
@pytest.mark.parametrize(
    ("preset", "layer", "count"),
    [("qwen3-30b-a3b", 0, 10), ("minimax-m3", 3, 17), ("deepseek-v3", 0, 13)],
)
def test_no_fused_kernel_bypasses_a_single_wrapper(preset, layer, count, kernels):
    """At real sizes, with one module wrapped at a time, so that all else is fused."""
    config, options = presets.preset(preset, 1, layer), KernelOptions()
    options = options.with_backend({"mosaic": "auto"}.get(kernels, kernels))
    model = Decoder(config, Precision(quantize="fp8-block").abstract, options)
    tokens, called = 512 if kernels == "mosaic" else 1, []

    def forward(model):
        batch = RaggedBatch(*map(jnp.int32, ([0, tokens], [tokens], [[0, 1, 2, 3]])))
        return model(jnp.zeros(tokens, jnp.int32), batch, model.empty_cache(4))

    with contextlib.nullcontext() if kernels == "xla" else simulate.launches(90):
        for number, (parent, name) in enumerate(places(model)):
            inner = getattr(parent, name)
            setattr(parent, name, Wrapped(inner, lambda x, n=number: called.append(n) or x))
            jax.eval_shape(forward, model)
            setattr(parent, name, inner)
    assert sorted(set(called)) == list(range(count))


def test_an_absorbed_projection_must_stay_linear():
    lm = small.make("deepseek-v3")
    attention = lm.model.layers[0].attention
    attention.kv_up = Wrapped(attention.kv_up, jax.nn.relu)
    with refused("not finite"):
        lm.generate(PROMPT, max_new_tokens=1)
