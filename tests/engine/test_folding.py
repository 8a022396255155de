"""MXFP8 is folded by default, where that moves no matrix by more than 1e-5."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import moejax
from moejax.bench.workloads import numerics_for
from moejax.cli import app
from moejax.loading.options import LoadOptions
from moejax.tuner import cases
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels import QuantizedArray, testing
from moejax_kernels.gemm import Numerics
from moejax_kernels.ops.linear.reference import matrix
from moejax_kernels.quantization.folding import folding_errors, worst_error
from moejax_kernels.quantization.minifloats import FP8
from moejax_models.weights.specs import named_weights
from tests.support import small, tiny
from tests.support.errors import refused

M3 = tiny.FIXTURES / "m3-mxfp8"
OPTIONS = {"dtype": "float32", "cache_bytes": 2**22}
EXPERTS = {f"layers.1.moe.experts.{name}" for name in ("gate", "up", "down")}


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0
    return result


def names_in(lm, format):
    weights = named_weights(lm.model)
    return {name for name, weight in weights.items() if getattr(weight, "format", "") == format}


def numbers(weight):
    """A weight's matrices in float32, by the NumPy reference."""
    if len(weight.shape) == 2:
        return matrix(weight)
    weight = jax.tree.map(np.asarray, weight)
    each = (jax.tree.map(lambda a, n=n: a[n], weight) for n in range(weight.shape[0]))
    return np.stack(list(map(matrix, each)))


def with_outlier(values, scales, octaves):
    """Makes a matrix [N, K] all 1, but for one value of 256 * 2 ** octaves among 31 zeros.

    From 10 octaves on, every 1 in the outlier's block is folded to at most 2 ** -10, and is lost.
    """
    values[...], scales[...] = 1, 127
    values[0, :32], values[0, 0], scales[0, 0] = 0, 256, 127 + octaves


def spoiled(tmp_path, change, module="layers.1.block_sparse_moe.experts.3.w2"):
    def spoil(tensors):
        name = next(name for name in tensors if name.endswith(f"{module}.weight"))
        change(tensors[name], tensors[f"{name}_scale_inv"])

    folder = tiny.copy("m3-mxfp8", tmp_path)
    tiny.edit_tensors(folder / "model.safetensors", spoil)
    return folder


@pytest.mark.parametrize("shift", [-100, 0, 100])
@pytest.mark.parametrize(("octaves", "lost"), [(9, 0), (10, 128 * 128 - 32), (15, 128 * 128 - 32)])
def test_the_error_is_that_of_the_worst_matrix_at_any_magnitude(octaves, lost, shift):
    values, scales = np.ones((3, 200, 320), FP8), np.full((3, 200, 10), 127, np.uint8)
    with_outlier(values[1], scales[1], octaves)
    values[2] = 0
    weight = QuantizedArray(jnp.asarray(values), jnp.uint8(scales.astype(int) + shift), "mxfp8")
    want = np.sqrt(lost / (4.0 ** (8 + octaves) + 200 * 320 - 32))
    assert float(worst_error(*folding_errors(weight))) == pytest.approx(want, rel=1e-5)


def test_the_default_folds_every_matrix_and_says_so(capsys):
    lm, exact = moejax.load(M3, **OPTIONS), tiny.load("m3-mxfp8", fold_scales=False)
    assert "MXFP8" not in capsys.readouterr().err
    assert names_in(lm, "fp8-block") == names_in(exact, "mxfp8") > EXPERTS
    got, want = named_weights(lm.model), named_weights(exact.model)
    for name in names_in(exact, "mxfp8"):
        assert got[name].power_of_two
        assert testing.error(numbers(got[name]), numbers(want[name])) <= 1e-5
    assert not lm.loaded.is_edited
    for text in (lm.describe(), command("info", M3).stdout):
        assert "rounded to FP8 for the folded mxfp8 matrices" in text
        assert "experts 5x32x64 fp8-block" in text
    assert "folded" not in exact.describe() + command("info", M3, "--no-fold-scales").stdout


def test_matrices_whose_inputs_are_not_rounded_stay_exact():
    assert not names_in(tiny.load("m3-mxfp8", activations="unquantized"), "fp8-block")


@pytest.mark.parametrize(("octaves", "stays"), [(14, True), (15, False)])
def test_one_expert_past_the_bound_keeps_its_layer_exact(tmp_path, capsys, octaves, stays):
    # Folding loses 64 * 32 - 32 ones, which is 1.07e-5 of 2 ** 22 and 0.54e-5 of 2 ** 23.
    folder = spoiled(tmp_path, lambda values, scales: with_outlier(values, scales, octaves))
    lm = moejax.load(folder, **OPTIONS)
    said = capsys.readouterr().err
    assert names_in(lm, "mxfp8") == (EXPERTS if stays else set())
    assert said.count("stay in exact MXFP8") == said.count("layers.1.moe.experts (") == stays
    assert ("experts 5x32x64 mxfp8" in lm.describe()) == stays
    ones = (numbers(named_weights(lm.model)["layers.1.moe.experts.down"])[3] == 1).sum()
    assert ones == (64 * 32 - 32) * stays


def test_a_partly_folded_model_runs_and_exports_as_mxfp8(tmp_path):
    folder = spoiled(tmp_path, lambda values, scales: with_outlier(values, scales, 10))
    lm = moejax.load(folder, **OPTIONS)
    assert "folded mxfp8 and mxfp8" in lm.describe()
    lm.save(tmp_path / "export", format="huggingface")
    again = moejax.load(tmp_path / "export", **OPTIONS)
    assert names_in(again, "mxfp8") == EXPERTS
    np.testing.assert_array_equal(again.logits([5, 6, 7]), lm.logits([5, 6, 7]))
    assert not names_in(moejax.load(folder, fold_scales=True, **OPTIONS), "mxfp8")


def test_a_nan_keeps_its_matrix_exact_and_is_reported(tmp_path):
    def spoil(values, _):
        values[1, 2] = np.nan

    lm = moejax.load(spoiled(tmp_path, spoil, "layers.0.self_attn.q_proj"), **OPTIONS)
    assert names_in(lm, "mxfp8") == {"layers.0.attention.q"}
    with pytest.raises(moejax.MoejaxError, match=r"finite|NaN"):
        lm.generate([[5, 6, 7]], max_new_tokens=1)


@pytest.mark.parametrize("format", ["orbax", "huggingface"])
def test_a_save_is_mxfp8_with_the_numbers_that_ran(tmp_path, format):
    lm = tiny.load("m3", quantize="mxfp8")
    lm.save(tmp_path, format=format)
    assert open_checkpoint(tmp_path, None).formats == {"mxfp8"}
    again = moejax.load(tmp_path, fold_scales=False, **OPTIONS)
    assert names_in(again, "mxfp8") == names_in(lm, "fp8-block") > EXPERTS
    got, want = named_weights(again.model), named_weights(lm.model)
    for name in names_in(again, "mxfp8"):
        np.testing.assert_array_equal(numbers(got[name]), numbers(want[name]))


def test_scales_that_were_edited_are_saved_without_rounding(tmp_path):
    lm = moejax.load(M3, **OPTIONS)
    q = lm.model.layers[0].attention.q.weight
    q.set_value(dataclasses.replace(q.get_value(), scales=q.get_value().scales * 1.5))
    lm.save(tmp_path)
    got = named_weights(moejax.load(tmp_path, **OPTIONS).model)["layers.0.attention.q"]
    np.testing.assert_array_equal(numbers(got), numbers(q.get_value()))


def test_folding_that_changed_a_value_never_replaces_its_source(tmp_path):
    folder = spoiled(tmp_path, lambda values, scales: with_outlier(values, scales, 15))
    command("convert", folder, tmp_path / "exact")
    lm = moejax.load(tmp_path / "exact", cache_bytes=2**22)
    with refused("would replace its exact MXFP8"):
        lm.save(tmp_path / "exact", overwrite=True)
    lm.save(tmp_path / "folded")  # Folding this again changes nothing.
    moejax.load(tmp_path / "folded", cache_bytes=2**22).save(tmp_path / "folded", overwrite=True)


def test_convert_keeps_the_tensors(tmp_path):
    command("convert", M3, tmp_path / "orbax")
    command("convert", tmp_path / "orbax", tmp_path / "export", "--format", "huggingface")
    got = tiny.read_tensors(next((tmp_path / "export").glob("*.safetensors")))
    want = tiny.read_tensors(M3 / "model.safetensors")
    quantized = [name for name, tensor in want.items() if tensor.dtype.itemsize == 1]
    assert quantized
    for name in quantized:
        assert got[name].tobytes() == want[name].tobytes(), name


def test_pruning_and_merging_keep_the_rest_folded(tmp_path):
    lm = moejax.load(M3, **OPTIONS)
    lm.prune([0])
    lm.add_lora("attention.o", rank=2)
    lm.merge_lora()
    assert "float32 and folded mxfp8" in lm.describe()
    lm.save(tmp_path)
    assert open_checkpoint(tmp_path, None).formats == {"mxfp8"}


def test_a_run_that_was_begun_exact_is_resumed_exact(tmp_path, monkeypatch):
    def load(model, options):
        asked.append(options.fold_scales)
        return tiny.load().loaded

    asked, out = [], tmp_path / "out.jsonl"
    monkeypatch.setattr("moejax.runs.run.load_checkpoint", load)
    (tmp_path / "in.jsonl").write_text('{"token_ids": [1]}\n{"token_ids": [2]}\n')
    args = "generate", M3, "--input", tmp_path / "in.jsonl", "--output", out, "--max-new-tokens", 1
    command(*args, "--no-fold-scales")
    out.write_text(out.read_text().splitlines(True)[0])
    with refused("--fold-scales false, not true"):
        command(*args, "--fold-scales")
    assert "begun in exact MXFP8" in command(*args).stderr
    assert asked == [False, False]
    assert json.loads((tmp_path / "out.jsonl.run.json").read_text())["fold_scales"] is False


@pytest.mark.parametrize(
    ("fold", "want"), [(None, Numerics("fp8-block", "power")), (False, Numerics("mxfp8", "mx"))]
)
def test_the_benchmarks_and_the_tuner_take_what_runs(fold, want):
    options = LoadOptions(quantize="mxfp8", fold_scales=fold, layers=1)
    assert numerics_for("mxfp8", options) == want
    for choices in (
        cases._shape_choices("qwen3-30b", options, [16]),
        cases._model_choices("qwen3-30b-a3b", options, [16]),
    ):
        assert {choice.problem.numerics for choice in choices if choice.problem} == {want}


@small.eight_devices
def test_a_mesh_keeps_its_shards_and_folds_those_with_whole_blocks(capsys):
    config = small.config("minimax-m3", width=320)  # The experts' shards are 192 wide.
    lm, exact = (small.make(config, 2, 2, quantize="mxfp8", fold_scales=f) for f in (None, False))
    assert capsys.readouterr().err.count("the mesh cuts blocks") == 1
    assert lm.loaded.plan.target.shardings == exact.loaded.plan.target.shardings
    assert names_in(lm, "mxfp8") > EXPERTS
    assert "layers.1.attention.q" in names_in(lm, "fp8-block")


@small.eight_devices
def test_a_mesh_checks_and_folds_as_one_device_does(tmp_path):
    config = small.config("minimax-m3", width=500)  # The last of the shards of 128 is padded.
    source = small.make(config, quantize="mxfp8", fold_scales=False)
    dense, sparse = source.model.layers
    # Both lose values in their last shard. The MLP's first rows are so large that it passes.
    for variable, at, gain in ((dense.mlp.up.weight, ..., 40), (sparse.moe.experts.up, -1, 0)):
        weight = variable.get_value()
        values, scales = np.array(weight.values), np.array(weight.scales)
        with_outlier(values[at][384:], scales[at][384:], 10)
        scales[at][:128] += gain
        variable.set_value(dataclasses.replace(weight, values=values, scales=scales))
    source.save(tmp_path / "source")
    whole = moejax.load(tmp_path / "source", **OPTIONS)
    split = moejax.load(
        tmp_path / "source", parallel=moejax.Parallel(tensor=2, expert=2), **OPTIONS
    )
    assert names_in(whole, "mxfp8") == EXPERTS
    assert {
        name for name in names_in(split, "mxfp8") if ".experts." in name or ".mlp." in name
    } == EXPERTS
    split.save(tmp_path / "split")
    got, want = (
        named_weights(moejax.load(tmp_path / "split", **OPTIONS).model),
        named_weights(whole.model),
    )
    for name in names_in(whole, "fp8-block"):
        np.testing.assert_array_equal(numbers(got[name]), numbers(want[name]), name)
