"""`moejax check`, and what moejax says about an install that cannot run the GPU kernels."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from typer.testing import CliRunner

import moejax
import moejax_kernels
from moejax.check import build, cases, run
from moejax.cli import app
from moejax.loading import backends
from moejax_kernels import devices, dispatch, requirements
from moejax_kernels.ops.add_norm import xla as xla_norm
from tests.support import simulate, tiny
from tests.support.errors import refused

ROOT = Path(__file__).parents[2]
HOPPER = build.TARGETS[90].gpu


@pytest.fixture
def few_cases(monkeypatch):
    chosen = [case for case in cases.cases() if case[0].startswith(("routing", "residual"))]
    monkeypatch.setattr(cases, "cases", lambda: chosen)


@pytest.fixture
def installed(monkeypatch):
    """The versions that moejax believes to be installed, under a Python that can run kernels."""
    versions = {"jax": "0.11.2", "jax-triton": "0.4.1", "triton": "3.7.1"}
    monkeypatch.setattr(requirements, "installed_version", versions.get)
    monkeypatch.setattr(requirements, "MIN_PYTHON", (3, 11))
    requirements.check_versions.cache_clear()
    yield versions
    requirements.check_versions.cache_clear()


def test_check_prints_the_versions_the_device_and_each_outcome(few_cases):
    result = CliRunner().invoke(app, ["check"], catch_exceptions=False)
    versions, device, *outcomes, summary = result.stdout.splitlines()
    assert f"jax {jax.__version__}" in versions
    assert jax.devices()[0].device_kind in device
    assert [line.split()[0] for line in outcomes] == ["ok"] * 3
    assert summary == "All 3 checks passed."


@pytest.mark.skipif(devices.gpu() is not None, reason="it breaks the backend that a CPU uses")
@pytest.mark.parametrize("factor", [1.02, np.nan, "not a number"])
def test_a_wrong_kernel_fails_the_check_and_hides_no_other(few_cases, monkeypatch, factor):
    def wrong(*args, right=xla_norm.add_norm, **options):
        return jax.tree.map(lambda array: array * factor, right(*args, **options))

    monkeypatch.setattr(xla_norm, "add_norm", wrong)
    result = CliRunner().invoke(app, ["check"])
    assert result.exit_code == 1
    assert str(result.exception) == "1 of 3 checks failed"
    assert [line.split()[0] for line in result.stdout.splitlines()[2:]] == ["ok", "ok", "FAILED"]


@pytest.mark.slow
@pytest.mark.skipif(bool(simulate.AVAILABLE), reason="the install without the kernels runs it")
@pytest.mark.exhaustive
def test_every_check_passes_on_the_xla_backend():
    outcomes = dict(run.outcomes(run.checks_here()))
    assert len(outcomes) > 40
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed} == {}


def test_the_checks_launch_every_kernel():
    """The kernels are those that the source launches, whether by name or through a variable."""
    source = "".join(p.read_text() for p in Path(moejax_kernels.__file__).parent.rglob("*.py"))
    wanted = set(re.findall(r"triton_launch\.call\(\s*(\w+),", source))
    assert len(wanted) > 10
    choices = []
    with simulate.launches(90) as launched:
        for _, make in cases.cases():
            case = make(np.random.default_rng(0))  # Some run `xla` for their expected values.
            with dispatch.recording() as own:
                jax.eval_shape(lambda *inputs, case=case: case.run(*inputs), *case.inputs)
            choices += own
    assert wanted - set(launched) == set()
    on_mosaic = {choice.operation for choice in choices if choice.backend == "mosaic"}
    attention = {"attention", "latent attention", "latent prefill", "sparse attention"}
    attention |= {"sparse latent attention"}
    assert on_mosaic == {"experts", "linear", "block scoring", *attention}
    # This is the absorbed branch of expanded latent attention, with its bfloat16 weights.
    assert [choice.operation for choice in choices if choice.backend == "xla"] == ["absorption"]


def test_an_unknown_target_is_refused():
    with refused("target.*80.*120.*75"):
        run.checks_for(75)


def test_the_cuda_extra_installs_supported_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = [Requirement(line) for line in project["optional-dependencies"]["cuda"]]
    pinned = {r.name: r for r in pinned if r.marker.evaluate({"python_version": "3.12"})}
    assert pinned.keys() == requirements.SUPPORTED.keys()
    for name, requirement in pinned.items():
        (pin,) = requirement.specifier
        assert pin.operator == "=="
        assert pin.version in SpecifierSet(requirements.SUPPORTED[name])
        assert f'=={pin.version}"' in requirements.INSTALL_COMMAND


def test_an_unsupported_stack_is_refused_with_the_command_that_mends_it(installed):
    installed.update({"jax": "0.12.1", "triton": "3.9.0"})
    with devices.targeting(HOPPER), refused(r"jax 0\.12\.1 or triton 3\.9\.0; run: pip install"):
        moejax.load(tiny.FIXTURES / "granite")


@pytest.fixture
def notices(capsys):
    backends._say_once.cache_clear()
    return lambda: [line for line in capsys.readouterr().err.splitlines() if "moejax:" in line]


def test_a_model_on_xla_beside_a_gpu_says_why_once(installed, notices):
    del installed["jax-triton"]
    with devices.targeting(HOPPER):
        for _ in range(2):
            moejax.load(tiny.FIXTURES / "granite")
    (notice,) = notices()
    assert "xla backend runs the experts and attention" in notice
    assert "jax-triton is not installed" in notice


def test_nothing_is_said_without_a_gpu_or_when_xla_was_asked_for(installed, notices):
    with devices.targeting(HOPPER):
        moejax.load(tiny.FIXTURES / "granite", backend="xla")
    if devices.gpu() is None:
        moejax.load(tiny.FIXTURES / "granite")
    assert notices() == []


@pytest.mark.parametrize(
    ("has_gpu", "python", "extras"), [(True, "python3.12", "dev,cuda"), (False, "python3", "dev")]
)
def test_make_picks_a_python_for_the_kernels_beside_a_gpu(tmp_path, has_gpu, python, extras):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not has_gpu)}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "python3.12").symlink_to(sys.executable)
    command = ["make", "--dry-run", "demo", f"VENV={tmp_path}/venv"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    steps = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout
    assert f"\n{python} -m venv" in steps
    assert f'".[{extras}]"' in steps
