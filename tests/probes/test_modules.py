"""Users' own modules in a model, and gradients through it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax import Intervention, Record
from moejax.engine.runner import prefill
from moejax_kernels import dequantize, experts, linear, testing
from tests.support import tiny
from tests.support.errors import refused

PROMPT = np.random.default_rng(0).integers(40, size=140)


def fresh(name="granite", **options):
    return moejax.load(tiny.FIXTURES / name, **{"dtype": "float32", "max_context": 256} | options)


class Tilted(nnx.Module):
    def __init__(self, router, tilt):
        self.router, self.tilt = router, nnx.Param(jnp.asarray(tilt, jnp.float32))

    def __call__(self, x):
        return self.router(x) + self.tilt.get_value()


class FirstAndLast(nnx.Module):
    def __call__(self, x):
        return jnp.tile(jnp.array([0, 4]), (len(x), 1)), jnp.full((len(x), 2), 0.5)


class Muted(nnx.Module):
    def __init__(self, attention):
        self.attention = attention

    def __call__(self, x, cache, step):
        out, cache = self.attention(x, cache, step)[:2]
        return out * 0, cache


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, moejax.Parallel(tensor=2)])
def test_a_router_of_ones_own(parallel):
    lm, settings = fresh(parallel=parallel), {"max_new_tokens": 8, "ignore_eos": True}
    want = lm.generate(PROMPT, **settings, intervention=Intervention(ban_experts={1: [2]}))
    moe = lm.model.layers[1].moe
    moe.router = Tilted(moe.router, [0, 0, -1e4, 0, 0])
    np.testing.assert_allclose(lm.generate(PROMPT, **settings).logprobs, want.logprobs, atol=1e-4)


def test_a_router_may_choose_for_itself(tmp_path):
    lm = fresh()
    lm.model.layers[0].moe.router = FirstAndLast()
    assert (lm.trace(PROMPT, Record(experts=True)).experts[0] == [0, 4]).all()
    with refused("must return logits"):
        lm.logits(PROMPT, intervention=Intervention(top_k=1))
    with refused("modules of your own"):
        lm.save(tmp_path / "saved")


TEMPERATURE = 2.0


class Cooled(nnx.Module):
    def __init__(self, router):
        self.router = router

    def __call__(self, x):
        return self.router(x) / TEMPERATURE


def with_routers_divided_by(divisor):
    """The same edit as `Cooled`, made to the weights."""
    lm = fresh()
    for layer in lm.model.layers:
        layer.moe.router.weight[...] /= divisor
    return lm


def test_a_module_sees_the_globals_of_the_moment(monkeypatch):
    lm, prompt = fresh(), PROMPT[:9]
    for layer in lm.model.layers:
        layer.moe.router = Cooled(layer.moe.router)
    compiled = []
    for temperature in (2.0, 50.0, 2.0):
        monkeypatch.setitem(globals(), "TEMPERATURE", temperature)
        want = with_routers_divided_by(temperature).logits(prompt)
        np.testing.assert_allclose(lm.logits(prompt), want, atol=1e-4)
        compiled.append(prefill.run_layer.jitted._cache_size())
    assert np.abs(want - with_routers_divided_by(50).logits(prompt)).max() > 0.01
    assert compiled[0] < compiled[1] == compiled[2]  # What has been compiled once is kept.


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, moejax.Parallel(tensor=2)])
def test_a_function_sees_its_closure_of_the_moment(parallel):
    lm, prompt, tilt = fresh(parallel=parallel), PROMPT[:9], np.zeros(5, np.float32)
    weight = np.asarray(fresh().model.layers[1].moe.router.weight[...])
    lm.model.layers[1].moe.router = nnx.static(lambda x: x @ weight.T + tilt)
    for banned in (2, 3):
        tilt[:] = -1e4 * (np.arange(5) == banned)
        ban = Intervention(ban_experts={1: [banned]})
        want = tiny.load("granite").generate(prompt, max_new_tokens=4, intervention=ban)
        got = lm.generate(prompt, max_new_tokens=4)
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)


@pytest.mark.slow
def test_forward_sees_the_globals_of_the_moment(monkeypatch):
    lm, prompt = fresh(), PROMPT[:9]
    for layer in lm.model.layers:
        layer.moe.router = Cooled(layer.moe.router)
    for temperature in (2.0, 50.0):
        monkeypatch.setitem(globals(), "TEMPERATURE", temperature)
        want = with_routers_divided_by(temperature).logits(prompt)
        np.testing.assert_allclose(lm.model.forward(prompt), want, atol=1e-4)


class Writing(nnx.Module):
    def __init__(self, inner, write):
        self.inner, self.write = inner, write
        self.count, self.calls, self.rngs = nnx.Variable(jnp.int32(0)), 0, nnx.Rngs(0)

    def __call__(self, x):
        self.write(self, x)
        return self.inner(x)


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (lambda self, x: self.count.set_value(self.count[...] + 1), "count"),
        (lambda self, x: self.sow(nnx.Intermediate, "seen", x), "seen"),
        (lambda self, x: setattr(self, "calls", self.calls + 1), "calls"),
        (lambda self, x: self.rngs.default(), "rngs.default.count"),
    ],
)
def test_state_that_a_module_writes_is_refused(write, place):
    lm = fresh()
    moe = lm.model.layers[0].moe
    moe.router = Writing(router := moe.router, write)
    with refused(f"a module wrote to layer.moe.router.{place}"):
        lm.logits([1, 2])
    moe.router = router
    lm.model.head = Writing(nnx.Linear(144, 258, rngs=nnx.Rngs(0)), write)
    lm.model.config = dataclasses.replace(lm.model.config, tied_head=False)
    with refused(f"a module wrote to model.head.{place}"):
        lm.logits([1, 2])


def test_a_callback_that_a_module_makes_is_the_current_one():
    lm, seen = fresh(), {}
    moe = lm.model.layers[0].moe

    def note(self, x):
        into = seen["list"]
        jax.debug.callback(lambda x: into.append(x.shape), x)

    moe.router = Writing(moe.router, note)
    for _ in range(2):
        seen["list"] = []
        lm.logits([1, 2])
        jax.effects_barrier()
        assert len(seen["list"]) == 1


@pytest.mark.slow
def test_an_attention_of_ones_own():
    lm, zeroed = fresh(), fresh()
    lm.model.layers[0].attention = Muted(lm.model.layers[0].attention)
    o = zeroed.model.layers[0].attention.o.weight
    o.set_value(o.get_value() * 0)
    got, want = (m.generate(PROMPT, max_new_tokens=8, ignore_eos=True) for m in (lm, zeroed))
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-5)


def loss(model, inputs):
    return -jax.nn.log_softmax(model.forward(inputs))[np.arange(139), PROMPT[1:]].mean()


@pytest.mark.slow
def test_forward_gives_transformers_logits():
    want, model = tiny.expected("m3"), tiny.load("m3").model
    np.testing.assert_allclose(model.forward(want["prompt"]), want["logits"][:150], atol=1e-3)
    assert np.isnan(model.forward(np.array([96]))).all()
    with refused("token ids"):
        model.forward(np.zeros((2, 3, 4), np.int32))


@pytest.mark.slow
def test_bfloat16_passes_gradients_on():
    """A cache of bits would lose them without a word."""
    models = [fresh(**own).model for own in ({"dtype": "bfloat16"}, {})]
    got, want = (np.float32(jax.grad(loss, 1)(m, m.embed(PROMPT))).ravel() for m in models)
    assert np.corrcoef(got, want)[0, 1] > 0.8
    assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(want), rel=0.2)


def test_rounding_to_fp8_passes_gradients_on(rng):
    x, outer = (testing.tokens(rng, 5, 128, "float32") for _ in range(2))
    matrices = [testing.weight(rng, (2, 128, 128), "fp8-block") for _ in range(3)]
    ids, weights = jnp.tile(jnp.arange(2), (5, 1)), jnp.full((5, 2), 0.5)
    gate, up, down = map(dequantize, matrices)

    def plain(x):
        middle = jax.nn.silu(x @ gate.mT) * (x @ up.mT)
        return (middle @ down.mT).mean(0)

    def rounded(x):
        return experts(x, ids, weights, *matrices, activations="fp8", backend="xla")

    got, want = (jax.vjp(function, x)[1](outer)[0] for function in (rounded, plain))
    assert 0 < testing.error(got, want) < 0.06  # The slopes are taken at inputs that are 3% off.
    one = jax.tree.map(lambda a: a[0], matrices[0])
    got = jax.vjp(lambda x: linear(x, one, activations="fp8", backend="xla"), x)[1](outer)[0]
    assert testing.error(got, outer @ gate[0]) < 1e-5


@pytest.mark.parametrize("order", [[1], [1, 0, 1]])
def test_layers_can_be_dropped_and_repeated(order):
    """`forward` shares no program with generation."""
    lm = fresh()
    lm.model.layers = nnx.List([nnx.clone(lm.model.layers[number]) for number in order])
    out = lm.generate(PROMPT[:9], max_new_tokens=3, ignore_eos=True)
    want = jax.nn.log_softmax(lm.model.forward(np.r_[PROMPT[:9], out.token_ids[:-1]])[8:])
    np.testing.assert_allclose(out.logprobs, want.max(1), atol=1e-4)
