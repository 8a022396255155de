import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import QuantizedArray, dequantize, quantize
from moejax_kernels.dense import reference
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantized import FP8, round_activations, to_fp8
from tests.support import arrays


def test_the_cast_saturates():
    assert to_fp8(jnp.array([500.0, -1e9])).astype(jnp.float32).tolist() == [448, -448]


def test_a_zero_block_gives_zeros():
    assert not dequantize(quantize(jnp.zeros((128, 128)))).any()
    assert not round_activations(jnp.zeros((2, 128))).any()


def test_rounding_survives_compilation():
    x = jnp.zeros((1, 128)).at[0, :2].set(jnp.array([300, 448]))
    for rounded in (jax.jit(round_activations)(x), jax.jit(lambda w: dequantize(quantize(w)))(x)):
        assert rounded[0, 0] == pytest.approx(288)


def test_a_partial_last_block_has_its_own_scale():
    weight = QuantizedArray(jnp.ones((576, 128), FP8), jnp.arange(1.0, 6.0)[:, None])
    assert dequantize(weight)[(120, 128, 575), 0].tolist() == [1, 2, 5]


def test_each_block_is_scaled_by_its_maximum(rng):
    weight = np.asarray(arrays.weight(rng, (2, 200, 300), "float32"))
    got = quantize(weight)
    assert got.scales.shape == (2, 2, 3)
    for e, i, j in np.ndindex(2, 2, 3):
        at = (e, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))
        scale = np.abs(weight[at]).max() / 448
        assert got.scales[e, i, j] == pytest.approx(scale)
        assert arrays.error(got.values[at], (weight[at] / scale).astype(FP8)) < 1e-3


def test_activations_are_scaled_per_row_and_group(rng):
    x = arrays.tokens(rng, 5, 300, "float32")
    assert arrays.error(round_activations(x), reference.through_fp8(np.asarray(x))) < 1e-6


@pytest.mark.parametrize(
    ("value", "byte", "back"),
    [(500, 128, 512), (448, 127, 448), (449, 128, 448), (1, 119, 1), (0, 1, 0)],
)
def test_mxfp8_scales_round_up_before_they_are_used(value, byte, back):
    weight = quantize(jnp.full((1, 128), value, jnp.float32), "mxfp8")
    assert weight.scales.tolist() == [[byte] * 4]
    assert (dequantize(weight) == back).all()


def test_mxfp8_activations(rng):
    x = arrays.tokens(rng, 5, 300, "float32")
    np.testing.assert_array_equal(
        round_activations(x, "mxfp8"), reference.through_fp8(np.asarray(x), "mxfp8")
    )


def test_an_unknown_format_is_refused():
    with pytest.raises(ArgumentError, match=r"fp8-block.*'int3'"):
        quantize(jnp.ones((4, 4)), "int3")
