"""`linear` and `experts` in the formats other than bfloat16 and block FP8."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import QuantizedArray, Swiglu, experts, linear, quantize, testing
from moejax_kernels.errors import BackendError
from moejax_kernels.ops.linear import linears, reference
from moejax_kernels.quantization.minifloats import FP8
from tests.support import arrays, simulate
from tests.support.expert_layer import check, choices

GPU_BACKENDS = ("triton",)
PACKED = ("mxfp8", "mxfp4", "nvfp4")


def check_linear(x, weight, activations, backend):
    got = linear(x, weight, activations=activations, backend=backend)
    want = reference.linear(x, weight, activations == "fp8")
    assert testing.error(got, want) < arrays.FORMATS["fp8-block", activations]


@pytest.mark.parametrize("activations", ["fp8", "unquantized"])
@pytest.mark.parametrize("format", arrays.OTHER_FORMATS)
@pytest.mark.parametrize(("tokens", "n", "k"), [(2, 21, 320), (17, 136, 256)])
def test_linear(rng, backend, format, activations, tokens, n, k):
    x, weight = testing.tokens(rng, tokens, k, format), testing.weight(rng, (n, k), format)
    check_linear(x, weight, activations, backend)


@pytest.mark.parametrize("activations", ["fp8", "unquantized"])
@pytest.mark.parametrize("format", arrays.OTHER_FORMATS)
@pytest.mark.parametrize("tokens", [1, 7])
def test_experts(rng, backend, format, activations, tokens):
    """With biases, an empty choice, a clamp, and a last step that is partial."""
    ids = choices(rng, tokens, 4, 3)
    ids[0, 1] = -1
    options = {"swiglu": Swiglu(alpha=1.702, limit=2.0, offset=1.0)}
    sizes = {"count": 4, "hidden": 192, "width": 64 if tokens == 1 else 192}
    check(rng, backend, ids, format, activations, True, options=options, **sizes)


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-block", "nvfp4"])
def test_each_matrix_of_each_expert_has_its_own_input_scale(rng, backend, format):
    def fix(matrices):
        return [arrays.with_input_scale(rng, matrix) for matrix in matrices]

    check(rng, backend, choices(rng, 6, 5, 2), format, change=fix)
    weight = arrays.with_input_scale(rng, testing.weight(rng, (70, 256), format))
    check_linear(testing.tokens(rng, 1, 256, format), weight, "fp8", backend)


@pytest.mark.parametrize("format", ["fp8-tensor", *PACKED])
@pytest.mark.parametrize("tokens", [1, 3])
def test_inputs_are_rounded_by_the_formats_own_rule(rng, backend, format, tokens):
    """The weight is the identity, so the result is the rounded input, outliers and all."""
    x = testing.normal(rng, (tokens, 256), "float32") * 2 ** rng.uniform(-3, 3, (tokens, 256))
    x[:, 5], x[:, 200] = 7 * 2.0**18, 7 * 2.0**12  # Each flushes the values that share its scale.
    x = jnp.asarray(x, jnp.bfloat16)
    weight = quantize(6 * jnp.eye(256), format)
    got = linear(x, weight, activations="fp8", backend=backend)
    np.testing.assert_allclose(got.astype(jnp.float32), reference.linear(x, weight, True), 2**-8)


@pytest.mark.parametrize("format", PACKED)
@pytest.mark.parametrize("tokens", [1, 64])
def test_every_code_is_widened_exactly(rng, backend, format, tokens):
    """One-hot inputs read the weights out, subnormals too, under the most unequal scales."""
    codes = rng.integers(256, size=(256, 64 if format == "mxfp8" else 32), dtype=np.uint8)
    codes[:, 0] = np.arange(256)
    if format == "mxfp8":
        codes = np.where(codes % 128 == 127, 0, codes).astype(np.uint8).view(FP8)  # Not NaN.
    scales, outer = rng.integers(127 - 80, 127 + 34, (256, 2), dtype=np.uint8), None
    if format == "nvfp4":
        scales, outer = rng.integers(127, size=(256, 4), dtype=np.uint8).view(FP8), jnp.ones((1, 1))
    weight = QuantizedArray(jnp.asarray(codes), jnp.asarray(scales), format, global_scale=outer)
    x = jnp.eye(tokens, 64, dtype=jnp.bfloat16)
    got = linear(x, weight, activations="unquantized", backend=backend)
    np.testing.assert_array_equal(got.astype(jnp.float32), reference.matrix(weight).T[:tokens])


@pytest.mark.parametrize(("tokens", "dtype"), [(1, "bfloat16"), (64, "bfloat16"), (64, "float32")])
def test_every_int4_code_gives_the_nearest_bfloat16(rng, backend, tokens, dtype):
    """One-hot inputs read the weights out, under scales of either sign and very unequal sizes."""
    codes = rng.integers(256, size=(256, 32), dtype=np.uint8)
    codes[:, 0] = np.arange(256)
    scales = rng.choice([-1, 1], (256, 2)) * 2 ** rng.uniform(-80, 26, (256, 2))
    scales = jnp.asarray(scales.astype(jnp.bfloat16), dtype)
    weight = QuantizedArray(jnp.asarray(codes), scales, "int4")
    got = linear(jnp.eye(tokens, 64, dtype=jnp.bfloat16), weight, backend=backend)
    np.testing.assert_array_equal(got, reference.matrix(weight).T[:tokens].astype(jnp.bfloat16))


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    ("group", "dtype", "activations"),
    [(32, "float32", "unquantized"), (64, "bfloat16", "fp8"), (128, "bfloat16", "unquantized")],
)
def test_int4_in_other_groups_and_with_float32_scales(
    rng, backend, group, dtype, activations, tokens
):
    """A row has an odd number of the larger groups, and its last group of 128 is partial."""

    def regroup(matrices):
        return [testing.int4_weight(rng, matrix.shape, group, dtype) for matrix in matrices]

    sizes = {"count": 3, "hidden": 320, "width": 64}
    check(rng, backend, choices(rng, tokens, 3, 2), "int4", activations, change=regroup, **sizes)
    weight = testing.int4_weight(rng, (21, 320), group, dtype)
    check_linear(testing.tokens(rng, tokens, 320, "int4"), weight, activations, backend)


@pytest.mark.parametrize(("tokens", "group"), [(1, 128), (17, 32)])
def test_int4_weights_share_a_launch_if_their_scales_are_alike(rng, backend, tokens, group):
    kinds = [(128, "bfloat16"), (128, "bfloat16"), (128, "float32"), (72, "float32")]
    weights = [testing.int4_weight(rng, (n, 128), group, dtype) for n, dtype in kinds]
    x = testing.tokens(rng, tokens, 128, "int4")
    got = linears(x, weights, [None] * 4, activations="auto", backend=backend, tuning=None)
    assert [part.start for part in got] == [0, 128 * (backend == "triton")] * 2
    for part, weight in zip(got, weights, strict=True):
        assert testing.error(part.take(), reference.linear(x, weight, False)) < 4e-3


@pytest.mark.parametrize("tokens", [1, 3])
def test_an_absurd_int4_scale_is_right_or_not_finite(backend, tokens):
    scales = jnp.array([[2.0**27] * 2, [np.nan] * 2], jnp.bfloat16)
    weight = QuantizedArray(jnp.full((2, 32), 0x99, jnp.uint8), scales, "int4")
    large, nan = linear(jnp.ones((tokens, 64), jnp.bfloat16), weight, backend=backend)[0].tolist()
    assert large == 2.0**33 or not np.isfinite(large)
    assert not np.isfinite(nan)


@pytest.mark.parametrize("tokens", [1, 3])
def test_an_absurd_scale_is_right_or_not_finite(backend, tokens):
    scales = jnp.array([[127 + 34] * 2, [255] * 2], jnp.uint8)
    weight = QuantizedArray(jnp.full((2, 32), 0x22, jnp.uint8), scales, "mxfp4")
    large, nan = linear(jnp.ones((tokens, 64), jnp.bfloat16), weight, backend=backend)[0].tolist()
    assert large == 2.0**40 or not np.isfinite(large)
    assert not np.isfinite(nan)


@pytest.mark.parametrize("activations", ["fp8", "unquantized"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_nothing_past_the_end_of_a_packed_row_is_read(backend, activations, tokens):
    values = jnp.full((2, 1440), 0x22, jnp.uint8).at[1].set(0xFF)
    weight = QuantizedArray(values, jnp.full((2, 90), 127, jnp.uint8).at[1].set(0xFF), "mxfp4")
    x = jnp.ones((tokens, 2880), jnp.bfloat16).at[1:].set(jnp.nan)
    assert linear(x, weight, activations=activations, backend=backend)[0, 0] == 2880


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_cast_to_fp8_and_back_is_not_optimized_away(backend, tokens):
    weight, x = quantize(jnp.eye(64), "mxfp8"), jnp.full((tokens, 64), 300, jnp.bfloat16)
    assert (linear(x, weight, backend=backend) == 288).all()


@pytest.mark.parametrize("format", ["mxfp4", "fp8-channel"])
def test_every_token_on_one_expert(rng, backend, format):
    check(rng, backend, np.full((70, 1), 3, np.int32), format, hidden=128, width=64)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["fp8", "unquantized"])
@pytest.mark.parametrize("format", arrays.OTHER_FORMATS)
@pytest.mark.parametrize("tokens", [1, 64, 1500])
def test_real_sizes_and_repeatability(rng, format, activations, tokens):
    ids, sizes = choices(rng, tokens, 4, 2), {"hidden": 2880, "width": 2880}
    args, got = check(rng, "triton", ids, format, activations, count=4, **sizes)
    again = experts(*args, activations=activations, backend="triton")
    np.testing.assert_array_equal(again, got)


def test_what_the_kernels_cannot_read_is_named(rng):
    x, mxfp4 = testing.tokens(rng, 3, 96, "bfloat16"), testing.weight(rng, (8, 96), "mxfp4")
    tensor = testing.weight(rng, (8, 96), "fp8-tensor")
    with simulate.interpreted():
        for weight, name, obstacle in [
            (mxfp4, "triton", "96 inputs are not a multiple of 64"),
            (testing.int4_weight(rng, (8, 96), 16), "triton", r"\(1, 16\), not \(1, 32\) or"),
            (dataclasses.replace(tensor, power_of_two=True), "triton", "power of two"),
            (testing.weight(rng, (8, 96), "mxfp8"), "mosaic", "does not read mxfp8"),
        ]:
            with pytest.raises(BackendError, match=obstacle):
                linear(x, weight, backend=name)


@pytest.mark.parametrize("tokens", [1, 17])
def test_a_nan_among_mxfp8_values_shows_in_its_own_output(rng, backend, tokens):
    weight = testing.weight(rng, (32, 256), "mxfp8")
    values = np.array(weight.values).view(np.uint8)
    values[[3, 4, 5, 6], [0, 65, 130, 255]] = [0x7F, 0xFF, 0x7F, 0xFF]
    values[7, :4] = [0x7E, 0xFE, 0x7E, 0xFE]  # The largest numbers, which are one bit away.
    weight = dataclasses.replace(weight, values=jnp.asarray(values.view(FP8)))
    got = linear(testing.tokens(rng, tokens, 256, "mxfp8"), weight, backend=backend)
    assert [np.flatnonzero(~np.isfinite(row)).tolist() for row in got] == [[3, 4, 5, 6]] * tokens


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", *PACKED])
def test_quantizing_hides_no_weight_that_is_not_finite(rng, backend, format, bad):
    weight = quantize(jnp.ones((32, 256)).at[3, 40].set(bad), format)
    got = linear(testing.tokens(rng, 1, 256, format), weight, backend=backend)
    assert not np.isfinite(np.float32(got[0, 3]))
