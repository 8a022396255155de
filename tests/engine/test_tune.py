"""`moejax tune`. With no GPU, the candidates' times are made up."""

import itertools
import json
import math
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

import moejax
from moejax.bench import moe, workloads
from moejax.cli import app
from moejax.loading.options import LoadOptions
from moejax.tuner import cases
from moejax.tuner.search import search
from moejax_kernels import TuningTable, devices, testing
from moejax_kernels.gemm import Numerics, numerics_for_weight, plans
from moejax_kernels.gemm.plans import GemmPlan, GemmProblem, TileConfig
from moejax_kernels.gemm.tuning import Entry
from tests.support import simulate, tiny
from tests.support.errors import refused

PROBLEM = GemmProblem((6144, 8192), 1, Numerics("mxfp8", "mx"), 32)
ONES = jnp.ones((16, 12_000), jnp.bfloat16)  # The sum of its bits overflows int32.


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "gpu", lambda: devices.Gpu("Hopper", 90, 132))


@pytest.fixture
def hopper_kernels():
    with simulate.launches(90):
        yield


def distance(plan, goal):
    """A time that grows with each setting's distance from the goal's."""
    if plan.kernel != goal.kernel:
        return 100.0
    pairs = [(plan.rows, goal.rows)]
    for mine, wanted in zip(plan.configs, goal.configs, strict=True):
        pairs += zip(vars(mine).values(), vars(wanted).values(), strict=True)
    return 1 + sum(abs(math.log2(a / b)) for a, b in pairs)


def test_the_search_finds_a_distant_plan_and_times_none_twice(hopper):
    goal, tried = GemmPlan("tile", 16, (TileConfig(64, 256, 8, 6, 2),)), []
    assert search(PROBLEM, [], lambda plan: tried.append(plan) or distance(plan, goal)) == goal
    assert len(set(tried)) == len(tried) < 25


def test_tiles_are_not_refined_when_another_backend_is_far_ahead(hopper):
    tried, mosaic = [], GemmPlan("mosaic")
    assert (
        search(PROBLEM, [mosaic], lambda plan: tried.append(plan) or distance(plan, mosaic))
        == mosaic
    )
    assert len(tried) == 4


def test_a_models_problems(hopper_kernels):
    found, left = cases.problems_of("qwen3-30b-a3b", LoadOptions(quantize="nvfp4"), [3, 4], None)
    shapes = {(4096 + 512 + 512, 2048), (2048, 4096), (128, 768, 2048)}
    numerics = Numerics("nvfp4", None)
    assert sorted(found) == sorted(
        GemmProblem(s, 8 if len(s) == 3 else 1, numerics, 4) for s in shapes
    )
    assert not left


def test_a_checkpoint_in_int4_has_problems(hopper_kernels, tmp_path):
    """The tiny Kimi, with experts that are wide enough for the kernel."""
    path = tiny.copy("published/kimi-int4", tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"] |= {"hidden_size": 256, "moe_intermediate_size": 128}
    path.write_text(json.dumps(config))
    (problem,), left = cases.problems_of(str(path.parent), LoadOptions(), [16], "experts")
    assert (problem.shape[1:], problem.numerics, left) == ((128, 256), Numerics("int4", None), [])


@pytest.mark.parametrize(
    "numerics",
    [("fp8-channel", "row"), ("fp8-tensor", "fixed"), ("fp8-block", "power"), ("int4", "amax")],
)
def test_the_weights_that_are_timed_are_of_the_cases_kind(numerics):
    (weight,) = workloads.make_weights((8, 128), Numerics(*numerics))
    assert numerics_for_weight(weight, True) == Numerics(*numerics)


def made_up_us(workload, table):
    """More warps are faster, up to eight, and so are up to four stages."""
    configs = table.get(workload.problem).plan.configs
    return 100 - sum(min(c.warps, 8) + 3 * min(c.stages, 4) for c in configs)


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Runs the command on a small layer. `tune.result` stands in for a candidate's kernels."""

    def rounds(workload, table, calls):
        def least_us():
            fake.results = [tune.result(workload, table)]
            return made_up_us(workload, table)

        tune.timed.append(workload.problem.tokens)
        fake = SimpleNamespace(results=[tune.result(workload, table)], least_us=least_us)
        return fake

    def tune(*flags, model="small"):
        args = ["tune", model, "--output", tmp_path / "table.json", "--json", *flags]
        return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)

    if devices.gpu():
        pytest.skip("test_tuning_on_the_gpu runs in its place")
    tune.timed, tune.path = [], tmp_path / "table.json"
    monkeypatch.setitem(moe.SHAPES, "small", ((2, 64, 64), 1))
    tune.result = lambda workload, table: ONES
    monkeypatch.setattr(workloads.Workload, "expected", lambda workload: ONES)
    monkeypatch.setattr(workloads.Workload, "rounds", rounds)
    monkeypatch.setattr(workloads.Workload, "time_us", lambda p, _, table: made_up_us(p, table))
    with simulate.interpreted():
        yield tune


def test_an_interrupted_run_resumes(tune, monkeypatch):
    real, flags = (
        workloads.Workload.time_us,
        ("--quantize", "mxfp4", "--tokens", 16, "--tokens", 32),
    )

    def interrupted(workload, *args):
        if workload.problem.tokens == 32:
            raise KeyboardInterrupt
        return real(workload, *args)

    with monkeypatch.context() as patch:
        patch.setattr(workloads.Workload, "time_us", interrupted)
        assert tune(*flags).exit_code
    (first,) = json.loads(tune.path.read_text())["entries"]
    assert [(c["warps"], c["stages"]) for c in first["configs"]] == [(8, 4)] * 2
    tune.timed.clear()
    rows = list(map(json.loads, tune(*flags).stdout.splitlines()))
    assert ([row["tokens"] for row in rows], set(tune.timed)) == ([16, 32], {32})
    assert rows[0]["untuned_us"] is None
    assert rows[1]["untuned_us"] > rows[1]["us"]
    assert json.loads(tune.path.read_text())["entries"][0] == first
    assert [path.name for path in tune.path.parent.iterdir()] == ["table.json"]


def test_candidates_that_fail_or_are_wrong_or_unsteady_are_left_out(tune):
    flips = itertools.cycle([1, 1 + 2**-7])

    def result(workload, table):
        first, second = table.get(workload.problem).plan.configs
        if first.warps == 8:
            raise RuntimeError("out of shared memory\nand much more")
        return ONES.at[7].set(
            1.125 if first.stages == 4 else next(flips) if second.warps == 8 else 1
        )

    tune.result = result
    said = tune("--tokens", 16).stderr
    assert "it failed: out of shared memory\n" in said
    assert "WRONG RESULT, with an error of 0.12" in said
    assert "WRONG RESULT, since two runs differ" in said
    (entry,) = json.loads(tune.path.read_text())["entries"]
    assert [(c["warps"], c["stages"]) for c in entry["configs"]] == [(4, 3), (4, 4)]

    tune.result = lambda workload, table: ONES * jnp.nan
    with refused("no kernel gave a right result for 2x64x64 bfloat16 at 32 tokens"):
        tune("--tokens", 32)


def test_nothing_is_written_once_a_candidate_has_broken_the_gpu(tune):
    runs = itertools.count()

    def result(workload, table):
        if next(runs) > 8:
            raise RuntimeError("an illegal memory access was encountered")
        return ONES

    tune.result = result
    with refused("no kernel gave a right result"):
        tune("--tokens", 16)
    assert not json.loads(tune.path.read_text())["entries"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("notes", "not a valid tuning table"),
        ('{"version": 1, "device": "Other", "entries": []}', "made on 'Other'"),
    ],
)
def test_a_file_that_is_not_this_devices_table_is_left_alone(tune, text, message):
    tune.path.write_text(text)
    with refused(message):
        tune()
    assert tune.path.read_text() == text


def test_a_candidates_first_result_is_the_one_that_is_expected():
    problem = GemmProblem((2, 64, 64), 1, Numerics("mxfp4", None), 16)
    with simulate.interpreted():
        workload, plan = workloads.Workload.make(problem), plans.default_plan(problem, "triton")
        table = TuningTable(simulate.DEVICE, {}).with_entry(problem, Entry(plan, 0.0))
        got = workload.rounds(table, 1).results
        errors = [testing.error(one, workload.expected()) for one in got[:2]]
    assert errors[0] < 8e-3 < errors[1]


def test_a_model_runs_on_its_table(tune, monkeypatch):
    def default(problem, others, measure):
        return min([plans.default_plan(problem, "triton")], key=measure)

    monkeypatch.setattr("moejax.tuner.run.search", default)
    model = tiny.FIXTURES / "m3-mxfp8"
    options = {"activations": "unquantized", "cache_bytes": 2**22}
    tune("--activations", "unquantized", "--tokens", 16, model=model)
    plain = moejax.load(model, **options, backend="xla")
    tuned = moejax.load(model, **options, tuning=tune.path)
    assert "the tuning table's choice" not in plain.describe()
    lines = [line for line in tuned.describe().splitlines() if "the tuning table's choice" in line]
    assert {line.split()[0] for line in lines} == {"linear", "experts"}
    want, got = (lm.logits(list(range(10))) for lm in (plain, tuned))
    assert 0 < testing.error(got, want) < 2e-2


def test_what_cannot_be_done_is_said_first(tmp_path):
    with refused("cannot read the tuning table .*nowhere.json: No such file"):
        moejax.load("./nowhere", tuning=tmp_path / "nowhere.json")
    if not devices.gpu():
        with refused("no kernels to tune: there is no NVIDIA GPU"):
            CliRunner().invoke(app, ["tune", "./nowhere"], catch_exceptions=False)


@pytest.mark.gpu
def test_tuning_on_the_gpu(tmp_path):
    flags = ["qwen3-30b", "--quantize", "nvfp4", "--tokens", "16", "--output", f"{tmp_path}/t.json"]
    result = CliRunner().invoke(app, ["tune", *flags, "--json"], catch_exceptions=False)
    assert "WRONG" not in result.stderr
    assert 10 < json.loads(result.stdout)["us"] < 1000
