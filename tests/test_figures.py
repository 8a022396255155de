"""The docs' tables are those of the stored rows, and the commands behind them are real."""

import itertools
import json
import subprocess
import sys

import pytest

from benchmarks.figures import measurements, pages, store, tables
from benchmarks.figures.markdown import pivot
from tests.support.commands import check_flags

MEASUREMENTS = measurements.ON_GPU | measurements.ON_CPU


def test_each_table_stands_once_and_equals_its_rows():
    texts = [page.read_text(encoding="utf-8") for page in pages.PAGES]
    marked = [name for text in texts for name in pages.MARKED.findall(text)]
    assert (
        sorted(marked) == sorted(["summary", *tables.TABLES]) == sorted(["summary", *MEASUREMENTS])
    )
    stale = [page.name for page, t in zip(pages.PAGES, texts, strict=True) if pages.filled(t) != t]
    assert not stale, "run python -m benchmarks.figures write"


def test_rows_from_two_cards_never_share_a_line():
    rows = [
        {"shape": "a", "tokens": tokens, "us": us, "device": device}
        for tokens, us, device in [(1, 5, "NVIDIA H100 80GB HBM3"), (16, 7, "NVIDIA H200")]
    ]
    text = pivot(rows, {"Shape": tables.code("shape")}, tables.count("tokens"), tables.figure("us"))
    assert text.splitlines()[2:] == ["| H100 | `a` | 5 |  |", "| H200 | `a` |  | 7 |"]


class Anything(dict):
    """A row with a figure under every key."""

    figures = itertools.count(1.0)

    def __missing__(self, key):
        return self.setdefault(key, next(self.figures))


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_the_commands_and_flags_of_a_measurement_exist(name, monkeypatch):
    def run(command, **environment):
        words = command.split()
        if words[:2] == ["-m", "moejax"]:
            check_flags(words[2:])
        else:
            assert (store.ROOT / words[-1 if "pytest" in words else 0]).is_file()
        phases = ["prefill", "decode"] if words[2:4] == ["bench", "model"] else ["decode"]
        return [Anything(op="mla-decode", phase=p, format="mxfp4", device="card") for p in phases]

    monkeypatch.setattr(measurements, "run", run)
    assert MEASUREMENTS[name]()


def test_a_layer_is_half_of_what_three_add_to_one(monkeypatch):
    def bench(flags):
        us, size = (500, 700e6) if flags.endswith("--layers 3") else (100, 100e6)
        share = size / us / 2e6  # A copy moves 2 MB in a microsecond.
        return [Anything(phase="decode", us=us, bytes=size, bandwidth_share=share)]

    monkeypatch.setattr(measurements, "bench", bench)
    row = measurements.layers()[0]
    assert (row["us"], row["bytes"], row["bandwidth_share"]) == (200, 300e6, pytest.approx(0.75))


@pytest.mark.slow
def test_a_real_benchmark_becomes_a_table(tmp_path, monkeypatch):
    bench, small = measurements.bench, "--outputs 128 --inputs 256 --tokens 3"
    monkeypatch.setattr(measurements, "bench", lambda flags: bench(f"{flags} {small}"))
    monkeypatch.setattr(store, "FOLDER", tmp_path)
    store.write("linear", measurements.linear())
    row = json.loads((tmp_path / "linear.jsonl").read_text().splitlines()[1])
    page = pages.filled("Before.\n<!-- figures: linear -->\nOld.\n<!-- end -->\nAfter.")
    assert page.startswith("Before.\n<!-- figures: linear -->\n| Weights | 3 |")
    assert f"({row['xla_bfloat16_us'] / row['us']:.2f}) |\n\nHardware: " in page
    assert "Old." not in page


def test_a_test_reports_its_row_through_pytest(tmp_path):
    (tmp_path / "test_one.py").write_text(
        "from tests.support.figures import report\ndef test_one(): report(us=1.5)"
    )
    rows = measurements.run(f"-m pytest -qs {tmp_path}", JAX_PLATFORMS="cpu", PYTEST_ADDOPTS="")
    assert rows == [{"us": 1.5, "device": "cpu"}]


def test_a_measurement_without_rows_keeps_the_stored_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FOLDER", tmp_path)
    store.write("idle-slots", [{"us": 1}])
    with pytest.raises(RuntimeError, match="idle-slots gave no rows"):
        store.write("idle-slots", [])
    assert store.read("idle-slots") == [{"us": 1}]


def test_a_gpu_figure_is_refused_without_a_gpu():
    command = [sys.executable, "-m", "benchmarks.figures", "take", "cpu-startup", "experts"]
    result = subprocess.run(command, cwd=store.ROOT, env={"PATH": ""}, capture_output=True)
    assert b"no NVIDIA GPU, which is needed for experts" in result.stderr
