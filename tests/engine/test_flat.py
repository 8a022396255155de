"""A model is taken apart once, and again after any change."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from moejax.engine.runner.flat_model import FlatDecoder, Flattener
from moejax_models import presets
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision


class Own(nnx.Module):
    def __init__(self):
        self.held = nnx.data([jnp.zeros(1)])


def swap_layers(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]


@pytest.fixture
def model():
    shapes = Decoder(presets.preset("qwen3-30b-a3b", 2), Precision().abstract, KernelOptions())
    return jax.tree.map(lambda _: jnp.zeros(1), shapes)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.layers[1].moe.router.weight.set_value(jnp.ones(1)),
        lambda m: m.norm.weight.__setitem__(0, 2.0),
        lambda m: setattr(m.layers[0].moe, "router", Own()),
        lambda m: setattr(m.layers[0], "residual_scale", 0.5),
        lambda m: m.layers.append(m.layers[0]),
        swap_layers,
    ],
)
def test_a_change_is_seen(model, change):
    flatten = Flattener(model)
    assert flatten() is flatten()
    change(model)
    got, want = flatten(), FlatDecoder.of(model)
    for own, fresh in zip([got.whole, *got.layers], [want.whole, *want.layers], strict=True):
        assert own.structure == fresh.structure
        assert list(map(id, own.arrays)) == list(map(id, fresh.arrays))


def test_a_users_module_is_read_at_every_call(model):
    model.layers[0].moe.router, flatten = (own := Own()), Flattener(model)
    flatten()
    own.held[0] = new = jnp.ones(1)
    flat = flatten()
    assert all(any(array is new for array in one.arrays) for one in (flat.whole, flat.layers[0]))
    assert [bool(layer.user_code) for layer in flat.layers] == [True, False]
