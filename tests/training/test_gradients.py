"""`forward` and `loss` on padded batches, and their gradients, against PyTorch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax import Record
from moejax_kernels import testing
from moejax_models import presets, whole_sequences
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from tests.checkpoints.test_export import PLAIN
from tests.checkpoints.test_families import OPTIONS
from tests.support import tiny
from tests.support.errors import refused

# On some draws the tiny Qwen3.5's gradient is so ill-conditioned that PyTorch's float32 result is
# 1e-4 from its own float64 one. On this draw the two are 1e-5 apart.
TOKENS = np.random.default_rng(2).integers(3, 30, (3, 40))
# One sequence is whole, one is padded on the right, and one on the left.
MASK = np.stack([np.arange(40) >= 0, np.arange(40) < 9, np.arange(40) >= 25])


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.exhaustive(keep=["m3", "*gpt-oss", "*qwen3_5_moe", "*glm_moe_dsa"])
def test_every_weights_gradient_is_pytorchs(name, tmp_path, monkeypatch):
    """The gradients are exported as a model's weights, which gives them transformers' names."""
    import torch

    from tests.fixtures.regenerate_families import model_class
    from tests.support import oracle

    monkeypatch.setattr(whole_sequences, "LOSS_ROWS", 50)
    theirs, total = oracle.load(tiny.FIXTURES / name, model_class(name)), 0
    for tokens, mask in zip(TOKENS, MASK, strict=True):
        ids = torch.tensor(tokens[mask])
        logits = theirs(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
    (total := total / (MASK.sum() - len(MASK))).backward()

    lm = moejax.load(tiny.FIXTURES / name, **OPTIONS)
    loss, gradients = nnx.jit(nnx.value_and_grad(lambda model: model.loss(TOKENS, MASK)))(lm.model)
    assert float(loss) == pytest.approx(total.item(), rel=1e-5)
    nnx.update(lm.model, gradients)
    lm.save(tmp_path, format="huggingface")
    ours = dict(oracle.load(tmp_path, model_class(name)).named_parameters())
    wanted = {key: one.grad for key, one in theirs.named_parameters() if one.grad is not None}
    largest = max(one.norm().item() for one in wanted.values())
    for key, want in wanted.items():
        # A gradient that is zero by symmetry, as that of a key's bias can be, is all rounding.
        scale = max(want.norm().item(), 1e-3 * largest)
        assert (ours[key] - want).norm().item() < 1e-4 * scale, key


def test_a_padded_batch_gives_each_sequences_logits_points_and_loss():
    lm, names = tiny.load("granite"), ["layers.1.moe.router_logits", "layers.0.attention.pattern"]
    losses, weights, padded = [], np.arange(120).reshape(3, 40) % 3, np.where(MASK, TOKENS, -100)

    @jax.jit
    def run(model):
        return model.forward(padded, MASK, values=names), model.loss(padded, MASK, weights=weights)

    (logits, values), loss = jax.device_get(run(lm.model))
    for n, (tokens, mask) in enumerate(zip(TOKENS, MASK, strict=True)):
        trace = lm.trace(tokens[mask], Record(values=[*names, "logits"]))
        for name, got in (values | {"logits": logits}).items():
            want = trace.values[name]
            assert testing.error(got[n, mask][..., : want.shape[-1]], want) < 1e-4, name
            assert not got[n, ~mask].any()
        logprobs = jax.nn.log_softmax(trace.values["logits"])
        losses += [-logprobs[np.arange(mask.sum() - 1), tokens[mask][1:]]]
    counted = np.concatenate([row[mask][1:] for row, mask in zip(weights, MASK, strict=True)])
    want = np.average(np.concatenate(losses), weights=counted)
    assert loss == pytest.approx(want, rel=1e-5)


@pytest.mark.slow
def test_the_gradient_by_an_activation_and_a_loss_on_the_router():
    import torch

    from tests.support import oracle

    theirs, seen = oracle.load(tiny.FIXTURES / "qwen3"), []
    theirs.model.layers[0].mlp.register_forward_hook(lambda *args: seen.append(args[2]))
    out = theirs(torch.tensor(TOKENS), output_router_logits=True)
    objective = out.logits[:, -1, 3].sum() + out.router_logits[1].logsumexp(-1).square().mean()
    (want,) = torch.autograd.grad(objective, seen)

    def ours(shift, model):
        name = "layers.1.moe.router_logits"
        logits, values = model.forward(TOKENS, values=name, add={"layers.0.moe.output": shift})
        return logits[:, -1, 3].sum() + (jax.nn.logsumexp(values[name], -1) ** 2).mean()

    got = jax.jit(jax.grad(ours))(jnp.zeros(want.shape), tiny.load("qwen3").model)
    assert testing.error(got, want.numpy()) < 1e-4


@pytest.mark.slow
def test_a_loss_on_block_scores_reaches_the_indexer(rng):
    model, name = tiny.load("m3").model, "layers.1.attention.block_scores"
    start = model.layers[1].attention.indexer.q.weight.get_value()

    @jax.jit
    def loss(weight):
        copy = jax.tree.map(lambda array: array, model)
        copy.layers[1].attention.indexer.q.weight = nnx.Param(weight)
        return -jax.nn.log_softmax(copy.forward(TOKENS[0], values=name)[1][name])[..., 0].mean()

    step = 1e-3 * start.std() * rng.standard_normal(start.shape, np.float32)
    slope = (loss(start + step) - loss(start - step)) / 2
    assert float((jax.grad(loss)(start) * step).sum()) == pytest.approx(float(slope), rel=0.02)


@pytest.mark.slow
def test_grad_jvp_and_vmap_compose():
    model = tiny.load("granite").model
    x = model.embed(TOKENS)
    want = jax.jit(jax.grad(lambda x: model.forward(x)[:, -1, 3].sum()))(x)

    def one(x):
        return model.forward(x)[-1, 3]

    assert testing.error(jax.jit(jax.grad(lambda x: jax.vmap(one)(x).sum()))(x), want) < 1e-4
    assert testing.error(jax.jit(jax.vmap(jax.grad(one)))(x), want) < 1e-4
    slopes = jax.jit(lambda x: jax.jvp(jax.vmap(one), [x], [want])[1])(x)
    assert testing.error(slopes, (want**2).sum((1, 2))) < 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
def test_memory_is_linear_in_the_context_and_holds_no_logits():
    """By XLA's own account, for a sparse layer of M3 at its real size."""
    config = presets.preset("minimax-m3", 1, 3)

    def scratch(tokens, config=config):
        model = Decoder(config, Precision().abstract, KernelOptions())
        x, ids = (jax.ShapeDtypeStruct((tokens, *s), t) for s, t in [((6144,), "f4"), ((), "i4")])
        gradient = jax.jit(jax.grad(lambda x, ids, model: model.loss(ids, embeddings=x)))
        return gradient.lower(x, ids, model).compile().memory_analysis().temp_size_in_bytes

    sizes = [scratch(tokens) for tokens in (2**15, 2**16, 2**17)]
    assert sizes[2] - sizes[1] < 2.2 * (sizes[1] - sizes[0])
    assert sizes[1] - sizes[0] < 2**15 * config.vocab_size * 4 * 2
    # Logits for every token would grow with the vocabulary, by at least two bytes each.
    doubled = dataclasses.replace(config, vocab_size=2 * config.vocab_size)
    assert scratch(2**16, doubled) - sizes[1] < 2**16 * config.vocab_size


def test_bad_input_is_named():
    model = tiny.load("granite").model
    for call, message in [
        (lambda: model.forward(TOKENS, MASK[:2]), r"mask must have shape \(3, 40\)"),
        (lambda: model.forward(TOKENS * 1.0), "must be token ids"),
        (lambda: model.forward(TOKENS, values="layers.0.moe.logits"), "the nearest are"),
        (lambda: model.forward(TOKENS, values="logits"), "forward's own result"),
        (lambda: model.forward(TOKENS, add={"final": np.zeros(3)}), r"shape \(3, 40, 144\)"),
        (lambda: model.forward(TOKENS, add={"*.moe.experts": 0}), "can only be read"),
    ]:
        with pytest.raises(moejax.MoejaxError, match=message):
            call()
    with refused("weights must have shape"):
        model.loss(TOKENS, weights=MASK[0])
