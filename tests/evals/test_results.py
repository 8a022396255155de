"""`moejax eval`, its files, and `moejax compare`."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import moejax
from moejax.cli import app
from moejax.evals import statistics
from tests.support import datasets, tiny
from tests.support.errors import refused

STORED = tiny.FIXTURES / "eval-v1"


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_eval_writes_what_was_run_and_each_item(data, tmp_path):
    out, flags = tmp_path / "a/b", ("--dtype", "float32", "--quantize", "mxfp8", "--limit", 2)
    args = ("eval", tiny.FIXTURES / "granite", "mmlu", "--data", data, "--output", out, *flags)
    assert "in folded mxfp8: 2 items" in command(
        *args, "--subjects", "anatomy", "--max-context", 256
    )
    results = json.loads((out / "results.json").read_text())
    assert (results["version"], results["task"], results["truncated"]) == (2, "mmlu", 0)
    ran = {"format": "folded mxfp8", "fold_scales": True, "activations": "fp8"}
    assert results["model"].items() >= ran.items()
    assert results["model"]["backends"]["attention"] == ["xla"]
    assert results["versions"]["jax"] == jax.__version__
    assert results["settings"]["subjects"] == ["anatomy"]
    assert results["dropped_block_share"] is None
    lines = list(map(json.loads, (out / "samples.jsonl").read_bytes().splitlines()))
    assert [line["id"] for line in lines] == ["anatomy/0", "anatomy/1"]
    assert lines[0].keys() >= {"prompt", "output", "acc"}


def test_what_cannot_work_is_said_before_the_model_loads(data, tmp_path):
    args = ("eval", "./nowhere", "gsm8k", "--data", data, "--output")
    with refused("results.json exists"):
        command(*args, STORED / "gsm8k-a")
    with refused("cannot write to .*: Not a directory"):
        command(*args, data / "gsm8k/test.jsonl/out")
    with refused("the train split has 9"):
        command(*args, tmp_path / "out", "--shots", 99)
    assert not (tmp_path / "out").exists()


def test_compare_pairs_the_items_and_lists_the_flipped(data, tmp_path, answering):
    a = moejax.evaluate(answering(["#### 1000", "#### 2000", "no", "no"]), "gsm8k", data)
    b = moejax.evaluate(answering(["#### 1000", "\x1b\ud800...", "3000"]), "gsm8k", data, 3, seed=1)
    a.save(tmp_path / "a")
    b.save(tmp_path / "b")
    assert moejax.Evaluation.load(tmp_path / "b") == b
    results = json.loads(command("compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert results == moejax.compare(a, b).results
    assert (results["items"], results["unpaired"], results["truncated"]) == (3, [1, 0], [0, 1])
    assert results["changed"] == {"seed": [1234, 1], "limit": [None, 3]}
    strict, flexible, _ = results["metrics"].values()
    assert (strict["a"], strict["b"]) == pytest.approx((2 / 3, 1 / 3))
    assert (flexible["lost"], flexible["gained"], flexible["difference"]) == ([1], [2], 0)
    text = command("compare", tmp_path / "a", tmp_path / "b/results.json")
    assert "flexible-extract, right in B alone (1): 2\n" in text

    datasets.write_jsonl(data / "gsm8k/test.jsonl", datasets.TEST[::-1])
    with refused("item 0 is not the same in both runs"):
        moejax.compare(a, moejax.evaluate(answering(["no"] * 4), "gsm8k", data))
    with refused("different tasks: gsm8k and perplexity"):
        moejax.compare(a, STORED / "perplexity-a")


def test_an_edited_model_is_marked_and_compare_says_so(tmp_path):
    (text := tmp_path / "a.txt").write_text("One, two.")
    lm = moejax.load(tiny.FIXTURES / "granite", dtype="float32", cache_bytes=2**22)
    before = moejax.evaluate(lm, "perplexity", text)
    lm.model.layers[0].moe.router.weight[...] *= -1
    after = moejax.evaluate(lm, "perplexity", text)
    assert [run.results["model"]["edited"] for run in (before, after)] == [False, True]
    assert ["was edited" in str(run) for run in (before, after)] == [False, True]
    assert "The model of B was edited" in str(moejax.compare(before, after))
    assert "The model of A and of B was edited" in str(moejax.compare(after, after))


@pytest.mark.parametrize("name", ["results.json", "samples.jsonl"])
def test_overwriting_replaces_only_an_evaluation(tmp_path, name):
    run = moejax.Evaluation.load(STORED / "gsm8k-a")
    (tmp_path / name).write_text('{"mine": 1}')
    with refused("not the result of an evaluation|belongs to no evaluation"):
        run.save(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']
    earlier = shutil.copytree(STORED / "gsm8k-b", tmp_path / "b")
    run.save(earlier, overwrite=True)
    assert moejax.Evaluation.load(earlier) == run


def runs(*columns):
    return (
        [{"id": i, "acc": int(x), "truncated": False} for i, x in enumerate(c)] for c in columns
    )


def test_the_paired_test_of_accuracies():
    result = statistics.paired("acc", *runs([1] * 9 + [0] * 89, [0] * 9 + [1] + [0] * 88))
    assert result["p"] == pytest.approx(2 * (1 + 10) / 2**10)  # One head or none in ten tosses.
    reach = 1.959964 * math.sqrt(11 - 64 / 100) / 100
    assert result["interval"] == pytest.approx([-0.08 - reach, -0.08 + reach])
    same = statistics.paired("acc", *runs([1, 0] * 49, [1, 0] * 49))
    assert (same["p"], same["interval"][1]) == (1, pytest.approx(0.0196, abs=1e-5))


def test_the_interval_covers_the_truth(rng):
    """Of 50 items, each is lost with a probability of 0.12 and gained with one of 0.04."""
    outcomes = rng.choice(3, (400, 50), p=[0.12, 0.04, 0.84])
    intervals = [statistics.paired("acc", *runs(o == 0, o == 1))["interval"] for o in outcomes]
    assert 0.93 < np.mean([low < -0.08 < high for low, high in intervals]) < 0.99


def test_the_paired_test_of_perplexities_is_students(rng):
    before = rng.normal(2, 0.3, 12)
    after = before + rng.normal(0.01, 0.02, 12)
    a, b = ([{"perplexity": math.exp(x), "scored": 7} for x in run] for run in (before, after))
    result, want = statistics.paired("perplexity", a, b), stats.ttest_rel(after, before)
    assert result["p"] == pytest.approx(want.pvalue)
    assert result["interval"] == pytest.approx(result["a"] * np.expm1(want.confidence_interval()))
    assert statistics.paired("perplexity", a, a)["p"] == 1
    assert statistics.paired("perplexity", a[:1], b[:1])["interval"] is None


def test_results_compare_within_a_version_and_across_two():
    results = moejax.compare(STORED / "gsm8k-a", STORED / "gsm8k-b").results
    assert results["metrics"]["strict-match"]["lost"] == [1]
    results = moejax.compare(STORED / "gsm8k-a", tiny.FIXTURES / "eval-v2/gsm8k-a").results
    assert (results["items"], results["metrics"]["strict-match"]["lost"]) == (4, [0, 1])


@pytest.mark.parametrize("version", [1, 2])
def test_results_of_each_version_open(version):
    """Never write these again: they stand for what users have stored."""
    folder = tiny.FIXTURES / f"eval-v{version}/perplexity-a"
    stored = moejax.Evaluation.load(folder)
    written = json.loads((folder / "results.json").read_text())
    assert written["version"] == version
    for key in written.keys() - {"version"}:
        kept = stored.results[key]
        assert written[key].items() <= kept.items() if type(kept) is dict else written[key] == kept
    assert statistics.summarize("perplexity", stored.samples) == pytest.approx(
        stored.results["metrics"]["perplexity"]
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("results.json", lambda t: t.replace('"version": 1', '"version": 3'), "has version 3"),
        ("results.json", lambda t: t.replace('"settings"', '"x"'), "not the result of an eval"),
        ("results.json", lambda t: "[]", "not the result of an evaluation"),
        ("samples.jsonl", lambda t: t.partition("\n")[2], "does not hold each of the 4 items"),
        ("samples.jsonl", lambda t: t[:-9], "line 4: not JSON"),
        ("samples.jsonl", lambda t: t.replace('match": 1', 'match": "1"'), "line 1: not a sample"),
    ],
)
def test_damaged_results_are_refused(tmp_path, name, change, message):
    folder = shutil.copytree(STORED / "gsm8k-a", tmp_path / "a")
    (folder / name).write_text(change((folder / name).read_text()))
    with refused(message):
        moejax.compare(folder, STORED / "gsm8k-b")


def test_stored_text_cannot_act_on_a_terminal():
    run = moejax.Evaluation.load(STORED / "gsm8k-a")
    run.results["task"] = run.results["model"]["source"] = "\x1b[2J"
    assert "\x1b" not in f"{run}{moejax.compare(run, run)}"
