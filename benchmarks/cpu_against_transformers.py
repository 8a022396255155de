"""Times moejax and transformers on the CPU, turn about in one process, on real text.

Usage: python benchmarks/cpu_against_transformers.py [bfloat16 | float32]
It needs the `oracle` extra, and memory for both copies of the model.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import moejax

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHORT, LONG, NEW, REPEATS = 32, 512, 32, 7


def main(dtype: str = "bfloat16") -> None:
    lm = moejax.load(MODEL, dtype=dtype)
    peer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    ids = lm.encode(" ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()))

    def ours(length: int, new: int) -> None:
        lm.generate(ids[:length], max_new_tokens=new, ignore_eos=True)

    def theirs(length: int, new: int) -> None:
        prompt = torch.tensor([ids[:length]])
        mask = torch.ones_like(prompt)
        peer.generate(prompt, attention_mask=mask, min_new_tokens=new, max_new_tokens=new)

    engines = {"moejax": ours, "transformers": theirs}
    cases = [(SHORT, 1), (LONG, 1), (SHORT, 1 + NEW)]
    times: dict[tuple[str, tuple[int, int]], list[float]] = {}
    for _ in range(1 + REPEATS):
        for case in cases:
            for name, run in engines.items():
                start = time.perf_counter()
                run(*case)
                times.setdefault((name, case), []).append(time.perf_counter() - start)
    speeds = []
    for name in engines:
        short, long, decode = (statistics.median(times[name, case][1:]) for case in cases)
        speeds.append((SHORT / short, LONG / long, NEW / (decode - short)))
    steps = f"prefill of {SHORT}", f"prefill of {LONG}", "decode"
    for step, own, other in zip(steps, *speeds, strict=True):
        row = {"dtype": dtype, "step": step, "tokens_per_s": round(own, 1)}
        print(json.dumps(row | {"peer_tokens_per_s": round(other, 1)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
