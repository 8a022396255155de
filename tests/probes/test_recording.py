"""Traces hold what the model computed, wherever and however it was scheduled."""

import gc

import jax
import numpy as np
import pytest

import moejax
from moejax import Intervention, Record
from moejax.analysis import diagnosis
from moejax.engine.runner import programs
from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import decode_inputs
from moejax_kernels import testing
from tests.support import drafts, small, tiny
from tests.support.errors import refused
from tests.support.granite import GRANITE, TEXT, one_at_a_time

ALL = Record(experts=True, blocks=True, hidden="all")
PROMPT = np.random.default_rng(0).integers(90, size=150).tolist()


def assert_same(got, want):
    np.testing.assert_array_equal(got.token_ids, want.token_ids)
    for name in ("experts", "blocks", "expert_weights", "hidden"):
        assert getattr(got, name).keys() == getattr(want, name).keys()
        for layer, array in getattr(want, name).items():
            np.testing.assert_allclose(getattr(got, name)[layer], array, atol=2e-4)


def oracle_trace(source, ids):
    """By layer: transformers' residual stream, and its routers' logits."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    stream = []
    logits = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0][0].numpy()))
        router = layer.block_sparse_moe.router
        router.register_forward_hook(lambda _, inputs, out: logits.append(out))
    model.model.norm.register_forward_pre_hook(
        lambda _, inputs: stream.append(inputs[0][0].numpy())
    )
    with torch.no_grad():
        model(torch.tensor([ids]), logits_to_keep=1)
    return stream, logits


@pytest.mark.slow
@pytest.mark.heavy
@one_at_a_time
def test_real_granite_against_transformers():
    lm = moejax.load(GRANITE, dtype="float32")
    out = lm.generate(
        lm.encode(TEXT)[:100], max_new_tokens=20, record=Record(experts=True, hidden="all")
    )
    trace = out.trace
    lm.close()
    stream, routers = oracle_trace(GRANITE, trace.token_ids.tolist())
    worst = max(max(map(testing.error, trace.hidden[n], want)) for n, want in enumerate(stream))
    print(f"worst relative L2 error of a token's hidden state: {worst:.1e}")
    assert len(stream) == len(trace.hidden) == 25
    assert worst < 1e-3
    for layer, results in enumerate(routers):
        ids, weights = (
            next(a.numpy() for a in results if a.shape[1] == 8 and a.is_floating_point() == f)
            for f in (False, True)
        )
        np.testing.assert_array_equal(trace.experts[layer], ids)
        np.testing.assert_allclose(trace.expert_weights[layer], weights, atol=1e-4)


def test_a_trace_explains_the_logits():
    """Its first hidden state is the embedding, and its last gives transformers' logits."""
    lm, want = tiny.load("granite"), tiny.expected("granite")
    trace = lm.trace(want["prompt"], Record(experts=True, hidden=[2, 0]))
    assert list(trace.hidden) == [0, 2]
    logits = lm.model.logits(lm.model.norm(trace.hidden[2]))
    np.testing.assert_allclose(logits, want["logits"][:150], atol=1e-3)
    np.testing.assert_allclose(trace.hidden[0], lm.model.embed(want["prompt"]), rtol=1e-6)
    assert trace.tokens == [lm.tokenizer.decode([token]) for token in want["prompt"]]
    np.testing.assert_allclose(trace.expert_weights[1].sum(1), 1, rtol=1e-5)
    assert trace.expert_load()[0].tolist() == [(trace.experts[0] == e).sum() for e in range(5)]


def test_blocks_are_positions_in_the_sequence():
    trace = tiny.load("m3").trace(PROMPT, ALL)
    assert list(trace.blocks) == list(trace.experts) == [1, 2]
    assert trace.blocks[1][[0, 8, 20], 0].tolist() == [[0, -1, -1], [0, 8, -1], [0, 8, 16]]
    own = np.arange(150) // 8 * 8
    assert (trace.blocks[2].max(2) == own[:, None]).all()
    assert (trace.blocks[2][:, 0] != trace.blocks[2][:, 1]).any()


@pytest.mark.slow
def test_generation_records_what_a_forward_pass_does(monkeypatch):
    """With shared prefixes, chunks, several decode calls, reused slots and preemption.

    Each layer of the forward pass takes the recorded input. Over all three, float32's rounding
    grows to 6e-4 in transformers too, by an amount that depends on the processor.
    """
    lm = tiny.load(
        "m3", cache_bytes=4 * tiny.load("m3").loaded.engine.runner.limits.page_bytes, max_batch=2
    )
    monkeypatch.setattr(lm.loaded.engine.runner, "max_chunk", 64)
    prompts = [PROMPT + PROMPT[:90], PROMPT + PROMPT[:95], PROMPT[:5]]
    settings = {"max_new_tokens": 40, "ignore_eos": True}
    outs = lm.generate(prompts, record=ALL, **settings)
    assert [out.token_ids for out in outs] == [
        o.token_ids for o in lm.generate(prompts, **settings)
    ]
    for prompt, out in zip(prompts, outs, strict=True):
        want = diagnosis._run(lm, prompt + out.token_ids[:-1], ALL, out.trace, patched=True)
        assert_same(out.trace, want)


@pytest.mark.slow
def test_a_draft_changes_no_trace_and_obeys_interventions(tmp_path):
    plain, drafted = tiny.load("m3"), tiny.load("m3", draft=drafts.write_eagle3(tmp_path))
    replay = plain.trace(PROMPT[::-1], ALL)
    each = [Intervention(replay=replay), Intervention(ban_experts=[0], ban_blocks=[8])]
    settings = {"max_new_tokens": 40, "ignore_eos": True, "record": ALL, "intervention": each}
    for got, want in zip(
        *(m.generate(PROMPT[:40], **settings) for m in (drafted, plain)), strict=True
    ):
        assert got.drafted
        assert_same(got.trace, want.trace)


@pytest.mark.slow
@small.eight_devices
@pytest.mark.parametrize("layout", [(2, 1), (2, 4)])
@pytest.mark.exhaustive(keep=["layout1"])
def test_a_layout_changes_no_trace_and_obeys_interventions(layout):
    whole, split = small.make("minimax-m3"), small.make("minimax-m3", *layout)
    replay = whole.trace(PROMPT[::-1][:50], ALL)
    asked = Intervention(replay=replay, ban_experts=[3], force_blocks=[0], steer={1: np.ones(96)})
    settings = {"max_new_tokens": 30, "record": ALL, "intervention": asked}
    assert_same(*(lm.generate(PROMPT[:40], **settings).trace for lm in (split, whole)))
    assert moejax.diverge(whole, split, PROMPT).verdict == "rounding"


def test_nothing_is_recorded_unless_asked_for():
    lm = tiny.load("granite")
    assert lm.generate([1, 2], max_new_tokens=2).trace is None
    flat, cache = FlatModel.of(lm.model), jax.eval_shape(lambda: lm.model.empty_cache(2))
    slots, sampling, stops = decode_inputs([None], 258)
    args = flat, cache, slots, np.zeros((1, 2), np.int32), sampling, stops, np.int32(1)
    loop = next(
        e for e in programs.decode.jitted.trace(*args).jaxpr.eqns if e.primitive.name == "while"
    )
    # The step's number, four arrays of slots, the cache, the tokens and their log-probabilities.
    assert len(loop.outvars) == 7 + len(jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (Record(), "asks for nothing"),
        (Record(blocks=True), "no sparse attention"),
        (Record(hidden=[3]), "from 0 to 2; got 3"),
        (Record(hidden="last"), "unless it is 'all'"),
        (True, "takes a moejax.Record"),
        (None, "takes a moejax.Record"),
    ],
)
def test_bad_records(record, message):
    with refused(message):
        tiny.load("granite").trace([1], record)


@pytest.mark.slow
def test_closing_frees_the_weights_and_the_cache(tmp_path):
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    with moejax.load(
        tiny.FIXTURES / "m3", draft=drafts.write_eagle3(tmp_path), max_context=256
    ) as lm:
        lm.logits([1, 2])
        model = lm.model  # As a notebook's history would keep it.
        assert sum(array.nbytes for array in jax.live_arrays()) > before + 10**6
    assert all(array.is_deleted() for array in jax.tree.leaves(model))
    assert sum(array.nbytes for array in jax.live_arrays()) < before + 10**4
    lm.close()
    with refused("closed"):
        lm.generate([1])
