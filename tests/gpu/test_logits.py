"""Four layers at real size give the same logits on the GPU kernels as on `xla`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.probes.capture import BatchProbes, probed_forward
from moejax_kernels import RaggedBatch, testing
from moejax_models.config import expert_layers
from moejax_models.context import KernelOptions
from moejax_models.layers.selection import sparse_layers
from tests.support.figures import report

pytestmark = pytest.mark.gpu

PREFILL, DECODE = 2560, 16  # Enough for sparse attention to drop blocks.


@jax.jit
def forward(model, embeddings, length, cache, pins):
    table = jnp.arange(len(cache[-1].kv.keys), dtype=jnp.int32)[None, ::-1]
    batch = RaggedBatch(jnp.array([0, len(embeddings)]), length[None], table)
    layers = {"moe.experts": expert_layers, "attention.blocks": sparse_layers}
    recorded = tuple(
        (name, tuple(of(model.config))) for name, of in layers.items() if of(model.config)
    )
    zero, wanted = jnp.zeros(1, jnp.int32), jnp.ones(PREFILL + DECODE, bool)
    probes = BatchProbes(
        offsets=zero, prompt_lengths=zero, wanted=wanted, recorded=recorded, replay=pins or {}
    )
    out, chosen, _ = probed_forward(model, probes)(embeddings, batch, cache)
    return model.logits(out.hidden[-256:]), chosen, out.cache


def with_backend(model, backend):
    """A copy that shares the model's weights and runs on other kernels."""
    copy = jax.tree.map(lambda array: array, model)
    for _, module in nnx.iter_modules(copy):
        if isinstance(options := vars(module).get("options"), KernelOptions):
            vars(module)["options"] = options.with_backend(backend)
    return copy


def run(model, backend, pins=None, nudge=0.0):
    """The logits of the last prefilled tokens and of the decoded ones, and all the choices."""
    model, rng = with_backend(model, backend), np.random.default_rng(0)
    x = np.asarray(model.embed(rng.integers(50000, size=PREFILL + DECODE)), np.float32)
    x = (x + nudge * x.std() * rng.standard_normal(x.shape, np.float32)).astype(model.dtype)
    cache, steps = model.empty_cache(21), []
    for start, end in [(0, PREFILL), *((n, n + 1) for n in range(PREFILL, len(x)))]:
        *results, cache = forward(model, x[start:end], np.int32(end), cache, pins)
        steps.append(jax.device_get(results))
    logits, chosen = jax.tree.map(lambda *parts: np.concatenate(parts), *steps)
    return np.split(logits, [-DECODE]), chosen


def gaps(preset, first_layer, quantize, activations, variants=(("auto", 0.0),)):
    """Each (backend, nudge)'s worse error in prefill or decode, against xla with pinned choices."""
    options = {"first_layer": first_layer, "quantize": quantize, "activations": activations}
    with moejax.random(preset, layers=4, **options, cache_bytes=2**28) as lm:
        want, pins = run(lm.model, "xla")
        if "moe.experts" in pins:  # The routes must spread.
            used = len(np.unique(pins["moe.experts"][:, -1]))
            assert used > 15 / 16 * lm.model.config.layers[-1].feed_forward.experts
        results = (run(lm.model, backend, pins, nudge)[0] for backend, nudge in variants)
        errors = [list(map(testing.error, got, want)) for got in results]
    prefill, decode = map(float, errors[0])
    report(preset=preset, **options, prefill=prefill, decode=decode)
    return np.max(errors, 1)


@pytest.mark.parametrize(
    ("preset", "first_layer", "quantize", "activations"),
    [
        ("qwen3-30b-a3b", 0, "fp8-block", "auto"),
        ("qwen3-30b-a3b", 0, None, "auto"),
        ("gpt-oss-20b", 0, "mxfp4", "auto"),
        ("gpt-oss-20b", 0, None, "auto"),
        ("minimax-m3", 3, "mxfp8", "unquantized"),
        ("mistral-large-3", 3, "fp8-block", "unquantized"),
        ("mistral-large-3", 0, "fp8-block", "unquantized"),
        ("mistral-large-3", 0, None, "auto"),
        ("olmoe-1b-7b", 0, None, "auto"),
        ("qwen1.5-moe-a2.7b", 0, None, "auto"),
        ("glm-4.5-air", 0, "fp8-block", "unquantized"),
        ("glm-4.7-flash", 0, None, "auto"),
        ("minimax-m2", 0, "fp8-block", "unquantized"),
        ("mistral-small-4", 0, "fp8-block", "unquantized"),
        ("llama-3.1-8b", 0, None, "auto"),
        ("qwen3-8b", 0, None, "auto"),
        ("qwen3.5-35b-a3b", 0, "fp8-block", "unquantized"),
        ("qwen3-next-80b-a3b", 0, None, "auto"),
    ],
)
def test_four_layers_give_the_xla_logits(preset, first_layer, quantize, activations):
    assert 0 < gaps(preset, first_layer, quantize, activations) < 2e-2


@pytest.mark.parametrize(
    ("preset", "first_layer", "quantize"),
    [
        ("mistral-large-3", 0, "fp8-block"),
        ("mistral-large-3", 3, "fp8-block"),
        ("minimax-m3", 3, "mxfp8"),
    ],
)
def test_fp8_activations_amplify_any_difference_alike(preset, first_layer, quantize):
    """The gaps pass 2e-2, so the bound is what xla alone makes of a nudge to its embeddings.

    The nudge is a quarter of a bfloat16 step, and the control runs none of the kernels under test.
    """
    got, control = gaps(preset, first_layer, quantize, "auto", [("auto", 0.0), ("xla", 1e-3)])
    assert got < 1.25 * control
