import jax
import pytest

from moejax_models import presets, sizes
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.layers import rope
from moejax_models.weights.precision import Precision
from moejax_models.weights.specs import size_in_bytes


@pytest.mark.parametrize(
    ("name", "billions", "active"),  # As their makers state them.
    [("granite-1b-a400m", 1.3, 0.4), ("qwen3-30b-a3b", 30.5, 3.3), ("qwen3-235b-a22b", 235, 22)],
)
def test_parameter_counts(name, billions, active):
    model = Decoder(presets.preset(name), Precision(quantize="fp8-block").abstract, KernelOptions())
    assert sizes.parameters(model) / 1e9 == pytest.approx(billions, abs=0.1)
    assert sizes.active_parameters(model) / 1e9 == pytest.approx(active, rel=0.08)


def test_minimax_m3s_parameters_and_cache():
    model = Decoder(
        presets.preset("minimax-m3"), Precision(quantize="mxfp8").abstract, KernelOptions()
    )
    assert sizes.parameters(model) / 1e9 == pytest.approx(426.2, abs=0.05)
    assert size_in_bytes(jax.eval_shape(lambda: model.empty_cache(1))) / 128 == 122_880 + 14_592


def test_the_bytes_that_one_token_reads():
    model = Decoder(presets.preset("qwen3-30b-a3b", 1), Precision().abstract, KernelOptions())
    head, attention, norms = 151936 * 2048, (2 * 4096 + 2 * 512) * 2048, 3 * 2048 + 2 * 128
    moe = 128 * 2048 + 8 * 3 * 768 * 2048
    assert (
        sizes.weight_bytes_read(model, 1) == 2 * (head + attention + norms + moe) + 8
    )  # Cache scales.


@pytest.mark.parametrize(
    ("name", "billions", "digits"),  # As published, to as many digits.
    [
        ("mistral-large-3", 673.4, 1),
        ("deepseek-v2-lite", 15.7, 1),
        ("deepseek-v2", 236, 0),
        ("deepseek-v3", 671, 0),
        ("deepseek-v3.2", 672, 0),
        ("glm-5", 744, 0),
        ("kimi-k2", 1026, 0),
        ("gpt-oss-20b", 20.91, 2),
        ("gpt-oss-120b", 116.83, 2),
        ("mixtral-8x7b", 46.7, 1),
        ("olmoe-1b-7b", 6.9, 1),
        ("qwen1.5-moe-a2.7b", 14.3, 1),
        ("glm-4.7-flash", 30, 0),
        ("minimax-m2", 229, 0),
        ("mistral-small-4", 119, 0),
        ("llama-3.1-8b", 8.03, 2),
        ("qwen3-8b", 8.2, 1),
        ("qwen3.5-35b-a3b", 35, 0),
        ("qwen3-next-80b-a3b", 80, 0),
    ],
)
def test_more_parameter_counts(name, billions, digits):
    model = Decoder(presets.preset(name), Precision(quantize="nvfp4").abstract, KernelOptions())
    assert round(sizes.parameters(model) / 1e9, digits) == billions


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("mistral-large-3", 0.072169),
        ("deepseek-v3", 0.135234),
        ("deepseek-v2", 0.114721),
        ("kimi-k2", 0.130861),
    ],
)
def test_softmax_scales(name, scale):
    assert presets.preset(name).layers[0].attention.scale == pytest.approx(scale, abs=1e-6)


def test_gpt_osss_yarn_is_not_truncated():
    attention = presets.preset("gpt-oss-20b").layers[0].attention
    assert rope.frequencies(attention.rope)[17] == pytest.approx(1.2932e-4, rel=1e-4)
    assert attention.rope.yarn.magnitude == pytest.approx(1.346574)


def test_a_latent_cache_holds_576_values_a_token():
    model = Decoder(presets.preset("deepseek-v3", 1), Precision().abstract, KernelOptions())
    assert size_in_bytes(jax.eval_shape(lambda: model.empty_cache(1))) == 128 * 576 * 2
