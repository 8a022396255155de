"""The engine end to end on the GPU's kernels, with four layers of Qwen3-30B-A3B's sizes."""

import jax
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.engine.runner import program
from tests.support import drafts
from tests.support.compiles import prefilled_chunks

pytestmark = pytest.mark.gpu

VOCABULARY, PAGE_BYTES = 4096, 4 * 128 * 2 * 4 * 128 * 2
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 2048,
    "rope_theta": 1e6,
}


def load(pages=256, **options):
    return moejax.random(CONFIG, quantize="fp8-block", cache_bytes=pages * PAGE_BYTES, **options)


def gaps(lm, prompts, outs):
    """For each reply, the median distance of its log-probabilities from those of one prefill."""
    found = []
    for prompt, out in zip(prompts, outs, strict=True):
        logits = lm.logits(prompt + out.token_ids[:-1])[len(prompt) - 1 :]
        want = np.take_along_axis(jax.nn.log_softmax(logits), np.c_[out.token_ids], 1)[:, 0]
        found.append(np.median(np.abs(want - np.array(out.logprobs))))
    return np.array(found)


def assert_follows_its_own_prompt(lm, prompts, outs):
    """The control shows that a reply which had read other pages would be caught."""
    assert gaps(lm, prompts, outs).max() < 0.05
    assert gaps(lm, prompts[1:4], outs[:3]).min() > 0.05


def test_200_ragged_prompts_with_preemption(rng, monkeypatch):
    prompts = [rng.integers(VOCABULARY, size=n).tolist() for n in rng.integers(20, 300, size=200)]
    with load(pages=96) as lm:
        prefilled = prefilled_chunks(monkeypatch, lm)
        outs = lm.generate(prompts, max_new_tokens=200, temperature=1.0)
        assert sum(prefilled) > sum(map(len, prompts))  # Some were prefilled again.
        assert_follows_its_own_prompt(lm, prompts, outs)


def test_a_layers_mosaic_kernels_compile_in_other_threads(monkeypatch):
    """Nothing else would show a failure, since the layer's program would compile them itself."""
    started, submit = [], program._COMPILERS.submit
    monkeypatch.setattr(program._COMPILERS, "submit", lambda work: started.append(submit(work)))
    jax.clear_caches()
    with load() as lm:
        lm.logits([1, 2, 3])
    texts = [compiled.result().as_text() for compiled in started]
    # q, k and v alike, attention, o, and the experts' two GEMMs.
    assert [text.count('custom_call_target="mosaic_gpu') for text in texts] == [1] * 6


def test_a_modules_callback_runs_at_every_step():
    """Recorded into the loop's CUDA graph, it would run only once."""
    rows = []

    class Reporting(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            jax.debug.callback(lambda x: rows.append(len(x)), x)
            return self.inner(x)

    with load() as lm:
        moe = lm.model.layers[0].moe
        moe.router = Reporting(moe.router)
        for _ in range(3):  # XLA may run a program plainly before it records a graph.
            lm.generate([1, 2, 3], max_new_tokens=6)
    jax.effects_barrier()
    assert rows.count(1) == 3 * 5


def test_a_draft(rng, tmp_path):
    """At this temperature, the draft and the target often sample the same token."""
    sizes, taps = (2048, VOCABULARY, 128, 1024), {"draft_layers": [1, 2, 3]}
    draft = drafts.write_eagle3(tmp_path, rows=VOCABULARY, sizes=sizes)
    prompts = [rng.integers(VOCABULARY, size=n).tolist() for n in (20, 120, 127, 600)]
    with load(draft=draft, **taps) as lm:
        outs = lm.generate(prompts, max_new_tokens=64, temperature=3.0)
        assert all(0 < out.accepted < out.drafted for out in outs)
        assert_follows_its_own_prompt(lm, prompts, outs)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_thousand_steps_give_the_same_bits_twice(rng, batch):
    prompts = rng.integers(VOCABULARY, size=(batch, 50)).tolist()
    with load() as lm:
        first, second = (lm.generate(prompts, max_new_tokens=1000, temperature=1.0) for _ in "12")
    assert first == second
