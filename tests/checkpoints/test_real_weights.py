"""The published Granite and SmolLM2 models against transformers."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import moejax
from moejax_kernels import dequantize, testing
from moejax_models import sizes
from tests.support.granite import GRANITE, TEXT, one_at_a_time

pytestmark = [pytest.mark.slow, pytest.mark.heavy, one_at_a_time]

CHAT = [{"role": "user", "content": "Explain in detail why the sky is blue."}]


@pytest.mark.parametrize("name", [GRANITE, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_float32_logits_every_point_and_64_greedy_tokens(name):
    import torch

    from tests.support import hooks, oracle

    lm, theirs = moejax.load(name, dtype="float32"), oracle.load(name)
    text = lm.encode(TEXT)[:600]  # More than one prefill chunk.
    with torch.no_grad():
        want = theirs(torch.tensor([text])).logits[0].numpy()
    worst = max(map(testing.error, lm.logits(text), want))
    print(f"worst relative L2 error of a token's logits: {worst:.1e}")
    assert worst < 1e-3

    values = lm.trace(text[:30], moejax.Record(values="*")).values
    errors = hooks.errors_by_point(values, hooks.hooked_values(theirs, text[:30]))
    print(f"worst of {len(errors)} points: {max(errors.values()):.1e}")
    assert all(error < 1e-4 for error in errors.values())

    ids = lm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    assert lm.encode(CHAT) == ids["input_ids"][0].tolist()
    greedy = theirs.generate(**ids, max_new_tokens=64, do_sample=False)[0, len(lm.encode(CHAT)) :]
    alone = lm.generate(CHAT)
    assert len(greedy) == 64
    assert alone.token_ids == greedy.tolist()
    assert alone.text == lm.tokenizer.decode(greedy)
    assert lm.generate([text[:40], CHAT])[1].token_ids == alone.token_ids


@pytest.mark.exhaustive
def test_pruned_and_exported_granite_has_its_perplexity_in_transformers(tmp_path):
    import torch

    from tests.support import oracle

    with moejax.load(GRANITE, dtype="float32", max_context=256) as lm:
        ids = lm.encode(TEXT)[:200]
        lm.prune({layer: np.arange(layer % 4, 32, 4) for layer in range(24)})
        ours = np.exp(-lm.score(ids[:1], ids[1:]) / (len(ids) - 1))
        lm.save(tmp_path, format="huggingface")
    with torch.no_grad():
        theirs = oracle.load(tmp_path)(torch.tensor([ids]), labels=torch.tensor([ids])).loss.exp()
    shutil.rmtree(tmp_path)
    print(f"perplexity with 24 of 32 experts: {ours:.5f}, and {theirs:.5f} in transformers")
    assert ours == pytest.approx(float(theirs), rel=1e-3)


@pytest.mark.exhaustive
def test_what_folding_mxfp8_scales_costs():
    def pairs():
        models = (
            moejax.load(GRANITE, quantize="mxfp8", fold_scales=f).model for f in (False, None)
        )
        for both in zip(*map(sizes.matrices, models), strict=True):
            yield [np.asarray(dequantize(weight)) for weight in both]

    counts = [(np.sum(a != b), a.size, testing.error(b, a)) for a, b in pairs()]
    changed, total, errors = zip(*counts, strict=True)
    print(f"{sum(changed) / sum(total):.1e} of the weights change; worst matrix {max(errors):.1e}")
    assert 0 < max(errors) <= 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("options", ["", "dtype='float32'", "quantize='fp8-block'"])
@pytest.mark.exhaustive(keep=["*fp8-block*"])
def test_loading_needs_little_more_than_the_weights(options):
    program = (
        "import moejax, moejax_models.weights.specs as w;"
        f"lm = moejax.load({GRANITE!r}, {options});"
        "print(w.size_in_bytes(lm.model), open('/proc/self/status').read().split('VmHWM:')[1])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    weights, peak_kib = map(int, output.split()[:2])
    print(f"{options}: weights {weights / 1e9:.2f} GB, peak {peak_kib * 1024 / 1e9:.2f} GB")
    assert peak_kib * 1024 < 1.5 * weights + 1e9
