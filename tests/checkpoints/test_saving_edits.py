"""A save keeps an edit to a model, or refuses it."""

import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx

import moejax
from moejax_kernels import quantize
from tests.checkpoints.test_saving import assert_same, reopen
from tests.support import tiny
from tests.support.errors import refused

QWEN = tiny.FIXTURES / "qwen3"


class NegatedRouter(nnx.Module):
    def __init__(self, router):
        self.weight = router.weight

    def __call__(self, x):
        return -x @ self.weight.get_value().T


def change(variable, function):
    variable.set_value(function(variable.get_value()))


def replace_router(model):
    moe = model.layers[0].moe
    moe.router = NegatedRouter(moe.router)


def drop_a_layer(model):
    model.layers = nnx.List(list(model.layers)[:1])


def rescale_logits(model):
    model.config = dataclasses.replace(model.config, logit_scale=2.0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_router, "layers.0.moe.router was replaced with a NegatedRouter"),
        (lambda m: setattr(m.layers[1], "residual_scale", 0), "residual_scale was changed to 0"),
        (lambda m: setattr(m.norm, "eps", 1.0), "norm.eps was changed"),
        (lambda m: setattr(m.layers[0].moe, "_route", print), "moe._route was added"),
        (lambda m: change(m.head.weight, lambda w: w[:7]), r"head has shape \(7, "),
        (lambda m: change(m.head.weight, lambda w: w.astype(jnp.float16)), "head is float16"),
        (lambda m: change(m.head.weight, lambda w: quantize(w, "mxfp8")), "head is quantized"),
        (drop_a_layer, "length of model.layers changed from 2 to 1"),
        (rescale_logits, "model.config was changed"),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(tmp_path, edit, message):
    lm = reopen(QWEN)
    edit(lm.model)
    with refused(message):
        lm.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_edited_weights_are_kept(tmp_path):
    lm = reopen(QWEN)
    change(lm.model.layers[0].moe.router.weight, jnp.negative)
    change(lm.model.layers[1].attention.q.weight, lambda w: quantize(w, "mxfp8"))
    lm.save(tmp_path)
    assert_same(reopen(tmp_path, fold_scales=False), lm)


def test_a_repeated_layer_is_kept(tmp_path):
    lm = reopen(QWEN)
    lm.model.layers[1] = lm.model.layers[0]
    lm.save(tmp_path)
    got, want = reopen(tmp_path).model.layers[1], lm.model.layers[0]
    assert (got.moe.router.weight[...] == want.moe.router.weight[...]).all()


def test_top_blocks_is_not_baked_in(tmp_path):
    reopen(tiny.FIXTURES / "m3", top_blocks="all").save(tmp_path)
    assert reopen(tmp_path).model.config == tiny.load("m3").model.config


def test_the_sources_configs_are_kept_from_save_to_save(tmp_path):
    reopen(tiny.FIXTURES / "granite").save(tmp_path / "first")
    reopen(tmp_path / "first").save(tmp_path / "second")
    for name in ("config.json", "generation_config.json"):
        (kept,) = tmp_path.glob(f"second/data-*/source/{name}")
        assert kept.read_bytes() == (tiny.FIXTURES / "granite" / name).read_bytes()


def test_a_model_does_not_replace_its_float32_source_with_bfloat16(tmp_path):
    reopen(QWEN).save(tmp_path)
    with refused("would replace its float32 weights"):
        reopen(tmp_path, dtype="bfloat16").save(tmp_path, overwrite=True)


def test_a_resized_sharded_weight_is_refused(tmp_path):
    lm = reopen(QWEN, parallel=moejax.Parallel(tensor=2))
    change(lm.model.head.weight, lambda w: w[:8])
    with refused("sharded weight head has changed"):
        lm.save(tmp_path)
