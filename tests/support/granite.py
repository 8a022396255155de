"""The real Granite model, and one of its expert layers with the activations that reach it.

For a GPU machine with no network, save the layer elsewhere first:
    python -m tests.support.granite layer.npz
    pytest -m gpu tests --granite-layer=layer.npz
"""

import sys
from pathlib import Path

import numpy as np
import pytest

from moejax_kernels import quantize

one_at_a_time = pytest.mark.xdist_group("granite")  # With its oracle, it takes 12 GB.
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


def record_layer(number=12, tokens=600):
    """The layer's input and routing, taken from transformers, and its experts in block FP8."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import moejax

    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(GRANITE)(TEXT, return_tensors="pt").input_ids[:, :tokens]
    seen = []
    block = model.model.layers[number].block_sparse_moe
    block.register_forward_hook(lambda _, inputs, out: seen.extend([inputs[0][0], out[0]]))
    with torch.no_grad():
        model(ids, logits_to_keep=1)
    x, out = (a.float().numpy() for a in seen)
    moe = moejax.load(GRANITE).model.layers[number].moe
    arrays = {"x": x, "unquantized_out": out, "logits": np.asarray(moe.router(x))}
    for name, matrix in zip(
        ("gate", "up", "down"), map(quantize, moe.experts.matrices), strict=True
    ):
        arrays |= {name: np.asarray(matrix.values).view(np.uint8), f"{name}_scales": matrix.scales}
    return arrays


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **record_layer())
