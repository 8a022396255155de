"""How many programs ordinary work compiles, and what is said about it."""

import collections
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

import moejax
from moejax import Intervention, Record
from moejax.engine.runner import prefill, programs, warm_up
from moejax.engine.runner.program import Program, only_traced, program
from moejax.utils import progress
from moejax_checkpoints import hub
from tests.support import tiny
from tests.support.compiles import compilations

LARGE = "run_layer", "decode"  # The programs that hold a layer's kernels.


def test_a_mixed_workload_compiles_one_layer_and_one_loop_for_each_size():
    lm, one, three = tiny.load(max_batch=4), [1, 2, 3], [[1, 2], [3, 4, 5], [6]]
    steer = Intervention(steer={1: np.ones(144)})
    for compiled in (prefill.run_layer, programs.decode):
        compiled.jitted.clear_cache()
    with compilations() as names:
        lm.generate(one, max_new_tokens=3)
        lm.generate(three, max_new_tokens=3, temperature=1.0)
        lm.generate(one, max_new_tokens=3, record=Record(experts=True))
        lm.generate(three, max_new_tokens=3, intervention=Intervention(ban_experts=[3]))
        lm.score(three, [7, 8])
        lm.logits(one, intervention=steer)
        lm.trace(three, Record(hidden=[1], experts=True))
        lm.trace(one, Record(hidden=[0], values="logits", positions=-1))
        lm.trace(
            one, Record(hidden="all"), intervention=Intervention(edit={"final": lambda x, _: -x})
        )
        lm.accumulate(three, lambda values, _: values["layers.1.input"])
        moejax.load(tiny.FIXTURES / "granite", **vars_of(lm), layers=1).logits(three)
        lm.logits(list(range(20)))
    counts = collections.Counter(name for name in names if name in LARGE)
    assert counts == {"run_layer": 2, "decode": 2}


def vars_of(lm):
    """The options that give another model the same cache."""
    limits = lm.loaded.plan.limits
    return {"dtype": "float32", "max_batch": 4, "cache_bytes": limits.cache_bytes // 2}


def slow_to_trace(seconds):
    @program(lambda x: f"a double of {len(x)}")
    def double(x):
        time.sleep(seconds)
        return 2 * x

    return double


def test_a_slow_compilation_is_announced_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_NOTICE_PATIENCE", 0.05)
    double = slow_to_trace(0.3)
    for size in (2, 2, 3):
        double(jnp.ones(size))
    with only_traced(Program.start_compiling):
        double(jnp.ones(4))
    double(jnp.ones(4))
    said = capsys.readouterr().err.splitlines()
    assert said == [f"Compiling a double of {size}..." for size in (2, 3, 4)]


def test_a_quick_compilation_is_not_announced(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_NOTICE_PATIENCE", 60)
    slow_to_trace(0)(jnp.ones(2))
    assert not capsys.readouterr().err


def test_a_program_that_was_started_ahead_is_compiled_once_and_elsewhere():
    threads, x = [], jnp.ones(5)

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration") and "double" in details["fun_name"]:
            threads.append(threading.current_thread())

    double = slow_to_trace(0)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with only_traced(Program.start_compiling):
            assert double(jax.ShapeDtypeStruct(x.shape, x.dtype)).shape == (5,)
        assert double(x).tolist() == [2] * 5
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_what_is_compiled_during_a_download_serves_the_first_call(monkeypatch):
    """Here the download of the weights lasts until all the programs have been started."""

    def download(repository, revision, patterns):
        if "model.safetensors" in patterns:
            warm_up._TRACER.submit(int).result()
        return tiny.FIXTURES / "granite"

    want = tiny.load().generate([1, 2], max_new_tokens=3)
    monkeypatch.setattr(warm_up, "_PATIENCE", 0)
    monkeypatch.setattr(hub, "_download", download)
    for compiled in (prefill.run_layer, programs.decode, programs.first_token):
        compiled.jitted.clear_cache()
    lm = moejax.load("someone/model", dtype="float32", cache_bytes=2**22)
    assert lm.loaded.engine.runner.warm_up.exception() is None
    with compilations() as names:
        assert lm.generate([1, 2], max_new_tokens=3) == want
    assert not {*LARGE, "first_token"}.intersection(names)


def test_nothing_is_compiled_ahead_without_a_download(monkeypatch):
    monkeypatch.setattr(warm_up, "_PATIENCE", 600)
    monkeypatch.setattr(warm_up, "ModelRunner", None)
    monkeypatch.setattr(hub, "_download", lambda *_: tiny.FIXTURES / "granite")
    lm = moejax.load("someone/model", dtype="float32", cache_bytes=2**22)
    assert lm.loaded.engine.runner.warm_up.exception(timeout=60) is None
