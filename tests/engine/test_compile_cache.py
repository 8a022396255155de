"""Compiled programs are kept between processes, and never stand in for one that has changed."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from moejax.engine.runner import compile_cache
from moejax.engine.runner.compile_cache import CheckedStore
from moejax_kernels import Routing, devices, route, triton_builds
from tests.support import simulate, tiny

# Each of its arguments names a change to make before the model runs. It prints the logits' bytes,
# and the layer programs that came from the cache.
SCRIPT = """
import json, logging, sys
import jax, jaxlib, moejax
from flax import nnx

folder, change = sys.argv[1:]
hits = []
class Hits(logging.Handler):
    def emit(self, record):
        hits.append("cache hit for 'jit_run_layer'" in record.getMessage())
logger = logging.getLogger("jax._src.compiler")
logger.addHandler(Hits())
logger.setLevel(logging.DEBUG)
logger.propagate = False

class Cooled(nnx.Module):
    def __init__(self, router):
        self.router = router
    def __call__(self, x):
        return self.router(x) / float(change.split()[1])

if change == "version":
    jax._src.cache_key.jaxlib_version_str += ".post1"
settings = dict(jax.config.values)
options = {"kv_cache": "fp8"} if change == "option" else {}
lm = moejax.load(folder, dtype="float32", layers=1, cache_bytes=2**20, **options)
moe = lm.model.layers[0].moe
if change == "weight":
    moe.router.weight[...] /= 8
if change.startswith("module"):
    moe.router = Cooled(moe.router)
logits = lm.logits([1, 2, 3]).tolist()
jax.jit(lambda x: jax.numpy.linalg.inv(x))(jax.numpy.eye(3))
assert dict(jax.config.values) == settings and jax._src.compilation_cache._cache is None
print(json.dumps({"logits": logits, "hit": any(hits)}))
"""


def run_script(home, change="", **more):
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", SCRIPT, tiny.FIXTURES / "granite", change]
    result = subprocess.run(
        command, env=env | {"XDG_CACHE_HOME": str(home), **more}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    printed = json.loads(result.stdout)
    return np.array(printed["logits"]), printed["hit"]


@pytest.mark.slow
def test_a_change_never_meets_a_stale_program(tmp_path):
    want, hit = run_script(tmp_path)
    assert not hit
    assert not list(tmp_path.glob("moejax/compiled/jit__lambda*"))  # That is the user's program.

    # A weight is an argument, so its program is the same. Dividing by 8 is exact.
    cooled, hit = run_script(tmp_path, "weight")
    assert hit
    assert np.abs(cooled - want).max() > 1e-3
    for change, expected in [("module 1", want), ("module 8", cooled), ("version", want)]:
        got, hit = run_script(tmp_path, change)
        np.testing.assert_allclose(got, expected, atol=1e-5)
        assert not hit or change == "module 1"  # Dividing by 1 may leave the program as it was.
    got, hit = run_script(tmp_path, "option")
    assert not hit
    assert np.abs(got - want).max() > 1e-4


@pytest.mark.slow
def test_a_damaged_cache_heals_and_can_be_turned_off(tmp_path):
    want, _ = run_script(tmp_path, JAX_ENABLE_COMPILATION_CACHE="false")
    assert not list(tmp_path.iterdir())
    run_script(tmp_path)
    (path,) = tmp_path.glob("moejax/compiled/jit_run_layer*")
    path.write_bytes(path.read_bytes()[:-1])
    got, hit = run_script(tmp_path)
    assert not hit
    np.testing.assert_array_equal(got, want)
    assert CheckedStore(path.parent).get(path.name)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_missing(tmp_path, damage):
    store, path = CheckedStore(tmp_path), tmp_path / "key"
    store.put("key", b"a program's bytes")
    assert store.get("key") == b"a program's bytes"
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("key") is None


def test_the_entries_used_longest_ago_are_evicted(tmp_path):
    store = CheckedStore(tmp_path, max_bytes=3500)
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    store.get("a")
    store.put("d", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_folder_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be kept in .*Not a directory"):
        CheckedStore(tmp_path / "file" / "compiled").put("key", b"")


def test_the_users_folder_stays_jaxs_own():
    from jax._src import compilation_cache

    tiny.load().logits([1])
    before = compilation_cache._cache
    with compile_cache.keeping():
        assert (compilation_cache._cache is before) == (jax.default_backend() == "cpu")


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
