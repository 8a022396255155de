"""`describe()` names the backends of the kernels that the engine's programs really launch."""

import re

import jax
import numpy as np
import pytest

from moejax.engine.runner import programs
from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import Span, decode_inputs
from moejax.loading.describe import describe
from moejax.loading.options import LoadOptions
from moejax.loading.plan import ModelPlan, abstract_target
from moejax_models import presets
from tests.support import simulate
from tests.support.compiles import prefill_traces

# For each operation, Triton kernels of which it launches at least one.
TRITON = {
    "absorption": {"absorb_keys"},
    "attention": {"attend_pages"},
    "block scoring": {"score_blocks"},
    "latent attention": {"attend_latents"},
    "norm": {"add_and_norm"},
    "routing": {"top_experts"},
    "sparse attention": {"attend_query", "attend_blocks"},
    "top blocks": {"keep_best"},
    "gemm": {"vector_gemm", "tile_gemm"},
}
LINE = re.compile(r"  (.+?) +(\d+)(?:-(\d+))? tokens +(\w+) ")


def described(text, tokens):
    """Each operation with each backend that the text gives it in a step of this size."""
    return {
        ("gemm" if name.startswith(("linear", "experts")) else name, backend)
        for name, low, high, backend in LINE.findall(text)
        if int(low) <= tokens <= int(high or low)
    }


def traces(model, tokens):
    """The decode loop for one token, or else prefill."""
    cache = jax.eval_shape(lambda: model.empty_cache(64))
    flat, table = FlatModel.of(model), np.zeros((1, 64), np.int32)
    if tokens > 1:
        return prefill_traces(model, cache, [Span([0])], table, tokens)
    state, sampling, stops = decode_inputs([None], model.config.vocab_size)
    return [programs.decode.jitted.trace(flat, cache, state, table, sampling, stops, np.int32(1))]


@pytest.mark.parametrize("tokens", [1, 8192])
@pytest.mark.parametrize(
    ("preset", "layer", "capability", "options"),
    [
        ("qwen3-30b-a3b", 0, 90, {"quantize": "fp8-block"}),
        ("qwen3-30b-a3b", 0, 90, {"dtype": "float32"}),
        ("minimax-m3", 3, 90, {"quantize": "fp8-block"}),
        ("minimax-m3", 3, 90, {"quantize": "mxfp8", "kv_cache": "fp8"}),
        ("deepseek-v3", 3, 90, {"quantize": "fp8-block"}),
        ("deepseek-v3", 3, 89, {"quantize": "fp8-block", "backend": {"routing": "xla"}}),
    ],
)
def test_it_names_what_is_launched(preset, layer, capability, options, tokens):
    options = LoadOptions(**options, max_context=8192)
    with simulate.launches(capability) as launched:
        target = abstract_target(presets.preset(preset, 1, layer), options)
        plan = ModelPlan.make(target, None, options, here=False)
        text = describe(preset, plan, {})
        assert not launched
        jaxpr = "".join(str(trace.jaxpr) for trace in traces(plan.target.whole, tokens))
    said = described(text, tokens)
    on_triton = {operation for operation, backend in said if backend == "triton"}
    on_triton -= {"latent prefill"}  # On Triton, that only stands for latent attention.
    if ("latent prefill", "mosaic") in said:  # Its branch for few queries is the absorbed form.
        launched.pop("attend_latents", None)
    assert on_triton == {name for name, kernels in TRITON.items() if kernels & launched.keys()}
    assert ("wgmma" in jaxpr) == any(backend == "mosaic" for _, backend in said)


@pytest.mark.exhaustive(keep=["deepseek-v3.2", "glm-4.7-flash", "qwen3.5*"])
@pytest.mark.parametrize("preset", presets.PRESETS)
def test_every_preset_is_described_on_hopper(preset):
    """An operation may run at only some sizes of step."""
    options = LoadOptions(max_context=2048)
    with simulate.launches(90):
        target = abstract_target(presets.preset(preset, 4), options)
        text = describe(preset, ModelPlan.make(target, None, options, here=False), {})
    for tokens in (1, 8192):
        assert any("attention" in name or "prefill" in name for name, _ in described(text, tokens))
