"""Adapters, against the same model with their updates added to its weights by hand."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moejax
from moejax_kernels import testing
from moejax_kernels.gemm.xla import as_dense
from moejax_models.layers.lora import LowRank
from moejax_models.weights.specs import named_weights
from tests.checkpoints.test_families import OPTIONS
from tests.support import small, tiny
from tests.support.errors import refused

PROMPT = list(range(3, 19))
GREEDY = {"max_new_tokens": 4, "ignore_eos": True}


def randomize(model, rng):
    for _, module in nnx.iter_modules(model):
        if isinstance(module, LowRank | nnx.LoRA):
            module.lora_b[...] = 0.05 * rng.standard_normal(module.lora_b.shape, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"quantize": "fp8-block", "activations": "unquantized"}),
        ("published/deepseek-v2", {}),
        ("m3", {}),
    ],
)
@pytest.mark.exhaustive(keep=["qwen3*"])
def test_an_adapted_model_generates_merges_and_exports(name, options, rng, tmp_path):
    lm = moejax.load(tiny.FIXTURES / name, **options, **OPTIONS)
    want = {key: np.array(as_dense(one)) for key, one in named_weights(lm.model).items()}
    lm.add_lora(["attention", "router", "experts.gate", "experts.down"], rank=2, alpha=6)
    randomize(lm.model, rng)
    for path, module in nnx.iter_modules(lm.model):
        if isinstance(module, LowRank):
            update = np.asarray(module.lora_a[...]) @ np.asarray(module.lora_b[...])
            want[".".join(map(str, path)).removesuffix(".update")] += 3 * update.swapaxes(-1, -2)
    adapted = lm.generate(PROMPT, **GREEDY)
    with refused("no adapters before merge_lora"):
        lm.save(tmp_path)
    lm.merge_lora()
    for key, weight in named_weights(lm.model).items():
        np.testing.assert_allclose(as_dense(weight), want[key], atol=1e-6, err_msg=key)
    assert "fp8" not in lm.describe()
    lm.save(tmp_path, format="huggingface")
    merged = moejax.load(tmp_path, **OPTIONS).generate(PROMPT, **GREEDY)
    assert merged.token_ids == adapted.token_ids
    np.testing.assert_allclose(merged.logprobs, adapted.logprobs, atol=1e-3)


@pytest.mark.slow
def test_training_over_quantized_weights_teaches_a_sequence():
    lm = moejax.load(tiny.FIXTURES / "granite", quantize="fp8-block", cache_bytes=2**22)
    before = lm.logits(PROMPT)
    lm.add_lora(["attention.v", "router", "experts"])
    assert testing.error(lm.logits(PROMPT), before) < 0.1  # The fused kernels round elsewhere.
    optimizer = nnx.Optimizer(lm.model, optax.adam(5e-3), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        optimizer.update(model, nnx.grad(lambda m: m.loss(PROMPT), argnums=adapters)(model))

    for _ in range(60):
        step(lm.model, optimizer)
    assert lm.generate(PROMPT[:4], max_new_tokens=12, ignore_eos=True).token_ids == PROMPT[4:]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m3", "published/deepseek-v2"])
@pytest.mark.exhaustive(keep=["*deepseek*"])
def test_flaxs_own_lora_in_a_bfloat16_model(name, rng):
    """Its float32 parameters promote what goes in and out of it."""
    lm = moejax.load(tiny.FIXTURES / name, cache_bytes=2**22, layers=2)
    for _, parent in list(nnx.iter_modules(lm.model.layers)):
        for key, child in list(vars(parent).items()):
            if type(child).__name__.endswith("Linear"):
                outputs, inputs = child.weight.shape
                lora = nnx.LoRA(inputs, 2, outputs, base_module=child, rngs=nnx.Rngs(0))
                setattr(parent, key, lora)
    randomize(lm.model, rng)
    adapted = lm.logits(PROMPT)
    by_adapters = nnx.grad(lambda m: m.loss(PROMPT), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(nnx.jit(by_adapters)(lm.model)))
    lm.merge_lora()
    errors = [testing.error(*rows) for rows in zip(lm.logits(PROMPT), adapted, strict=True)]
    assert np.median(errors) < 0.05  # In bfloat16, a few tokens change their experts.


def test_what_cannot_be_adapted_changes_nothing():
    lm = moejax.load(tiny.FIXTURES / "granite", **OPTIONS)
    for call, message in [
        (lambda: lm.add_lora(["router", "q_proj"]), "'q_proj' matches no projection"),
        (lambda: lm.add_lora([]), "matches no projection"),
        (lambda: lm.add_lora("router", rank=0), "rank"),
        (lambda: lm.add_lora("router", alpha=-1), "alpha must be a positive number"),
        (lm.merge_lora, "no adapters to merge"),
        (lambda: small.make("gpt-oss-20b", 2, 2).add_lora("router"), "on one device"),
    ]:
        with refused(message):
            call()
    assert not lm.loaded.is_edited
    lm.add_lora("layers.1.moe.router")
    with refused("layers.1.moe.router already has an adapter"):
        lm.add_lora("router")
    assert len(jax.tree.leaves(nnx.state(lm.model, nnx.LoRAParam))) == 2
