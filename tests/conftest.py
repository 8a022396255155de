import collections
import fnmatch
import gc
import os
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from moejax_kernels import devices
from tests.support import simulate

jax.config.update("jax_num_cpu_devices", 8)  # For the layouts; all else runs on the first.
_next_look = 0.0


def pytest_addoption(parser):
    parser.addoption("--granite-layer", help="a layer saved by `python -m tests.support.granite`")
    parser.addoption(
        "--require-simulators",
        action="store_true",
        help="fail, instead of skipping, if the GPU kernels cannot be interpreted and compiled",
    )
    parser.addoption(
        "--optimize",
        action="store_true",
        help="compile for the CPU as a user's program would, which takes over twice as long",
    )
    parser.addoption(
        "--trim", action="store_true", help="run only the cases that each exhaustive test keeps"
    )


def pytest_configure(config):
    if not config.getoption("--optimize"):  # Tiny models take far longer to compile than to run.
        flags = ["--xla_cpu_parallel_codegen_split_count=1"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    if config.getoption("--require-simulators") and not simulate.AVAILABLE:
        raise pytest.UsageError(simulate.NEEDS)


@pytest.hookimpl(tryfirst=True)  # Before -m and -k, so that the patterns see every case.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--trim"):
        return
    exhaustive, dropped = collections.defaultdict(dict), set()
    for item in items:
        if mark := item.get_closest_marker("exhaustive"):
            test, _, case = item.nodeid.partition("[")
            exhaustive[test, *mark.kwargs.get("keep", ())][case.rpartition("]")[0]] = item
    for (test, *patterns), cases in exhaustive.items():
        kept = [fnmatch.filter(cases, pattern) for pattern in patterns]
        if not all(kept):
            raise pytest.UsageError(f"One of {patterns} matches no case of {test}.")
        dropped |= {cases[case] for case in set(cases).difference(*kept)}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := devices.machine_obstacle("mosaic")):
        pytest.skip(obstacle)


def pytest_generate_tests(metafunc):
    """Runs a test that takes `backend` on xla and on each GPU backend that its module lists."""
    if "backend" in metafunc.fixturenames:
        names = metafunc.module.GPU_BACKENDS
        cases = ["xla", *(f"{name}-interpreted" for name in names)]
        cases += [pytest.param(name, marks=pytest.mark.gpu) for name in names]
        metafunc.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(request, capfd):
    name, _, interpreted = request.param.partition("-")
    if not interpreted:
        yield name
        return
    if devices.gpu():
        pytest.skip("the same test runs on the GPU")
    with simulate.interpreted():
        yield name
    assert "RACE DETECTED" not in capfd.readouterr().out  # JAX 0.11 prints a race; 0.12 raises.


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    global _next_look
    maps = Path("/proc/self/maps")
    if time.monotonic() < _next_look or not maps.exists():
        return
    _next_look = time.monotonic() + 2  # Reading them takes longer than most tests.
    if maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session", autouse=True)
def _compile_quickly_on_a_cpu(pytestconfig):
    """Not among the flags above, since these would apply to a GPU's programs too."""
    if jax.default_backend() != "cpu":
        return
    # Workers and later runs share compiled programs. `pytest --cache-clear` deletes them.
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    if not pytestconfig.getoption("--optimize"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.


@pytest.fixture
def rng():
    return np.random.default_rng(0)
