import jax
import pytest

from moejax_models import presets, sizes
from moejax_models.decoder import outline
from moejax_models.step import KernelOptions
from moejax_models.weights import Precision, size_in_bytes


@pytest.mark.parametrize(
    ("name", "billions", "active"),  # As their makers state them.
    [("granite-1b-a400m", 1.3, 0.4), ("qwen3-30b-a3b", 30.5, 3.3), ("qwen3-235b-a22b", 235, 22)],
)
def test_parameter_counts(name, billions, active):
    model, _ = outline(presets.preset(name), Precision(quantize="fp8-block"), KernelOptions())
    assert sizes.parameters(model) / 1e9 == pytest.approx(billions, abs=0.1)
    assert sizes.active_parameters(model) / 1e9 == pytest.approx(active, rel=0.08)


def test_minimax_m3s_parameters_and_cache():
    model, _ = outline(presets.preset("minimax-m3"), Precision(quantize="mxfp8"), KernelOptions())
    assert sizes.parameters(model) / 1e9 == pytest.approx(426.2, abs=0.05)
    assert size_in_bytes(jax.eval_shape(lambda: model.empty_cache(1))) / 128 == 122_880 + 14_592


def test_the_bytes_that_one_token_reads():
    model, _ = outline(presets.preset("qwen3-30b-a3b", 1), Precision(), KernelOptions())
    head, attention, norms = 151936 * 2048, (2 * 4096 + 2 * 512) * 2048, 3 * 2048 + 2 * 128
    moe = 128 * 2048 + 8 * 3 * 768 * 2048
    assert sizes.weight_bytes_read(model, 1) == 2 * (head + attention + norms + moe)
