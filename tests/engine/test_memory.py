"""The default cache of an accelerator, planned on a CPU with the free memory given."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import moejax
from moejax.engine.runner import limits, model_runner
from moejax.loading import memory_plan
from moejax.loading.options import LoadOptions
from moejax.probes import windows
from moejax.utils import memory
from moejax_kernels import devices
from moejax_models import presets
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from moejax_models.weights.specs import size_in_bytes
from tests.checkpoints.test_token_sparse import DEEPSEEK
from tests.support import tiny
from tests.support.compiles import compilations
from tests.support.errors import refused

GB = 10**9


@pytest.fixture
def free(monkeypatch):
    def set_to(count):
        for module in (memory_plan, limits):
            monkeypatch.setattr(module, "free_bytes", lambda devices: count)

    return set_to


def test_the_default_cache_takes_what_weights_and_scratch_leave(free, monkeypatch):
    config = presets.preset("qwen3-30b-a3b")
    model = Decoder(config, Precision(quantize="fp8-block").abstract, KernelOptions())
    monkeypatch.setattr(memory_plan.jax, "default_backend", lambda: "gpu")
    free(64 * GB)
    plan = memory_plan.plan_limits([model], LoadOptions())
    assert plan.page_bytes == 128 * 48 * 2 * 4 * 128 * 2  # Tokens, layers, K and V, heads, bytes.
    used = size_in_bytes(model) + plan.cache_bytes + memory_plan.scratch_bytes(config, 128, 32768)
    assert 60 * GB < used < 64 * GB
    assert plan.per_call
    # No more is taken than the sequences can fill, and a size that is asked for is kept.
    assert (
        memory_plan.plan_limits([model], LoadOptions(max_context=1024, max_batch=4)).pages == 4 * 8
    )
    assert not memory_plan.plan_limits([model], LoadOptions(cache_bytes=GB)).per_call


def test_a_call_leaves_room_for_its_recording(free):
    plan = limits.Limits(32768, 128, pages=1000, page_bytes=10**7, scratch_bytes=GB, per_call=True)
    free(12 * GB)
    assert limits.pages_for_call(plan, 257, 0, 1) == 1000
    assert {limits.pages_for_call(plan, pages, 0, 1) for pages in (1, 5, 256)} == {256}
    assert 5 * GB < limits.pages_for_call(plan, 257, 33 * 10**8, 1) * 10**7 < 7.7 * GB


def test_only_a_large_recording_shortens_the_decode_loop():
    plan = limits.Limits(32768, 128, pages=3000, page_bytes=10**7, scratch_bytes=GB, per_call=True)
    routes, router_logits = 48 * 8 * 8, 48 * 128 * 4  # Of Qwen3-30B-A3B.
    assert limits.recording_limits(plan, routes, 8192, 128, False).steps == 128
    assert limits.recording_limits(plan, router_logits, 8192, 1, False).steps == 128
    assert limits.recording_limits(plan, router_logits, 8192, 64, False).steps == 32


def test_a_small_cache_leaves_its_room_to_what_is_summed(free, monkeypatch):
    model = Decoder(
        presets.preset("qwen3-30b-a3b"), Precision("bfloat16").abstract, KernelOptions()
    )
    monkeypatch.setattr(memory_plan.jax, "default_backend", lambda: "gpu")
    free(size_in_bytes(model) + 20 * GB)
    plan = memory_plan.plan_limits([model], LoadOptions(max_context=8192, max_batch=1))
    assert plan.cache_bytes < GB
    expert_outputs = 48 * 8 * 2048 * 2  # Layers, chosen experts, channels and bytes.
    summed, stacked = (limits.recording_limits(plan, expert_outputs, 8192, 0, s) for s in (1, 0))
    assert (summed.rows, stacked.rows) == (4096, 2048)
    assert summed.bytes == stacked.bytes == 4096 * expert_outputs


def test_an_allocator_with_no_limit_has_what_the_driver_reports(monkeypatch):
    stats = {"bytes_limit": 0, "bytes_in_use": GB}  # As `cuda_async` gives them.
    device = SimpleNamespace(memory_stats=lambda: stats, local_hardware_id=0)
    monkeypatch.setattr(memory.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(memory.jax, "local_devices", lambda: [device])
    monkeypatch.setattr(memory, "_unclaimed_on_gpu", lambda ordinal: 7 * GB)
    with devices.targeting(devices.Gpu("NVIDIA H200", 90, 132)):
        assert memory.free_bytes() == 7 * GB


def per_call(lm):
    runner = lm.loaded.engine.runner
    runner.limits = dataclasses.replace(runner.limits, per_call=True, scratch_bytes=0)
    return runner


def test_a_smaller_cache_gives_the_same_tokens_and_is_freed(free):
    lm = moejax.load(tiny.FIXTURES / "granite", dtype="float32", max_context=256)
    prompts = np.random.default_rng(0).integers(200, size=(4, 125)).tolist()
    want = [out.token_ids for out in lm.generate(prompts, max_new_tokens=6)]
    runner = per_call(lm)
    runner._cache = None
    free(4 * runner.limits.page_bytes)
    assert [out.token_ids for out in lm.generate(prompts, max_new_tokens=6)] == want
    assert runner._pages < 4
    assert runner._cache is None


def test_a_prompt_that_outgrows_the_free_memory_is_refused(free):
    lm = moejax.load(tiny.FIXTURES / "granite", dtype="float32", max_context=256)
    free(per_call(lm).limits.page_bytes)
    for call in (lambda ids: lm.generate(ids, max_new_tokens=1), lm.logits):
        with refused("free memory cannot hold a cache of 256 tokens"):
            call([1] * 200)


def test_the_scores_of_a_long_context_shorten_the_chunk():
    plan = limits.Limits(2**17, 128, pages=3000, page_bytes=10**7, scratch_bytes=GB, per_call=True)
    tokens, blocks = 4 * 2**17, 4 * 4 * 2**10  # A query's scores in DeepSeek-V3.2, and in M3.
    assert limits.chunk_with_scores(plan, blocks, 512, 8192) == (8192, 3 * 8192 * blocks)
    assert limits.chunk_with_scores(plan, tokens, 512, 8192) == (4096, 3 * 4096 * tokens)
    assert limits.chunk_with_scores(plan, 64 * tokens, 512, 8192)[0] == 512


@pytest.mark.parametrize(
    "probes",
    [
        {"record": moejax.Record(values="layers.0.*.block_scores", positions=-1)},
        {"intervention": moejax.Intervention(edit={"*.block_scores": lambda x, token: x})},
    ],
)
def test_scores_that_do_not_fit_are_refused_before_any_work(free, probes):
    lm = moejax.load(tiny.FIXTURES / DEEPSEEK, dtype="float32", max_context=256)
    per_call(lm)
    free(2 * 512 * 256 * 4)  # Two copies of a chunk's scores.
    with compilations() as names, refused("lower max_batch or max_context"):
        lm.generate([1, 2, 3], max_new_tokens=1, **probes)
    assert "run_layer" not in names


def test_a_chunk_that_scores_have_shortened_records_the_same(monkeypatch):
    lm, record = tiny.load(DEEPSEEK), moejax.Record(values="layers.0.*.block_scores", positions=-1)
    prompt = tiny.expected(DEEPSEEK)["prompt"][:40].tolist()
    (want,) = lm.trace(prompt, record).values.values()
    runner = lm.loaded.engine.runner
    monkeypatch.setattr(limits, "_recording_budget", lambda _: 2**14)
    (got,) = lm.trace(prompt, record).values.values()
    assert runner.chunk_size == runner.min_chunk < len(prompt)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "recorded_rows", "want"),
    [(3, None, 64), (64, None, 64), (65, None, 256), (3, 32, 32), (3, 4, 16), (65, 32, 128)],
)
def test_a_chunk_is_padded_to_its_bucket_unless_its_recording_would_not_fit(
    monkeypatch, tokens, recorded_rows, want
):
    lm, sizes = tiny.load(), []
    record, prompt = moejax.Record(hidden=[1], positions=-1), [n % 50 for n in range(tokens)]
    unpadded, real = lm.trace(prompt, record), model_runner.prefill

    def prefill(model, cache, tokens, *rest):
        sizes.append(len(tokens))
        return real(model, cache, tokens, *rest)

    monkeypatch.setattr(model_runner, "prefill", prefill)
    monkeypatch.setattr(lm.loaded.engine.runner, "chunk_buckets", (64, 256))
    if recorded_rows:
        recording = limits.RecordingLimits(recorded_rows)
        monkeypatch.setattr(model_runner, "recording_limits", lambda *_: recording)
    np.testing.assert_allclose(lm.trace(prompt, record).hidden[1], unpadded.hidden[1], atol=1e-4)
    assert sizes == [want]


def test_a_short_prompt_does_not_bring_its_chunks_padding_to_the_host(monkeypatch):
    lm, record, copied = tiny.load(), moejax.Record(hidden="all"), []
    prompts = [list(range(30)), [7, 8, 9]]
    want = lm.trace(prompts, record)

    def distribute_rows(slots, buffers, is_packed):
        copied.append(len(buffers["input"]))
        original(slots, buffers, is_packed)

    original = model_runner.distribute_rows
    monkeypatch.setattr(model_runner, "distribute_rows", distribute_rows)
    monkeypatch.setattr(lm.loaded.engine.runner, "min_chunk", 512)  # Much padding, as on a GPU.
    for got, own in zip(lm.trace(prompts, record), want, strict=True):
        for layer, hidden in own.hidden.items():
            np.testing.assert_allclose(got.hidden[layer], hidden, rtol=1e-4, atol=1e-4)
    assert copied == [64]


@pytest.mark.parametrize(("limit", "kind"), [(2**27, "pinned_host"), (16, "device")])
def test_only_a_small_recording_takes_pinned_memory(monkeypatch, limit, kind):
    lm, record, kinds = tiny.load(), moejax.Record(hidden=[1]), set()

    def distribute_rows(slots, buffers, is_packed, real=windows.distribute_rows):
        kinds.add(buffers["input"].sharding.memory_kind)
        real(slots, buffers, is_packed)

    monkeypatch.setattr(windows, "distribute_rows", distribute_rows)
    monkeypatch.setattr(windows, "_MAX_PINNED_BYTES", limit)
    out = lm.generate([1, 2, 3], max_new_tokens=4, ignore_eos=True, record=record)
    want = lm.trace([1, 2, 3, *out.token_ids[:-1]], record)
    np.testing.assert_allclose(out.trace.hidden[1], want.hidden[1], atol=1e-4)
    assert kinds == {kind}
