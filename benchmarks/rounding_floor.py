"""How far a tiny nudge to the input moves the logits, with FP8 activations and without.

python benchmarks/rounding_floor.py minimax-m3 mxfp8

Both runs are on `xla`, with the same weights and the same choices, so the gap is one that no other
implementation can be expected to beat. The layers are 3 to 6, at their real widths. To fit a small
machine they have 8 experts, and the vocabulary has 4,096 tokens.
"""

import argparse
import dataclasses

import numpy as np

import moejax
from moejax_models.presets import PRESETS, preset

TOKENS, EXPERTS, VOCABULARY = 256, 8, 4096
NUDGES = (1e-5, 1e-3)  # Relative to the embeddings.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("preset", choices=("minimax-m3", "mistral-large-3"))
parser.add_argument("format")
args = parser.parse_args()

config = preset(args.preset, 4, 3)
layers = tuple(
    dataclasses.replace(
        layer, feed_forward=dataclasses.replace(layer.feed_forward, experts=EXPERTS)
    )
    for layer in config.layers
)
PRESETS["few-experts"] = dataclasses.replace(config, layers=layers, vocab_size=VOCABULARY)
rng = np.random.default_rng(0)
prompt = rng.integers(VOCABULARY, size=TOKENS).tolist()
noise = rng.standard_normal(config.hidden_size, np.float32)

for activations in ("fp8", "unquantized"):
    with moejax.random(
        "few-experts",
        quantize=args.format,
        fold_scales=False,
        activations=activations,
        backend="xla",
        max_context=512,
    ) as lm:
        trace = lm.trace(prompt, moejax.Record(experts=True, hidden=[0]))
        scale = trace.hidden[0].std()
        want, *nudged = lm.logits(
            prompt,
            intervention=[
                moejax.Intervention(replay=trace, steer={0: size * scale * noise})
                for size in (0, *NUDGES)
            ],
        )
    for size, got in zip(NUDGES, nudged, strict=True):
        gap = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"{activations} activations, a nudge of {size:g}: {gap:.4f}", flush=True)
