"""Compiled programs are kept between processes, and never stand in for one that has changed."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache, config

import moejax_kernels as kernels
from moejax.engine.runner import compile_cache
from moejax.engine.runner.compile_cache import CheckedStore
from moejax_kernels import Routing, devices, linear, mosaic_builds, route, triton_builds
from moejax_kernels.quantization.formats import abstract_quantized
from tests.support import simulate, tiny

# Each argument after the folder names a change to make before the model runs, as a new process
# would run it. For each, it prints the logits, and whether the layer's program was in the cache.
SCRIPT = """
import json, logging, sys
import jax, moejax
from flax import nnx

class Hits(logging.Handler):
    def emit(self, record):
        hits.append("cache hit for 'jit_run_layer'" in record.getMessage())

class Cooled(nnx.Module):
    def __init__(self, router):
        self.router = router
    def __call__(self, x):
        return self.router(x) / float(change.split()[1])

logger = logging.getLogger("jax._src.compiler")
logger.addHandler(Hits())
logger.setLevel(logging.DEBUG)
logger.propagate = False
moejax.engine.runner.compile_cache._MIN_SECONDS = 0
for change in sys.argv[2:]:
    jax.clear_caches()
    if change == "version":
        jax._src.cache_key.jaxlib_version_str += ".post1"
    if change == "off":
        jax.config.update("jax_enable_compilation_cache", False)
    hits, settings = [], dict(jax.config.values)
    options = {"kv_cache": "fp8"} if change == "option" else {}
    lm = moejax.load(sys.argv[1], dtype="float32", layers=1, cache_bytes=2**20, **options)
    moe = lm.model.layers[0].moe
    if change == "weight":
        moe.router.weight[...] /= 8
    if change.startswith("module"):
        moe.router = Cooled(moe.router)
    logits = lm.logits([1, 2, 3]).tolist()
    assert dict(jax.config.values) == settings and jax._src.compilation_cache._cache is None
    print(json.dumps([logits, any(hits)]))
"""


def run_script(home, *changes):
    """The logits after each change, and whether each found its program."""
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", SCRIPT, tiny.FIXTURES / "granite", *changes]
    env["XDG_CACHE_HOME"] = str(home)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    logits, hits = zip(*map(json.loads, result.stdout.splitlines()), strict=True)
    return np.array(logits), hits


@pytest.mark.slow
def test_a_change_never_meets_a_stale_program(tmp_path):
    (want, by_2), hits = run_script(tmp_path, "none", "module 2")
    assert hits == (False, False)
    changes = "none", "weight", "module 2", "module 8", "option", "version", "off"
    logits, hits = run_script(tmp_path, *changes)
    got = dict(zip(changes, logits, strict=True))
    # A weight is an argument, so its program is the same.
    assert hits == (True, True, True, False, False, False, False)
    np.testing.assert_array_equal([got["none"], got["version"], got["off"]], [want] * 3)
    np.testing.assert_array_equal(got["module 2"], by_2)
    np.testing.assert_allclose(got["module 8"], got["weight"], atol=1e-5)
    assert min(np.abs(got["module 8"] - by_2).max(), np.abs(got["option"] - want).max()) > 1e-4


@pytest.mark.slow
def test_the_commands_damaged_cache_heals(tmp_path):
    command = [sys.executable, "-m", "moejax", "generate", tiny.FIXTURES / "granite"]
    command += ["--prompt", "Hi", "--max-new-tokens", "4"]
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}

    def generate():
        with_cache = env | {"XDG_CACHE_HOME": str(tmp_path)}
        result = subprocess.run(command, env=with_cache, capture_output=True, check=True)
        assert b"Warning" not in result.stderr
        return result.stdout

    want, folder = generate(), tmp_path / "moejax/compiled"
    paths = [*folder.glob("jit_run_layer*"), *folder.glob("jit_decode*")]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
    assert len(paths) == 2
    assert generate() == want
    assert all(CheckedStore(folder).get(path.name) for path in paths)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_missing(tmp_path, damage):
    store, path = CheckedStore(tmp_path), tmp_path / "key"
    store.put("key", b"a program's bytes")
    assert store.get("key") == b"a program's bytes"
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("key") is None


def test_the_entries_used_longest_ago_are_evicted(tmp_path):
    store = CheckedStore(tmp_path, max_bytes=3500)
    (tmp_path / "folder").mkdir()  # XLA may have made one for its autotuner.
    os.utime(tmp_path / "folder", (0, 0))
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    store.get("a")
    store.put("d", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d", "folder"]


def test_a_folder_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be kept in .*Not a directory"):
        CheckedStore(tmp_path / "file" / "compiled").put("key", b"")


def test_the_users_own_folder_stays_jaxs(tmp_path):
    with config.compilation_cache_dir(str(tmp_path)), compile_cache.enabled():
        assert not isinstance(compilation_cache._cache, CheckedStore)
        triton_builds.store.put("key", b"")
    assert (tmp_path / "moejax-kernels" / "key").exists()
    assert triton_builds.store is None


@pytest.mark.skipif(not simulate.AVAILABLE, reason=simulate.NEEDS)
def test_a_kept_triton_build_lowers_to_the_same_program(tmp_path, monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    from moejax_kernels.ops.routing.triton import top_experts

    def lowered(top_k, capability=90):
        """As a new process would lower it."""
        jax.clear_caches()
        vars(top_experts).get("_jT_kernel_cache", {}).clear()
        choose = jax.jit(lambda logits: route(logits, Routing(top_k=top_k), backend="triton"))
        with devices.targeting(devices.Gpu("GPU", capability, 132)):
            traced = choose.trace(jax.ShapeDtypeStruct((4, 16), np.float32))
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setattr(triton_builds, "store", CheckedStore(tmp_path))
    cases = [(2, 90), (3, 90), (2, 89)]
    built = [lowered(*case) for case in cases]
    assert len(set(built)) == len(list(tmp_path.iterdir())) == 3
    monkeypatch.setattr(CUDABackend, "make_ptx", None)
    assert [lowered(*case) for case in cases] == built


@pytest.mark.skipif(not simulate.AVAILABLE, reason=simulate.NEEDS)
def test_triton_kernels_are_built_once_in_other_threads(monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend

    from moejax_kernels.ops.routing.triton import top_experts

    def both(logits):
        return [route(logits, Routing(top_k=k), backend="triton") for k in (2, 3)]

    def lowered(context):
        jax.clear_caches()
        vars(top_experts).get("_jT_kernel_cache", {}).clear()
        with devices.targeting(devices.Gpu("GPU", 90, 132)):
            with context:
                traced = jax.jit(both).trace(jax.ShapeDtypeStruct((4, 16), np.float32))
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    def make_ptx(*args, real=CUDABackend.make_ptx):
        threads.append(threading.current_thread())
        return real(*args)

    threads, want = [], lowered(contextlib.nullcontext())
    monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)
    assert lowered(triton_builds.in_parallel()) == want
    assert len(threads) == 2
    assert threading.current_thread() not in threads


@pytest.mark.slow
def test_a_mosaic_kernel_lowers_alike_whatever_came_before():
    """Otherwise a script that makes its calls in another order would miss the cache."""

    def lowered(experts):
        shapes = [(4, 128, 256)] * 2 + [(4, 256, 128)] if experts else [(128, 256)]
        weights = [abstract_quantized(shape, "fp8-block") for shape in shapes]
        x, ids = jnp.zeros((256, 256), jnp.bfloat16), jnp.zeros((256, 2), jnp.int32)
        inputs, operation = ((x, ids, ids / 2), kernels.experts) if experts else ((x,), linear)
        run = jax.jit(lambda weights: operation(*inputs, *weights, backend="mosaic"))
        text = run.trace(weights).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r'kernel_hash = "(.*?)", ', text)

    with simulate.launches(90):
        alone = lowered(experts=True)
    with simulate.launches(90):
        lowered(experts=False)
        assert lowered(experts=True) == alone
    assert len(alone) == 2


@pytest.mark.slow
def test_a_mosaic_kernel_is_the_same_in_a_program_of_its_own():
    """Otherwise the threads that compile such programs would save nothing."""

    def configs(traced):
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r'mhlo.backend_config = (\{kernel_hash = ".*", [^"]*?\})', text)

    x, ids = jnp.zeros((256, 256), jnp.bfloat16), jnp.zeros((256, 2), jnp.int32)
    shapes = [(4, 128, 256)] * 2 + [(4, 256, 128)]
    weights, alone = [abstract_quantized(shape, "fp8-block") for shape in shapes], []
    run = jax.jit(lambda weights: kernels.experts(x, ids, ids / 2, *weights, backend="mosaic"))
    with simulate.launches(90), mosaic_builds.reported_to(alone.append):
        together = configs(run.trace(weights))
    assert len(set(together)) == 2
    assert [configs(trace()) for trace in alone] == [[config] for config in together]
