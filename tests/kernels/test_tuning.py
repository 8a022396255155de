"""Tuning tables: their text, their lookup, and that any plan they may hold is right."""

import json
import random
from unittest import mock

import jax.numpy as jnp
import pytest

from moejax_kernels import TuningTable, devices, linear, testing
from moejax_kernels.errors import ArgumentError
from moejax_kernels.gemm import Numerics, plans
from moejax_kernels.gemm.planning import plan_gemm
from moejax_kernels.gemm.plans import GemmPlan, GemmProblem, TileConfig
from moejax_kernels.gemm.tuning import Entry, shipped
from moejax_kernels.ops.linear import reference
from moejax_kernels.quantization.formats import abstract_quantized
from tests.support import arrays, simulate, tiny
from tests.support.expert_layer import check, choices

GPU_BACKENDS = ("triton",)
VERSION_1 = (tiny.FIXTURES / "tuning-v1.json").read_text()  # Made-up times. Never change it.


def test_version_1_opens_whole():
    table = TuningTable.from_json(VERSION_1)
    assert json.loads(table.to_json()) == json.loads(VERSION_1)
    entry = table.get(GemmProblem((136, 512), 1, Numerics("mxfp4", None), 17))
    assert entry == (GemmPlan("tile", 32, (TileConfig(64, 256, 4, 5, 2),)), 1.0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_an_editor_saves_it(encoding):
    saved = VERSION_1.replace("\n", "\r\n\r\n").encode(encoding)
    table = TuningTable.from_json(VERSION_1)
    assert {TuningTable.from_json(saved), TuningTable.from_json("\ufeff" + VERSION_1)} == {table}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]}\n", "", "not a valid tuning table: Expecting"),
        ('"version": 1', '"version": 2', "version 2, and this moejax reads 1"),
        ('"version": 1, ', "", "missing required field `version`"),
        ('"entries"', '"rows"', "missing required field `entries`"),
        ('"us": 2.0', '"ms": 2.0', r"missing required field `us`.*entries\[1\]"),
        ('"tokens": 32', '"tokens": 33', r"power of two.*entries\[0\]"),
        ('"tokens": 4', '"tokens": 4096', r"kernel must be one of tile.*entries\[1\]"),
        ('"rows": 32', '"rows": 32.0', r"Expected `int`.*entries\[0\].rows"),
        ('"depth": 256, "warps": 4', '"depth": 96, "warps": 4', r"depth must be.*entries\[0\]"),
        ('"splits": 1}, {', '"splits": 2}, {', r"splits must be.*entries\[1\]"),
        ('"stages": 5', '"steps": 5', r"'steps'.*entries\[0\]"),
        ('"kernel": "mosaic"', '"kernel": "vector"', r"number of configs.*entries\[2\]"),
        ("[128, 128]", "128", r"Expected `array`.*entries\[3\].shape"),
    ],
)
def test_a_bad_table_is_refused(old, new, message):
    assert old in VERSION_1
    with pytest.raises(ArgumentError, match=message):
        TuningTable.from_json(VERSION_1.replace(old, new))


def test_lookup_goes_by_the_table_and_then_by_rule():
    table = TuningTable.from_json(VERSION_1)
    matrices = [
        abstract_quantized(shape, "fp8-block") for shape in [(5, 384, 256)] * 2 + [(5, 256, 384)]
    ]

    def kernel(tokens, activations="auto", backend="auto"):
        return plan_gemm(matrices, tokens, 2, jnp.bfloat16, activations, backend, table)[1].kernel

    with simulate.interpreted():
        assert [kernel(n) for n in (3, 4, 5, 8, 9)] == [*["vector"] * 2, *["mosaic"] * 2, "tile"]
        assert kernel(4, activations="unquantized") == kernel(8, backend="triton") == "tile"
        assert kernel(4, backend="xla") == "xla"
        packed = [abstract_quantized((136, 512), "mxfp4")]
        assert plan_gemm(packed, 20, 1, jnp.bfloat16, "auto", "auto", table)[0].backend == "triton"
        assert plan_gemm(packed, 20, 1, jnp.float32, "auto", "auto", table)[0].backend == "xla"


@pytest.mark.parametrize("tokens", [1, 512])
def test_the_callers_table_comes_before_the_shipped_one(tokens):
    gpu = devices.Gpu("NVIDIA H200", 90, 132)
    matrices = [
        abstract_quantized(shape, "fp8-block")
        for shape in [(128, 512, 7168)] * 2 + [(128, 7168, 512)]
    ]
    problem, mine = GemmProblem.of(matrices, [True], tokens, 4), GemmPlan("xla")

    def chosen(table, backend="auto"):
        choice, plan = plan_gemm(matrices, tokens, 4, jnp.bfloat16, "auto", backend, table)
        return choice.reason, plan

    with simulate.interpreted(), mock.patch.object(devices, "gpu", return_value=gpu):
        table, ours = (
            TuningTable(gpu.name, {problem: Entry(mine, 1.0)}),
            shipped(gpu.name).get(problem),
        )
        assert chosen(table) == ("the tuning table's choice", mine)
        assert chosen(None) == ("the shipped table's choice", ours.plan)
        assert chosen(table, "triton") == ("asked for", ours.plan)
    assert shipped("NVIDIA L4") is None


def test_another_devices_table_is_refused():
    x = jnp.ones((1, 128), jnp.bfloat16)
    with pytest.raises(ArgumentError, match="made on 'Simulated GPU', and"):
        linear(x, x, tuning=TuningTable.from_json(VERSION_1))
    with pytest.raises(ArgumentError, match="must be a TuningTable"):
        linear(x, x, tuning="table.json")


def any_table(problem, kernel, seed):
    """A plan drawn from all that a table may hold, but for what changes only speed and size."""
    pick = random.Random(f"{problem} {seed}").choice
    configs = []
    for _ in range(1 if problem.is_linear else 2):
        allowed = plans.config_choices(problem, kernel)
        if kernel == "vector":  # Those that take an interpreter least time.
            allowed |= {"columns": allowed["columns"][-2:], "depth": allowed["depth"][:2]}
        fields = {name: pick(values) for name, values in allowed.items()}
        configs.append(fields | {"stages": allowed["stages"][0]})
    rows = pick(plans.row_choices(kernel))
    for fields in configs:  # A step's weights and its inputs must each fit in shared memory.
        weight_bits = fields["columns"] * fields["depth"] * problem.numerics.bits
        if weight_bits > 2**20 or rows * fields["depth"] > 2**15:
            fields["depth"] //= 2
    plan = GemmPlan(kernel, rows, tuple(TileConfig(**fields) for fields in configs))
    table = TuningTable(devices.gpu().name, {}).with_entry(problem, Entry(plan, 0.0))
    return TuningTable.from_json(table.to_json())


@pytest.mark.parametrize(
    ("format", "scaling"),
    [
        ("bfloat16", None),
        ("fp8-block", None),
        ("fp8-block", "amax"),
        ("fp8-channel", "row"),
        ("mxfp8", "mx"),
        ("mxfp4", None),
        ("nvfp4", "amax"),
        ("int4", None),
    ],
)
@pytest.mark.exhaustive(keep=["*-fp8-block-amax", "*-nvfp4-amax", "*-int4-None"])
def test_any_plan_is_right(rng, backend, format, scaling):
    if backend == "xla":
        pytest.skip("it has no plans")
    numerics, activations = Numerics(format, scaling), "fp8" if scaling else "unquantized"
    x, weight = testing.tokens(rng, 5, 704, format), testing.weight(rng, (136, 704), format)
    want, problem = (
        reference.linear(x, weight, bool(scaling)),
        GemmProblem((136, 704), 1, numerics, 5),
    )
    for seed, kernel in enumerate((*plans.kernels(problem), "tile", "tile")):
        tuning = any_table(problem, kernel, seed)
        got = linear(x, weight, activations=activations, tuning=tuning)
        assert testing.error(got, want) < arrays.FORMATS["fp8-block", activations], tuning.to_json()
    problem = GemmProblem((3, 192, 320), 2, numerics, 3)
    for kernel in plans.kernels(problem):
        sizes, tuning = {"count": 3, "width": 192, "hidden": 320}, any_table(problem, kernel, 0)
        check(rng, "auto", choices(rng, 3, 3, 2), format, activations, tuning=tuning, **sizes)
