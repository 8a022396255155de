"""The divergence report tells rounding from faults, and finds the layer."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import moejax
from tests.support import small, tiny
from tests.support.errors import refused

PROMPT = np.random.default_rng(0).integers(203, size=120).tolist()
slow = pytest.mark.slow


def make(**options):
    """Four of MiniMax-M3's layers. As in trained models, the biases have much in common."""
    config = small.config("minimax-m3", width=128)
    config = dataclasses.replace(config, layers=(config.layers[0], *config.layers[1:] * 3))
    lm = small.make(config, **{"quantize": "fp8-block"} | options)
    for layer in lm.model.layers[1:]:
        layer.moe.selection_bias.set_value(4.25 + 10 * layer.moe.selection_bias.get_value())
    return lm


def cast_the_bias(moe):
    bias = moe.selection_bias.get_value()
    moe.selection_bias.set_value(bias.astype(jnp.float8_e4m3fn).astype(jnp.float32))


def spoil_one_scale(moe):
    down = moe.experts.down.get_value()
    moe.experts.down.set_value(dataclasses.replace(down, scales=down.scales.at[5, 0, 0].mul(4)))


def swap_gate_and_up(moe):
    moe.experts.gate, moe.experts.up = moe.experts.up, moe.experts.gate


@pytest.fixture(scope="module", params=["fp8-block", pytest.param(None, marks=slow)])
def reference(request):
    return make(quantize=request.param)


@pytest.mark.parametrize(
    ("plant", "layer", "reason"),
    [
        (cast_the_bias, 2, "of its experts otherwise"),
        (spoil_one_scale, 1, "the tokens of expert 5"),
        (swap_gate_and_up, 3, "for its tokens"),
    ],
)
def test_planted_faults(reference, plant, layer, reason):
    faulty = make()
    plant(faulty.model.layers[layer].moe)
    report = moejax.diverge(reference, faulty, PROMPT)
    assert (report.verdict, report.layer) == ("fault", layer)
    assert reason in report.reason


def test_no_fault_where_none_was_planted(reference):
    assert moejax.diverge(reference, make(), PROMPT).verdict != "fault"


def test_faults_outside_the_layers_and_nan(reference):
    faulty = make()
    faulty.model.norm.weight.set_value(faulty.model.norm.weight.get_value() + 0.1)
    report = moejax.diverge(reference, faulty, PROMPT)
    assert (report.verdict, report.layer, "head" in report.reason) == ("fault", None, True)
    norm = faulty.model.layers[2].mlp_norm.weight
    norm.set_value(norm.get_value() * np.nan)
    report = moejax.diverge(reference, faulty, PROMPT)
    assert (report.verdict, report.layer, "not finite" in report.reason) == ("fault", 2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantize": "mxfp4"},
        {"kv_cache": "fp8"},
    ],
)
@pytest.mark.exhaustive(keep=["options0"])
def test_the_figures_of_a_variant(options):
    a, b, prompt = tiny.load("m3"), tiny.load("m3", **options), [token % 96 for token in PROMPT]
    report = moejax.diverge(a, b, prompt)
    assert report.verdict in ("flipped choices", "rounding")
    p, q = (special.softmax(lm.logits(prompt).astype(float), 1) for lm in (a, b))
    assert report.kl == pytest.approx(special.rel_entr(p, q).sum(1).mean(), rel=0.05)
    one, two = (lm.trace(prompt, moejax.Record(experts=True)).experts[2] for lm in (a, b))
    missing = sum(len(set(x) - set(y)) for x, y in zip(one, two, strict=True))
    assert report.changed_experts[2] == pytest.approx(missing / one.size)
    assert np.isnan([report.changed_experts[0], report.changed_blocks[0]]).all()
    assert report.pinned_kl < report.kl


def test_rounding_is_told_from_flipped_choices():
    """B's change is far below rounding. It flips choices only where A has an exact tie."""

    def variant(tied, nudge):
        lm = moejax.load(tiny.FIXTURES / "granite", dtype="float32", max_context=128)
        weight = lm.model.layers[1].moe.router.weight
        # With no tie every row moves, since the report names a layer by its median token.
        scale = 1 + nudge
        weight.set_value(weight[...].at[1].set(weight[0] * scale) if tied else weight[...] * scale)
        return lm

    for tied, verdict in ((False, "rounding"), (True, "flipped choices")):
        report = moejax.diverge(variant(tied, 0), variant(tied, 2e-6), PROMPT[:12])
        assert (report.verdict, report.layer) == (verdict, 1)


@pytest.mark.slow
def test_a_model_equals_itself_and_no_other():
    lm = tiny.load("m3")
    report = moejax.diverge(lm, lm, list(range(96)))
    assert (report.verdict, report.layer, report.kl) == ("identical", None, 0)
    assert "Identical" in repr(report)
    with refused("differ in size"):
        moejax.diverge(lm, tiny.load("granite"), [1])
