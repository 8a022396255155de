import gc
from pathlib import Path

import jax
import numpy as np
import pytest

from moejax_kernels import backends
from tests.support import simulate

jax.config.update("jax_num_cpu_devices", 8)  # For the layouts; all else runs on the first.


def pytest_addoption(parser):
    parser.addoption("--granite-layer", help="a layer saved by `python -m tests.support.granite`")
    parser.addoption(
        "--require-simulators",
        action="store_true",
        help="fail, instead of skipping, if the GPU kernels cannot be interpreted and compiled",
    )


def pytest_configure(config):
    if config.getoption("--require-simulators") and not simulate.AVAILABLE:
        raise pytest.UsageError(simulate.NEEDS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := backends.machine_obstacle("mosaic")):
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
    if backends.gpu():
        pytest.skip("the same test runs on the GPU")
    with simulate.interpreted():
        yield name
    assert "RACE DETECTED" not in capfd.readouterr().out  # JAX 0.11 prints a race; 0.12 raises.


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def quick_compiles():
    """For tests of tiny models that compile many programs. It saves a third of their time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
