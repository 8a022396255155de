import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from moejax_kernels import QuantizedArray, dequantize, linear, quantize, testing
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.linear import reference
from moejax_kernels.quantization.folding import fold_scales
from moejax_kernels.quantization.formats import abstract_quantized
from moejax_kernels.quantization.minifloats import FP8, to_fp8
from moejax_kernels.quantization.rounding import QUANTIZE_FORMATS, round_activations

BLOCK = abstract_quantized((128, 128), "fp8-block")


def test_the_cast_saturates():
    assert to_fp8(jnp.array([500.0, -1e9])).astype(jnp.float32).tolist() == [448, -448]


def test_a_zero_block_gives_zeros():
    for format in QUANTIZE_FORMATS:
        assert not dequantize(quantize(jnp.zeros((128, 128)), format)).any()
    assert not round_activations(jnp.zeros((2, 128)), BLOCK).any()


def test_rounding_survives_compilation():
    x = jnp.zeros((1, 128)).at[0, :2].set(jnp.array([300, 448]))
    for rounded in (
        jax.jit(round_activations)(x, jax.tree.map(jnp.ones_like, BLOCK)),
        jax.jit(lambda w: dequantize(quantize(w)))(x),
    ):
        assert rounded[0, 0] == pytest.approx(288)


def test_a_partial_last_block_has_its_own_scale():
    weight = QuantizedArray(jnp.ones((576, 128), FP8), jnp.arange(1.0, 6.0)[:, None])
    assert dequantize(weight)[(120, 128, 575), 0].tolist() == [1, 2, 5]


def test_each_block_is_scaled_by_its_maximum(rng):
    weight = np.asarray(testing.weight(rng, (2, 200, 300), "float32"))
    got = quantize(weight)
    assert got.scales.shape == (2, 2, 3)
    for e, i, j in np.ndindex(2, 2, 3):
        at = (e, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))
        scale = np.abs(weight[at]).max() / 448
        assert got.scales[e, i, j] == pytest.approx(scale)
        assert testing.error(got.values[at], (weight[at] / scale).astype(FP8)) < 1e-3


@pytest.mark.parametrize(
    ("value", "byte", "back"),
    [(500, 128, 512), (448, 127, 448), (449, 128, 448), (1, 119, 1), (0, 1, 0)],
)
def test_mxfp8_scales_round_up_before_they_are_used(value, byte, back):
    weight = quantize(jnp.full((1, 128), value, jnp.float32), "mxfp8")
    assert weight.scales.tolist() == [[byte] * 4]
    assert (dequantize(weight) == back).all()


def test_one_scale_a_matrix(rng):
    weight = np.asarray(testing.weight(rng, (2, 200, 300), "float32"))
    scales = np.abs(weight).max((1, 2), keepdims=True) / 448
    got = quantize(weight, "fp8-tensor")
    np.testing.assert_allclose(got.scales, scales, rtol=1e-6)
    assert testing.error(got.values, (weight / scales).astype(FP8)) < 1e-3


def test_fp4_ties_go_to_the_even_code_and_the_low_nibble_is_first():
    ties = jnp.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6]])
    weight = quantize(ties, "mxfp4")
    assert dequantize(weight).tolist() == [[0, 1, 1, 2, 2, 4, 4, -6]]
    assert (weight.values.tolist(), weight.scales.tolist()) == ([[0x20, 0x42, 0x64, 0xF6]], [[127]])


def through_fp4(x):
    return np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)


def test_mxfp4(rng):
    blocks = np.asarray(testing.weight(rng, (2, 9, 160), "float32")).reshape(2, 9, 5, 32)
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(3, keepdims=True) / 6))
    got = dequantize(quantize(blocks.reshape(2, 9, 160), "mxfp4"))
    np.testing.assert_array_equal(got.reshape(blocks.shape), through_fp4(blocks / scales) * scales)


def test_nvfp4_rounds_its_scales_before_it_uses_them(rng):
    blocks = np.array(testing.weight(rng, (2, 9, 160), "float32")).reshape(2, 9, 10, 16)
    blocks[0, 0, 0] *= 1e-9  # Its scale would round to zero.
    whole = np.abs(blocks).max((1, 2, 3), keepdims=True) / (6 * 448)
    scales = np.clip(np.abs(blocks).max(3, keepdims=True) / (6 * whole), 2**-9, 448).astype(FP8)
    scales = scales.astype(np.float32) * whole
    got = dequantize(quantize(blocks.reshape(2, 9, 160), "nvfp4"))
    assert testing.error(got.reshape(blocks.shape), through_fp4(blocks / scales) * scales) < 1e-6


def test_int4_is_offset_by_eight():
    weight = QuantizedArray(jnp.array([[0xF0, 0x89]], jnp.uint8), jnp.full((1, 1), 0.5), "int4")
    assert dequantize(weight).tolist() == [[-4, 3.5, 0.5, 0]]


@pytest.mark.parametrize(
    ("format", "changes", "group", "scale"),
    [
        ("fp8-block", {}, 128, lambda amax: amax / 448),
        ("fp8-block", {"block": (16, 64)}, 64, lambda amax: amax / 448),
        ("fp8-block", {"power_of_two": True}, 128, lambda amax: 2 ** np.ceil(np.log2(amax / 448))),
        ("fp8-tensor", {}, 320, lambda amax: amax / 448),
        ("fp8-tensor", {"input_scale": np.full((1, 1), 0.003, "f")}, 320, lambda amax: 0.003),
        ("fp8-channel", {}, 320, lambda amax: amax / 448),
        ("mxfp8", {}, 32, lambda amax: 2 ** np.ceil(np.log2(amax / 448))),
        ("mxfp4", {}, 32, lambda amax: 2 ** np.ceil(np.log2(amax / 448))),
        ("nvfp4", {}, 128, lambda amax: amax / 448),
    ],
)
def test_each_rule_for_activations(rng, format, changes, group, scale):
    x = np.asarray(testing.tokens(rng, 5, 320, "float32"))
    want = []
    for part in np.split(x, range(group, 320, group), 1):
        step = np.float32(scale(np.abs(part).max(1, keepdims=True)))
        want.append(np.clip(part / step, -448, 448).astype(FP8).astype(np.float32) * step)
    weight = dataclasses.replace(abstract_quantized((8, 320), format), **changes)
    for rule in (round_activations, reference.through_fp8):
        assert testing.error(rule(x, weight), np.concatenate(want, 1)) < 1e-6


@pytest.mark.parametrize(
    ("format", "weight_only", "rounds"),
    [("fp8-tensor", False, True), ("fp8-tensor", True, False), ("mxfp4", False, False)],
)
def test_auto_rounds_for_8_bit_formats_that_declare_it(rng, format, weight_only, rounds):
    x, weight = testing.tokens(rng, 3, 64, "float32"), testing.weight(rng, (8, 64), format)
    weight = dataclasses.replace(weight, weight_only=weight_only)
    for activations, fp8 in {"auto": rounds, "fp8": True, "unquantized": False}.items():
        got = linear(x, weight, activations=activations)
        assert testing.error(got, reference.linear(x, weight, fp8)) < 1e-5


def test_nothing_past_the_end_of_a_row_is_read():
    """2880 is no multiple of 128. The next row is all 0xFF, whose scale is NaN."""
    ones = quantize(jnp.ones((2, 2880)), "mxfp4")
    weight = jax.tree.map(lambda a: a.at[1].set(0xFF), ones)
    assert linear(jnp.ones((1, 2880)), weight)[0, 0] == 2880


def test_an_unknown_format_is_refused():
    with pytest.raises(ArgumentError, match=r"fp8-block.*'int3'"):
        quantize(jnp.ones((4, 4)), "int3")


def test_folding_changes_only_tiny_values(rng):
    sizes = 2 ** rng.uniform(-20, 0, (2, 200, 10)).astype(np.float32).repeat(32, 2)
    exact = quantize(jnp.asarray(rng.standard_normal(sizes.shape, np.float32) * sizes), "mxfp8")
    folded = fold_scales(exact)
    assert (folded.format, folded.scales.shape) == ("fp8-block", (2, 2, 3))
    want, got = (np.asarray(dequantize(weight))[1, :128, 256:] for weight in (exact, folded))
    largest, changed = np.abs(want).max(), got != want
    assert changed.any()
    assert np.abs(want[changed]).max() < 2**-13 * largest
    assert np.abs(got - want).max() < 2**-17 * largest
